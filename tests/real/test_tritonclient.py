"""NVIDIA's `tritonclient`, in its own environment, on the real Triton and through the gateway."""

import pytest

from tests.clients.environments import run_client

# The first run installs the client.
pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

KEY = "a-key-for-the-tests"
ALLOWED = ["classifier", "minilm_half", "minilm_tokens", "vllm"]


def test_the_gateway_answers_as_triton_does(stage, triton, tmp_path):
    config = {
        "models": {name: {"backends": [triton.url]} for name in (*ALLOWED, "reranker")},
        "aliases": {"sentiment": "classifier"},
        "keys": [{"name": "client", "key": KEY, "models": ALLOWED}],
    }
    gateway = stage.gateway(config)

    direct, relayed, own = run_client("tritonclient", tmp_path, triton.url, gateway.url, KEY)

    assert relayed == direct
    assert direct["binary"] == ["r-1", "classifier", "1", "float32", [2, 2], [0, 2, 1, 0]]
    assert (direct["ready"], direct["too_many"][0]) == ([True, True, False], 400)
    assert own == {
        "server": "inference-gateway",
        "index": [*ALLOWED, "sentiment"],
        "alias": ["r-1", "sentiment", *direct["binary"][2:]],
        "text": ["r-1", "vllm", "1", "object", [1], ["Hello world"]],
        "no_key": 401,
        "forbidden": 403,
        "version": 404,
        "unload": 400,
    }
