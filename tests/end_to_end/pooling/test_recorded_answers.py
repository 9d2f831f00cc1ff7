"""Recorded exchanges with real servers, played through the gateway."""

import json

import pytest

from tests.support.corpus import corpus_folder
from tests.support.replicas import LlamaCpp, Response, Vllm

CAPTURES = corpus_folder() / "captures"


@pytest.fixture(scope="module")
def replicas(module_stage):
    return {"vllm": module_stage.start(Vllm()), "llama.cpp": module_stage.start(LlamaCpp())}


@pytest.fixture(scope="module")
def gateway(module_stage, replicas):
    models = {name: {"backends": [r.url], "context_length": 256} for name, r in replicas.items()}
    return module_stage.gateway({"models": models})


def essence(answer):
    """Without what is new in each answer, and the nulls of vLLM's usage."""
    usage = {name: value for name, value in answer.get("usage", {}).items() if value is not None}
    data = [{n: v for n, v in i.items() if n != "encoding_format"} for i in answer.get("data", ())]
    return answer | {"id": "", "created": 0, "model": "", "usage": usage, "data": data}


@pytest.mark.parametrize(
    "name",
    [
        "vllm/classify",
        "vllm/pooling",
        "vllm/score",
        "vllm/score-text-1-2",
        "vllm/tokenize",
        "vllm/tokenize-messages",
        "vllm/detokenize",
        "llama.cpp/embeddings",
    ],
)
def test_the_client_gets_what_the_server_itself_answered(gateway, replicas, name):
    request, response = (CAPTURES / f"{name}.http").read_bytes().split(b"\n\n### RESPONSE")
    path, body = request.split()[1].decode(), json.loads(request[request.index(b"{") :])
    recorded, engine = response.partition(b"\r\n\r\n")[2], name.partition("/")[0]
    replicas[engine].route("POST", path, lambda _: Response(200, recorded))
    answer = gateway.http.post(path, json=body | {"model": engine}).json()
    assert essence(answer) == essence(json.loads(recorded))
