"""A real model as the oracle: what the gateway renders must give what its own chat gives."""

import httpx
import pytest

from tests.real.llama_cpp import CONTEXT_LENGTH
from tests.support.answers import ask, ask_directly

pytestmark = pytest.mark.real

# Reusing a cached prefix changes the arithmetic, and now and then the text.
GREEDY = {"temperature": 0, "cache_prompt": False}
CONVERSATIONS = {
    "ends by itself": {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "max_tokens": 24,
    },
    "several turns, cut by the limit": {
        "messages": [
            {"role": "system", "content": "Réponds en français."},
            {"role": "user", "content": "My cat is 猫 😀.\n"},
            {"role": "assistant", "content": " Noted. "},
            {"role": "user", "content": "Tell a long story about it."},
        ],
        "max_tokens": 8,
    },
}


@pytest.fixture(scope="module", params=["llama", "llama_with_bos"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def gateway(module_stage, server):
    raw = {"backends": [server.url], "api": "completions", "model": "smol"}
    models = {"from-folder": raw | {"tokenizer": server.tokenizer}, "from-server": raw}
    config = {"cache": {"mode": "off"}, "models": models}
    return module_stage.gateway(config)


@pytest.fixture(scope="module")
def own_answers(server):
    answers = {
        name: ask_directly(server.url, "chat", "smol", **options, **GREEDY)
        for name, options in CONVERSATIONS.items()
    }
    assert [reason for _, reason, _ in answers.values()] == ["stop", "length"]
    return answers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_chat_over_completions_equals_the_servers_own_chat(gateway, own_answers, name, stream):
    answer = ask(gateway, "chat", "from-folder", stream, **CONVERSATIONS[name], **GREEDY)
    assert answer.summary == own_answers[name]


def test_the_template_that_the_server_tells_does_as_well(gateway, own_answers):
    name = "ends by itself"
    answer = ask(gateway, "chat", "from-server", True, **CONVERSATIONS[name], **GREEDY)
    assert answer.summary == own_answers[name]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["from-folder", "from-server"])
def test_a_prompt_past_the_context_is_a_400_with_openais_code(gateway, model, stream):
    answer = ask(gateway, "chat", model, stream, "word " * CONTEXT_LENGTH)
    assert (answer.status, answer.code) == (400, "context_length_exceeded")


def test_a_backend_url_is_all_that_serve_needs(llama, stage):
    options = CONVERSATIONS["ends by itself"] | GREEDY
    gateway = stage.gateway(None, "--backend", llama.url)
    models = gateway.http.get("/v1/models").json()["data"]
    answer = ask(gateway, "chat", "smol", stream=True, **options)
    assert [model["id"] for model in models] == ["smol"]
    assert answer.summary == ask_directly(llama.url, "chat", "smol", **options)
    assert "Paris" in answer.text
    for finding in ("llama.cpp", f" {CONTEXT_LENGTH} ", f"{gateway.url}/v1"):
        assert finding in gateway.output


def test_embeddings_equal_the_servers_own(llama_embeddings, stage):
    def embed(url):
        body = {"model": "smol", "input": ["A cat.", "A dog."]}
        response = httpx.post(f"{url}/v1/embeddings", json=body, timeout=60)
        assert response.status_code == 200, response.text
        items = response.json()["data"]
        return [value for item in items for value in item["embedding"]]

    gateway = stage.gateway(None, "--backend", llama_embeddings.url)
    assert embed(gateway.url) == pytest.approx(embed(llama_embeddings.url), abs=1e-3)
