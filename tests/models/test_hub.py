"""The real hub client, against a stand-in for the hub on loopback."""

import hashlib
import json
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from gateway.models.files import ModelFilesError, read_model_folder

TOKEN = "hf_made_up_for_this_test"
SMALL_FILES = {
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"plain",
    "additional_chat_templates/tool_use.jinja": b"tools",
}


def digest(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers["authorization"]))
        owner, _, rest = path.removeprefix("/api/models").lstrip("/").partition("/")
        model, _, rest = rest.partition("/")
        name = f"{owner}/{model}"
        if name not in hub.models:
            return self.answer(404, b"{}", {"x-error-code": "RepoNotFound"})
        files = hub.models[name]
        revision = rest.split("/")[1] if "/" in rest else "main"
        tags = {key.partition("@")[2]: v for key, v in hub.models.items() if f"{name}@" in key}
        if revision not in ("main", digest(files)):
            files = (tags | {digest(tagged): tagged for tagged in tags.values()}).get(revision)
        if files is None:
            return self.answer(404, b"{}", {"x-error-code": "RevisionNotFound"})
        if rest.startswith("resolve/"):
            if name in hub.gated:
                return self.answer(403, b"{}", {"x-error-code": "GatedRepo"})
            content = files[rest.split("/", 2)[2]]
            headers = {"etag": f'"{digest(content)}"', "x-repo-commit": digest(files)}
            return self.answer(200, content, headers)
        if name in hub.broken:
            return self.answer(500, b"{}", {})
        tree = [
            {"type": "file", "path": file, "size": len(content), "oid": digest(content)}
            for file, content in files.items()
        ]
        reply = tree if rest.startswith("tree/") else {"id": name, "sha": digest(files)}
        return self.answer(200, json.dumps(reply).encode(), {})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.gated, server.broken, server.requests = {}, set(), set(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def read(hub, tmp_path_factory):
    """Reads in a process of its own, as the client takes its settings when it is imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            for name in list(os.environ):
                if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
                    patch.delenv(name)
            patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
            patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
            patch.setenv("HF_TOKEN", TOKEN)
            patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
            assert process.submit(os.getenv, "HF_TOKEN").result() == TOKEN

        def read(name, offline=False, revision="main"):
            return process.submit(read_model_folder, name, revision, offline).result()

        yield read


def test_only_the_small_files_are_downloaded_with_the_token(hub, read):
    hub.models["org/whole"] = {**SMALL_FILES, "model.safetensors": b"weights"}
    assert read("org/whole") == SMALL_FILES
    assert [path for path, _ in hub.requests if "safetensors" in path] == []
    assert {token for path, token in hub.requests if "org/whole" in path} == {f"Bearer {TOKEN}"}


def test_a_new_revision_is_noticed(hub, read):
    for source in (b"old", b"new"):
        hub.models["org/changing"] = {"chat_template.jinja": source}
        assert read("org/changing") == {"chat_template.jinja": source}


def test_a_revision_can_be_named(hub, read, tmp_path):
    old = {"chat_template.jinja": b"old"}
    hub.models |= {"org/tagged": SMALL_FILES, "org/tagged@v1": old}
    assert read("org/tagged") == SMALL_FILES
    assert read("org/tagged", revision="v1") == read("org/tagged", True, "v1") == old
    with pytest.raises(ModelFilesError, match="no branch, tag or commit 'v2'"):
        read("org/tagged", revision="v2")
    with pytest.raises(ModelFilesError, match="has no tokenizer_revision"):
        read(str(tmp_path), revision="v1")


def test_offline_reads_the_cache_and_asks_nothing(hub, read):
    hub.models["org/cached"] = hub.models["org/uncached"] = SMALL_FILES
    read("org/cached")
    hub.requests.clear()
    assert read("org/cached", offline=True) == SMALL_FILES
    with pytest.raises(ModelFilesError, match="nothing is downloaded offline"):
        read("org/uncached", offline=True)
    assert hub.requests == []


def test_a_failing_hub_matters_only_until_the_files_are_cached(hub, read):
    hub.models["org/flaky"] = SMALL_FILES
    hub.broken.add("org/flaky")
    with pytest.raises(ModelFilesError, match=r"cannot load org/flaky: the download failed.*500"):
        read("org/flaky")
    hub.broken.clear()
    assert read("org/flaky") == SMALL_FILES
    hub.broken.add("org/flaky")
    assert read("org/flaky") == SMALL_FILES


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("org/gated", "it is gated.*HF_TOKEN"),
        ("org/missing", "no such folder or hub model"),
        ("not/a/hub id", "neither a folder nor a Hugging Face id"),
        ("org/weights-only", "has no tokenizer.json"),
    ],
)
def test_a_failure_says_what_to_do(hub, read, name, advice):
    hub.models |= {"org/gated": SMALL_FILES, "org/weights-only": {"model.gguf": b"weights"}}
    hub.gated.add("org/gated")
    with pytest.raises(ModelFilesError, match=advice):
        read(name)
