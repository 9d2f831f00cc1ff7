"""Real client libraries, each in its own environment, against scripted replicas."""

import pytest

from tests.clients.environments import run_client
from tests.support.answers import user
from tests.support.replicas import chatml, tokenize
from tests.support.replicas.pooling import vector

# The first run installs the client.
pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

LOOP = {
    "calls": [["get_weather", {"city": "Paris"}]],
    "text": "It is 21 degrees.",
    "output_tokens": 3,
}
VECTORS = [vector("one"), vector("three")]


def test_dspy(gateway, model, tmp_path):
    seen = run_client("dspy", tmp_path, gateway.url, model)

    wanted = {"answer": "Paris", "overflow": True}
    assert seen == {"chat": wanted, "text": wanted, "responses": wanted, "vectors": VECTORS}
    assert {"chat", "completions", "responses"} <= {x["route"] for x in gateway.logs(status=200)}


def test_langchain(gateway, model, tmp_path):
    seen = run_client("langchain", tmp_path, gateway.url, model)

    wanted = {"whole": LOOP, "streamed": LOOP, "overflow": True}
    assert seen.pop("counted") == len(tokenize(chatml([user("Weather in Paris?")])))
    assert seen == {"chat": wanted, "responses": wanted, "messages": wanted, "vectors": VECTORS}


def test_vercel_ai_sdk(gateway, model, tmp_path):
    seen = run_client("ai_sdk", tmp_path, gateway.url, model)

    # OpenAI's own providers show only OpenAI's summaries of reasoning.
    thoughts = {"compatible": "I must look.", "messages": "I must look."}
    for provider in ("compatible", "chat", "responses", "messages"):
        wanted = LOOP | {"reasoning": thoughts.get(provider)}
        assert seen[provider] == {"whole": wanted, "streamed": wanted}, provider
    assert seen["vectors"] == VECTORS
