"""The decoders and the probes, against what real servers sent."""

import json
from dataclasses import dataclass

import httptools
import pytest

from gateway.core.errors import (
    ContextOverflow,
    GatewayError,
    InvalidRequest,
    NoChatTemplate,
    ReplicaError,
    ReplicaLoading,
)
from tests.backends.reading import backend_for, decoder_for, read_stream, read_whole
from tests.support.corpus import corpus_folder
from tests.support.replicas import Response, Server

CAPTURES = corpus_folder() / "captures"
HELLO = "Hello world é€😀!"


@dataclass
class Capture:
    engine: str
    path: str
    status: int = 0
    body: bytes = b""

    def on_body(self, data):
        self.body += data

    @property
    def api(self):
        if self.engine.startswith("triton"):
            return "triton"
        return "chat" if "chat" in self.path else "completions"

    @property
    def documents(self):
        lines = [line.removeprefix(b"data: ") for line in self.body.split(b"\n\n")]
        return [json.loads(line) for line in lines if line.startswith(b"{")]

    def read(self, size=None):
        if self.status != 200:
            raise backend_for(self.api, self.engine).failure(self.status, self.body)
        stream = not self.body.startswith(b"{")
        decoder = decoder_for(self.api, self.engine, stream)
        if not stream:
            return read_whole(decoder, self.body)
        size = size or len(self.body) + 1
        return read_stream(
            decoder, [self.body[at : at + size] for at in range(0, len(self.body), size)]
        )


def load(name):
    request, _, rest = (CAPTURES / f"{name}.http").read_bytes().partition(b"\n\n### RESPONSE")
    path, engine = request.split()[1].decode(), name.partition("/")[0]
    if engine == "triton":
        engine = "triton-vllm" if "vllm" in path else "triton-trtllm"
    capture = Capture(engine, path)
    parser = httptools.HttpResponseParser(capture)
    parser.feed_data(rest.partition(b"\n")[2])
    capture.status = parser.get_status_code()
    return capture


def answers_of(*engines):
    for engine in engines:
        for file in sorted((CAPTURES / engine).glob("*.http")):
            name = f"{engine}/{file.stem}"
            capture = load(name)
            failed = capture.status != 200 or b'{"error"' in capture.body
            if capture.path.endswith("/completions") and not failed:
                yield name


@pytest.mark.parametrize("name", list(answers_of("vllm", "llama.cpp", "ollama")))
def test_every_answer_gives_its_text_its_finish_and_its_usage(name):
    capture = load(name)
    reply = capture.read()
    parts = [part for document in capture.documents for part in document["choices"]]

    assert [choice.index for choice in reply.choices] == sorted({part["index"] for part in parts})
    for choice in reply.choices:
        own = [part for part in parts if part["index"] == choice.index]
        holders = [part.get("message") or part.get("delta") or part for part in own]
        assert choice.text == "".join(h.get("text") or h.get("content") or "" for h in holders)
        assert choice.reasoning == "".join(h.get("reasoning") or "" for h in holders)
        assert choice.finish.reason == own[-1]["finish_reason"]
    if usage := capture.documents[-1].get("usage"):
        counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
        assert counts == (usage["prompt_tokens"], usage["completion_tokens"])
    assert capture.read(size=1) == reply


@pytest.mark.parametrize("name", ["vllm/chat-tool-call", "vllm/chat-tool-call-stream"])
def test_a_tool_call(name):
    [call] = load(name).read().choices[0].calls.values()
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})


def test_llama_cpps_logprobs():
    [token] = load("llama.cpp/completion-logprobs").read().choices[0].logprobs
    assert (token["token"], round(token["logprob"], 3)) == ("The", -0.185)


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("vllm-stream", HELLO),
        ("vllm-generate", "Hello world"),
        ("trt-stream", HELLO),
        ("trt-generate", "Say hi: " + HELLO),
        ("ensemble-stream", HELLO),
        ("utf8-split-stream", "a😀b"),
    ],
)
def test_tritons_text(name, text, size):
    assert load(f"triton/{name}").read(size).choices[0].text == text


