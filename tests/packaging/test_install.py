"""Installed as a user would install it, the gateway does its main job outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import openai
import pytest

from tests.real.installed import installed, serving
from tests.real.triton import DEFAULT_TEXT, run_triton
from tests.support.ports import free_port

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def find_pythons(*versions):
    """Those of the versions that are on PATH or in pyenv; failing all, the one that runs this."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {}
    for version in versions:
        name = f"python{version}"
        for python in (*pyenv.glob(f"versions/{version}.*/bin/{name}"), shutil.which(name)):
            # pyenv puts a shim on PATH even for a version that is not selected.
            if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                found.setdefault(version, python)
    return found or {"current": sys.executable}


PYTHONS = find_pythons("3.11", "3.13")


def run(*command):
    result = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture
def repository():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    with run_triton(tmp_path_factory.mktemp("triton"), ["vllm"]) as server:
        yield server


@pytest.mark.parametrize("source", ["wheel", "repository"])
@pytest.mark.parametrize("version", PYTHONS)
def test_an_installed_gateway_chats_with_a_triton_model(version, source, triton, tmp_path, request):
    venv = tmp_path / "venv"
    run(PYTHONS[version], "-m", "venv", venv)
    # As constraints, the pins fix versions and add nothing that pyproject.toml forgot.
    pins = f"--constraint={ROOT / 'requirements/gateway.txt'}"
    run(venv / "bin/pip", "install", "--no-compile", pins, request.getfixturevalue(source))

    model = {"backends": [triton.url], "model": "vllm", "tokenizer": str(installed("models/smol"))}
    (tmp_path / "config.yaml").write_text(json.dumps({"models": {"smol": model}}))
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [venv / "bin/gateway", "serve", "--port", port]
    chat = {"model": "smol", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    triton.forget()

    with (
        serving(command, f"{url}/ready", tmp_path / "gateway.log", ENV, cwd=tmp_path),
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        chunks = list(client.chat.completions.create(**chat, stream=True))
        again = client.chat.completions.with_raw_response.create(**chat)
        page = httpx.get(f"{url}/admin/")

    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == DEFAULT_TEXT
    assert again.headers["x-gateway-cache"] == "hit"
    assert again.parse().choices[0].message.content == DEFAULT_TEXT
    (received,) = triton.requests
    assert received["inputs"]["text_input"].endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert (page.status_code, page.headers["content-type"][:9]) == (200, "text/html")
