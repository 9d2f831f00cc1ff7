"""Each of the three fronts over the real Triton binary, in each dialect."""

import json

import pytest

from tests.real.asking import FRONTS, ask
from tests.real.triton import DEFAULT_TEXT, DEFAULT_TOKEN_COUNT
from tests.real.triton_repository import LANGUAGE_MODELS
from tests.support.process import run_gateway

pytestmark = pytest.mark.real

every_model = pytest.mark.parametrize("model", LANGUAGE_MODELS)
every_front = pytest.mark.parametrize("front", FRONTS)
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def url(triton_server, smol_tokenizer, tmp_path_factory):
    model = {"backends": [triton_server.url], "tokenizer": smol_tokenizer}
    config = {"cache": {"mode": "off"}, "models": dict.fromkeys(LANGUAGE_MODELS, model)}
    with run_gateway(tmp_path_factory.mktemp("gateway"), config) as url:
        yield url


@every_model
@every_front
@streamed_and_not
def test_the_answer_arrives_once_and_without_the_prompt(url, triton, model, front, stream):
    answer = ask(url, front, model, stream, "Say hello")

    assert (answer.status, answer.error) == (200, None)
    assert (answer.text, answer.finish_reason) == (DEFAULT_TEXT, "stop")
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
def test_usage_is_the_models_own_where_it_reports_any(url, triton, model, stream):
    answer = ask(url, "completions", model, stream, "Three words, uncounted")
    assert (answer.prompt_tokens, answer.completion_tokens) == (3, DEFAULT_TOKEN_COUNT)


@streamed_and_not
@pytest.mark.parametrize("model", ["ensemble", "llmapi", "llmapi_unary"])
def test_usage_is_counted_where_the_model_reports_none(url, triton, model, stream):
    triton.say("one", " two", " three")
    answer = ask(url, "completions", model, stream, "Count, please:")
    assert (answer.prompt_tokens, answer.completion_tokens) == (4, 3)


@every_model
def test_sampling_options_reach_the_right_tensors_zeros_included(url, triton, model):
    options = {"temperature": 0, "top_p": 0.5, "presence_penalty": 0.25, "seed": 0, "max_tokens": 7}
    assert ask(url, "chat", model, False, **options).status == 200

    (received,) = triton.requests
    inputs = received["inputs"]
    arrived = json.loads(inputs.get("sampling_parameters", "{}")) | {
        name.removeprefix("sampling_param_").removeprefix("random_"): value
        for name, value in inputs.items()
    }
    assert {name: arrived.get(name) for name in options} == options


@every_model
@streamed_and_not
def test_a_limit_is_sent_and_reaching_it_is_reported(url, triton, model, stream):
    for _ in range(2):
        triton.say(*[" word"] * 40)
    unlimited = ask(url, "chat", model, stream)
    limited = ask(url, "chat", model, stream, max_tokens=5)
    assert (unlimited.text, unlimited.finish_reason) == (" word" * 40, "stop")
    assert (limited.text, limited.finish_reason) == (" word" * 5, "length")


@every_model
@streamed_and_not
@pytest.mark.parametrize("tokens", [("one ", "END", " two"), ("one E", "ND two")])
def test_a_stop_string_is_cut_off_however_it_is_tokenized(url, triton, model, stream, tokens):
    triton.say(*tokens)
    answer = ask(url, "chat", model, stream, stop=["END"])
    assert (answer.text, answer.finish_reason) == ("one ", "stop")


@every_model
@every_front
@streamed_and_not
def test_a_character_split_between_events_arrives_whole(url, triton, model, front, stream):
    triton.say(b"a\xf0\x9f", b"\x98", b"\x80b\xc3", b"\xa9")
    answer = ask(url, front, model, stream)
    assert (answer.text, answer.error) == ("a😀bé", None)
