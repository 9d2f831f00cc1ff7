"""Each of the three fronts over the real Triton binary, in each dialect."""

import json

import pytest

from tests.real.triton import DEFAULT_TEXT
from tests.real.triton_repository import LANGUAGE_MODELS
from tests.support.answers import FRONTS, ask

pytestmark = pytest.mark.real

every_model = pytest.mark.parametrize("model", LANGUAGE_MODELS)
every_front = pytest.mark.parametrize("front", FRONTS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def gateway(module_stage, triton_server, smol_tokenizer):
    model = {"backends": [triton_server.url], "tokenizer": smol_tokenizer}
    config = {"cache": {"mode": "off"}, "models": dict.fromkeys(LANGUAGE_MODELS, model)}
    return module_stage.gateway(config)


@every_model
@every_front
@streamed_and_not
def test_the_answer_arrives_once_and_without_the_prompt(gateway, triton, model, front, stream):
    answer = ask(gateway, front, model, stream, "Say hello")

    assert answer.outcome == (DEFAULT_TEXT, "stop")
    (received,) = triton.requests
    prompt = received["inputs"]["text_input"]
    if front == "chat":
        assert prompt.endswith("<|im_start|>user\nSay hello<|im_end|>\n<|im_start|>assistant\n")
    else:
        assert prompt == "Say hello"
    assert received["parameters"] == {}, "Triton takes a misspelt input as a parameter"


@streamed_and_not
@pytest.mark.parametrize(
    "model", ["vllm", "trtllm", "trtllm_bls", "trtllm_unary", "ensemble_unary"]
)
def test_usage_is_the_models_own_where_it_reports_any(gateway, triton, model, stream):
    triton.say("one two", " three four", prompt_tokens=77)
    assert ask(gateway, "completions", model, stream).usage == (77, 2)


@streamed_and_not
@pytest.mark.parametrize("model", ["ensemble", "llmapi", "llmapi_unary"])
def test_usage_is_counted_where_the_model_reports_none(gateway, triton, model, stream):
    triton.say("one", " two", " three")
    answer = ask(gateway, "completions", model, stream, "Count, please:")
    assert answer.usage == (4, 3)


@every_model
def test_sampling_options_reach_the_right_tensors_zeros_included(gateway, triton, model):
    options = {"temperature": 0, "top_p": 0.5, "presence_penalty": 0.25, "seed": 0, "max_tokens": 7}
    assert ask(gateway, "chat", model, False, **options).status == 200

    (received,) = triton.requests
    inputs = received["inputs"]
    arrived = json.loads(inputs.get("sampling_parameters", "{}")) | {
        name.removeprefix("sampling_param_").removeprefix("random_"): value
        for name, value in inputs.items()
    }
    assert {name: arrived.get(name) for name in options} == options


@every_model
@streamed_and_not
def test_a_limit_is_sent_and_reaching_it_is_reported(gateway, triton, model, stream):
    for _ in range(2):
        triton.say(*[" word"] * 40)
    unlimited = ask(gateway, "chat", model, stream)
    limited = ask(gateway, "chat", model, stream, max_tokens=5)
    assert unlimited.outcome == (" word" * 40, "stop")
    assert limited.outcome == (" word" * 5, "length")


@every_model
@streamed_and_not
@pytest.mark.parametrize("tokens", [("one ", "END", " two"), ("one E", "ND two")])
def test_a_stop_string_is_cut_off_however_it_is_tokenized(gateway, triton, model, stream, tokens):
    triton.say(*tokens)
    answer = ask(gateway, "chat", model, stream, stop=["END"])
    assert answer.outcome == ("one ", "stop")


@every_model
@every_front
@streamed_and_not
def test_a_character_split_between_events_arrives_whole(gateway, triton, model, front, stream):
    triton.say(b"a\xf0\x9f", b"\x98", b"\x80b\xc3", b"\xa9")
    answer = ask(gateway, front, model, stream)
    assert answer.text == "a😀bé"
