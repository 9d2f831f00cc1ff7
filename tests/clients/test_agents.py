"""Agent libraries in their default modes, on a real model that the gateway renders prompts for."""

import json

import pytest

from tests.clients.environments import run_client
from tests.real.llama_cpp import run_granite
from tests.support.answers import ask

# The first run installs the client.
pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

FORECAST = {"looked_up": ["Paris"], "report": {"city": "Paris", "celsius": 21}}


@pytest.fixture(scope="module")
def gateway(module_stage, tmp_path_factory):
    llama = module_stage.start(run_granite(tmp_path_factory.mktemp("granite")))
    model = {"backends": [llama.url], "model": "granite", "tokenizer": llama.tokenizer}
    models = {
        "granite": model | {"api": "completions"},
        # The gateway sends no guide to a server that it does not know, as to a Triton without one.
        "unguided": model | {"api": "completions", "engine": "generic"},
    }
    return module_stage.gateway({"models": models, "responses": {"store": True}})


def test_openai_agents_calls_a_tool_fills_its_output_type_and_goes_on(gateway, tmp_path):
    seen = run_client("openai_agents", tmp_path, gateway.url, "granite")

    assert "Paris" in seen.pop("remembered")
    assert seen == FORECAST


@pytest.mark.parametrize("name", ["granite", "unguided"])
def test_pydantic_ai(gateway, name, tmp_path):
    assert run_client("pydantic_ai", tmp_path, gateway.url, name) == FORECAST


@pytest.mark.parametrize("name", ["granite", "unguided"])
def test_instructor(gateway, name, tmp_path):
    maria = {"name": "Maria", "age": 34}
    assert run_client("instructor", tmp_path, gateway.url, name) == {
        "whole": maria,
        "streamed": maria,
    }


def test_required_keeps_the_models_parallel_calls(gateway):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    weather = {"name": "get_weather", "description": "The weather.", "parameters": parameters}
    answer = ask(
        gateway,
        "chat",
        "granite",
        stream=True,
        prompt="What is the weather in Paris and in Tokyo?",
        tools=[{"type": "function", "function": weather}],
        tool_choice="required",
        temperature=0,
        max_tokens=100,
    )
    cities = [json.loads(call["arguments"])["city"] for call in answer.only.calls]
    assert (cities, answer.only.finish_reason) == (["Paris", "Tokyo"], "tool_calls")
