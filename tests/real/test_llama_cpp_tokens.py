"""Token routes and embeddings in front of the real llama.cpp."""

import math

import pytest

pytestmark = pytest.mark.real

MESSAGES = [{"role": "user", "content": "Grüße! What is the capital of France?"}]


@pytest.fixture(scope="module")
def gateway(module_stage, llama, llama_with_bos, llama_embeddings):
    models = {"embedder": {"backends": [llama_embeddings.url]}}
    for name, server in (("plain", llama), ("bos", llama_with_bos)):
        lent = {"backends": [server.url]}
        models[f"{name}-lent"] = lent
        models[f"{name}-lent-raw"] = lent | {"api": "completions"}
        models[f"{name}-local"] = lent | {"tokenizer": server.tokenizer}
    return module_stage.gateway({"models": models})


def post(gateway, path, model, **body):
    response = gateway.http.post(path, json={"model": model, **body}, timeout=120)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("source", ["lent", "lent-raw", "local"])
@pytest.mark.parametrize("server", ["plain", "bos"])
def test_the_count_is_what_the_server_then_reports(gateway, server, source):
    model, request = f"{server}-{source}", {"system": "Be brief.", "messages": MESSAGES}
    counted = post(gateway, "/v1/messages/count_tokens", model, **request)["input_tokens"]
    chat = [{"role": "system", "content": "Be brief."}, *MESSAGES]
    usage = post(gateway, "/v1/chat/completions", model, messages=chat, max_tokens=1)["usage"]
    assert counted == usage["prompt_tokens"]


@pytest.mark.parametrize("server", ["plain", "bos"])
def test_the_servers_tokens_are_those_of_the_files(gateway, server):
    text = "Grüße 😀<|im_end|>"
    lent = post(gateway, "/tokenize", f"{server}-lent", prompt=text, return_token_strs=True)
    assert lent["tokens"] == post(gateway, "/tokenize", f"{server}-local", prompt=text)["tokens"]
    assert len(lent["token_strs"]) == lent["count"]
    back = post(gateway, "/detokenize", f"{server}-lent", tokens=lent["tokens"])
    assert back == post(gateway, "/detokenize", f"{server}-local", tokens=lent["tokens"])
    assert back["prompt"].endswith(text)


def test_dimensions_hold_though_the_server_ignores_them(gateway):
    [whole] = gateway.openai.embeddings.create(model="embedder", input="Hi").data
    [short] = gateway.openai.embeddings.create(model="embedder", input="Hi", dimensions=8).data
    start = whole.embedding[:8]
    assert short.embedding == pytest.approx([x / math.hypot(*start) for x in start], abs=1e-3)


def test_a_server_without_embeddings_names_its_switch(gateway):
    response = gateway.http.post("/v1/embeddings", json={"model": "plain-lent", "input": "Hi"})
    assert response.status_code == 400
    assert "--embeddings" in response.json()["error"]["message"]
