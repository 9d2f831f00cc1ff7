"""Triton's `generate` as a front: where options may stand, and what is written."""

import orjson
import pytest

from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest, ReplicaError
from gateway.core.events import Extra, Finish, Logprobs, Text, Usage, collect
from gateway.fronts.triton import front

OPTIONS = {"temperature": 0, "max_tokens": 7, "stop": ["a"]}
EVENTS = [Text(0, "He"), Text(0, "llo"), Finish(0, "length"), Usage(3, 2)]
IDENTITY = {"model_name": "m", "model_version": "1"}


def decode(stream_route=False, **body):
    return front("m", "1", stream_route, Limits()).decode({"text_input": "Hi", **body})


def streamed(events, **body):
    _, encoder = decode(stream_route=True, **body)
    written = encoder.feed(events) + encoder.finish()
    return [orjson.loads(event.removeprefix(b"data: ")) for event in written.split(b"\n\n")[:-1]]


@pytest.mark.parametrize(
    "body",
    [
        OPTIONS,
        {"parameters": OPTIONS},
        {"sampling_parameters": OPTIONS},
        {"sampling_parameters": orjson.dumps(OPTIONS).decode()},
        {"parameters": {"sampling_parameters": orjson.dumps(OPTIONS).decode()}},
        {"sampling_parameters": '{"temperature": "0", "max_tokens": "7", "stop": ["a"]}'},
        {"temperature": 0, "parameters": {"max_tokens": 7, "temperature": 0}, "stop_words": ["a"]},
        {f"sampling_param_{name}": value for name, value in OPTIONS.items()},
        OPTIONS | {"bad_words": "", "seed": None, "stream": False, "exclude_input_in_output": True},
        OPTIONS | {"bad_words": [""], "parameters": None, "sampling_parameters": ""},
    ],
)
def test_options_may_stand_anywhere_under_any_dialects_names(body):
    assert decode(**body)[0].fields == {"prompt": "Hi", **OPTIONS}


def test_structured_outputs_may_be_encoded_once_more_as_vllms_backend_wants():
    inner = orjson.dumps({"structured_outputs": '{"regex": "a+"}', "stop": "5"}).decode()
    fields = decode(sampling_parameters=inner)[0].fields
    assert (fields["structured_outputs"], fields["stop"]) == ({"regex": "a+"}, "5")


def test_the_prompt_is_echoed_only_on_request():
    assert decode(exclude_input_in_output=False)[0].fields["echo"] is True


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text_input": 5}, "text_input"),
        ({"text_input": []}, "text_input"),
        ({"parameters": []}, "parameters"),
        ({"sampling_parameters": "{"}, "sampling_parameters"),
        ({"sampling_parameters": "[]"}, "sampling_parameters"),
        ({"sampling_parameters": '{"top_k": "many"}'}, "top_k"),
        ({"max_tokens": 1, "parameters": {"max_tokens": 2}}, "max_tokens"),
        ({"parameters": {"stream": 1}}, "stream"),
        ({"lora_name": ["a"]}, "lora_name"),
        ({"prompt": "other"}, "prompt"),
    ],
)
def test_a_wrong_input_is_named(body, param):
    with pytest.raises(InvalidRequest) as caught:
        decode(**body)
    assert (caught.value.param, param in caught.value.message) == (param, True)


def test_a_whole_answer_has_only_the_outputs_that_were_asked_for():
    def whole(**body):
        return orjson.loads(decode(**body)[1].whole(collect(EVENTS)))

    plain = IDENTITY | {"text_output": "Hello"}
    assert whole() == plain
    asked = whole(id="7", return_finish_reason=True, return_num_output_tokens=True)
    assert asked == plain | {"id": "7", "finish_reason": "length", "num_output_tokens": 2}


def test_a_stream_is_deltas_without_a_terminator():
    assert streamed(EVENTS) == [IDENTITY | {"text_output": text} for text in ("He", "llo")]


def test_the_finish_reason_is_the_word_none_until_the_end():
    events = streamed(EVENTS, return_finish_reason=True)
    assert [event["finish_reason"] for event in events] == ["None", "None", "length"]


@pytest.mark.parametrize(("events", "text"), [(EVENTS, "Hello"), (EVENTS[2:], "")])
def test_stream_false_gives_one_event_even_for_no_text(events, text):
    assert streamed(events, stream=False) == [IDENTITY | {"text_output": text}]


def test_several_sequences_are_arrays():
    events = streamed([Text(1, "b"), Text(0, "a")], n=2)
    assert [event["text_output"] for event in events] == [["", "b"], ["a", ""]]


def test_a_models_own_outputs_are_relayed_to_the_last():
    events = streamed([Text(0, "a"), Extra(0, "triton", "top", {"score": 1}), Finish(0, "stop")])
    assert events[-1]["score"] == 1


def test_logprobs_are_in_the_shape_of_vllms_backend():
    chosen, best = {"id": 5, "token": "a", "logprob": -2}, {"token": "b", "logprob": -1}
    scores = Logprobs(0, [chosen | {"top_logprobs": [chosen, best]}])
    first, _ = streamed([scores, Text(0, "a")], return_logprobs=True)

    [position] = orjson.loads(first["logprobs"])
    assert list(position.items()) == [
        ("5", {"logprob": -2, "rank": 2, "decoded_token": "a"}),
        ("b", {"logprob": -1, "rank": 1, "decoded_token": "b"}),
    ]


def test_a_failure_is_an_event_with_a_string():
    assert decode(stream_route=True)[1].fail(ReplicaError("No.")) == b'data: {"error":"No."}\n\n'
