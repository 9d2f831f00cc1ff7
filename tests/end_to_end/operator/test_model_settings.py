import pytest

from tests.support.answers import ask
from tests.support.asking import HI, chat, content
from tests.support.replicas import Vllm


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Vllm())


@pytest.fixture(scope="module")
def gateway(module_stage, replica):
    defaults = {
        "temperature": 0.5,
        "max_tokens": 7,
        "logprobs": False,
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"a": 1},
        "own_knob": 3,
    }
    settings = {"defaults": defaults, "system_prompt": "Be brief.", "drop_params": ["logit_bias"]}
    alone = {"backends": [replica.url]}
    models = {"m": alone | settings, "twice": alone | {"defaults": {"n": 2}}}
    return module_stage.gateway({"models": models})


def test_defaults_fill_only_what_the_client_left_open(gateway, replica):
    content(chat(gateway, temperature=None))
    sent = replica.last.json
    assert (sent["temperature"], sent["max_tokens"], sent["own_knob"]) == (0.5, 7, 3)
    assert "parallel_tool_calls" not in sent

    content(chat(gateway, temperature=0, max_completion_tokens=9))
    sent = replica.last.json
    assert (sent["temperature"], sent["max_completion_tokens"]) == (0, 9)
    assert "max_tokens" not in sent


def test_chat_defaults_stay_out_of_completions(gateway, replica):
    gateway.openai.completions.create(model="m", prompt="hi")
    assert replica.last.json.keys() == {"model", "prompt", "temperature", "max_tokens", "own_knob"}


def test_a_default_n_is_for_the_apis_that_can_carry_it(gateway):
    assert ask(gateway, "chat", "twice").texts == ["Hello world"] * 2
    assert ask(gateway, "triton", "twice").text == "Hello world"
    *_, last = gateway.openai.responses.create(model="twice", input="hi", stream=True)
    assert last.response.output_text == "Hello world"


def test_the_system_prompt_is_for_conversations_that_have_none(gateway, replica):
    content(chat(gateway))
    assert replica.last.json["messages"] == [{"role": "system", "content": "Be brief."}, *HI]
    own = [{"role": "developer", "content": "Ramble."}, *HI]
    content(chat(gateway, messages=own))
    assert replica.last.json["messages"] == own


def test_dropped_parameters_are_named(gateway, replica):
    assert chat(gateway, logit_bias={"1": 2}).headers["x-gateway-dropped"] == "logit_bias"
    assert "logit_bias" not in replica.last.json
    assert "x-gateway-dropped" not in chat(gateway).headers


@pytest.mark.parametrize("dropped", ["echo", "logprobs"])
def test_a_log_likelihood_is_refused_if_half_of_it_would_be_dropped(stage, dropped):
    replica = stage.start(Vllm())
    model = {"backends": [replica.url], "drop_params": [dropped]}
    gateway = stage.gateway({"models": {"m": model}})

    def complete(**fields):
        return gateway.http.post("/v1/completions", json={"model": "m", "prompt": "Hi", **fields})

    refused = complete(echo=True, logprobs=1, max_tokens=1)
    assert (refused.status_code, replica.requests) == (400, [])
    assert f"`drop_params` has '{dropped}'" in refused.json()["error"]["message"]
    assert complete(echo=True).status_code == complete(logprobs=1).status_code == 200