def test_tritons_counts_are_added_up():
    reply = load("triton/vllm-stream").read()
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 5)
    assert reply.choices[0].finish.reason == "stop"


BLAME = {
    InvalidRequest: [
        *("vllm/bad-value", "vllm/bad-value-stream", "vllm/bad-type", "vllm/malformed-json"),
        *("vllm/chat-tools-without-parser", "vllm/chat-request-template-refused"),
        *("vllm/completion-empty-prompt", "vllm/max-tokens-above-model-len"),
        *("llama.cpp/malformed-json", "llama.cpp/completion-n2", "ollama/completion-token-ids"),
        *("triton/int-for-bool", "triton/float-for-int", "triton/prompt-lone-surrogate"),
        *("triton/missing-required-input", "triton/vllm-parameters-array", "triton/null-input"),
    ],
    ContextOverflow: [
        "vllm/context-overflow-prompt",
        "llama.cpp/context-overflow-chat",
        "llama.cpp/context-overflow-completion-stream",
    ],
    NoChatTemplate: ["vllm/no-chat-template", "vllm/no-chat-template-stream"],
    ReplicaLoading: ["llama.cpp/health-loading"],
    ReplicaError: [
        *("vllm/engine-failure-mid-stream", "vllm/unknown-model", "ollama/unknown-model"),
        *("triton/error-first", "triton/error-first-stream", "triton/error-mid-stream"),
        *("triton/ensemble-error-mid-stream", "triton/dead-worker-generate"),
        *("triton/no-response-generate", "triton/no-response-stream", "triton/unknown-model"),
        "triton/vllm-generate-with-stream-true",
    ],
}


@pytest.mark.parametrize(("name", "blame"), [(n, b) for b, names in BLAME.items() for n in names])
def test_whose_fault_an_error_is(name, blame):
    with pytest.raises(GatewayError) as caught:
        load(name).read()
    assert type(caught.value) is blame


def replaying(stage, routes):
    server = stage.start(Server())
    for path, name in routes.items():
        capture = load(name)
        for method in ("GET", "POST"):
            server.route(method, path, lambda _, c=capture: Response(c.status, c.body))
    return server


def test_the_probes_understand_what_servers_say_of_themselves(stage):
    chat, completions = "/v1/chat/completions", "/v1/completions"
    routes = {
        "vllm": {
            "/v1/models": "vllm/models",
            "/version": "vllm/version",
            "/tokenize": "vllm/no-chat-template",
            chat: "vllm/bad-type",
            completions: "vllm/completion-empty-prompt",
        },
        "llama.cpp": {
            "/v1/models": "llama.cpp/models",
            "/props": "llama.cpp/props",
            chat: "llama.cpp/missing-messages",
            completions: "llama.cpp/missing-prompt",
        },
        "ollama": {"/v1/models": "ollama/models"},
        "triton-vllm": {"/v2/models/triton-vllm": "triton/model-metadata-vllm"},
        "triton-trtllm": {
            "/v2/models/triton-trtllm": "triton/model-metadata-trt",
            "/v2/models/triton-trtllm/config": "triton/ensemble-config",
        },
    }
    models = {name: {"backends": [replaying(stage, routes[name]).url]} for name in routes}
    status = stage.gateway({"models": models}).http.get("/admin/status").json()["models"]

    found = {name: status[name]["replicas"][0] for name in routes}
    assert [replica["engine"] for replica in found.values()] == list(routes)
    assert [sorted(replica["apis"]) for replica in found.values()] == [
        ["completions"],
        ["chat", "completions"],
        ["chat", "completions"],
        ["triton"],
        ["triton"],
    ]
    assert [status[name]["context_length"] for name in ("vllm", "llama.cpp")] == [256, 512]
