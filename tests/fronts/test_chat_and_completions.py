"""OpenAI's two APIs as fronts: what is refused, and what is written."""

import itertools

import orjson
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from gateway.core.errors import InvalidRequest, ReplicaError
from gateway.core.events import (
    Arguments,
    CallStart,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Usage,
    collect,
)
from gateway.fronts import chat, completions

HI = [{"role": "user", "content": "Hi"}]
TOKEN = {"token": "ab", "logprob": -1.0, "bytes": [97, 98], "top_logprobs": []}
EVENTS = [
    Extra(0, "chat", "envelope", {"system_fingerprint": "fp"}),
    Reasoning(0, "hm"),
    Logprobs(0, [TOKEN]),
    Text(0, "ab"),
    Text(1, '"é\n'),
    Text(0, "c"),
    CallStart(0, 0, "call_1", "f"),
    Arguments(0, 0, "{}"),
    Finish(0, "tool_calls"),
    Finish(1, "length"),
    Usage(3, 4),
]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def chat_encoder(**fields):
    return chat.decode({"model": "m", "messages": HI, **fields})[1]


def chunks_of(written):
    *events, done, end = written.split(b"\n\n")
    assert (done, end) == (b"data: [DONE]", b"")
    return [orjson.loads(event.removeprefix(b"data: ")) for event in events]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": 5}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": "Hi"}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [*HI, {"role": "user", "content": 5}]}, "messages[1].content"),
        (
            {"messages": [{"role": "user", "content": [{"text": "a"}]}]},
            "messages[0].content[0].type",
        ),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "0"}, "temperature"),
        ({"temperature": True}, "temperature"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"logprobs": 2}, "logprobs"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ],
)
def test_a_wrong_chat_field_is_named(fields, param):
    with pytest.raises(InvalidRequest) as caught:
        chat_encoder(**fields)
    assert (caught.value.param, f"'{param}'" in caught.value.message) == (param, True)


@pytest.mark.parametrize("prompt", [None, 5, [], [[]], ["a", 1], [-1], {"a": 1}])
def test_a_wrong_prompt_is_named(prompt):
    with pytest.raises(InvalidRequest) as caught:
        completions.decode({"model": "m", "prompt": prompt})
    assert caught.value.param.startswith("prompt")


def test_unknown_fields_keep_their_order_and_delivery_is_set_apart():
    request, _ = chat.decode({"z": 1, "model": "m", "messages": HI, "a": None, **STREAM})
    assert (list(request.fields), request.stream) == (["z", "messages", "a"], True)


def test_a_whole_chat_answer_fits_the_sdks_schema():
    answer = ChatCompletion.model_validate_json(chat_encoder().whole(collect(EVENTS)))
    first, second = answer.choices

    assert (first.message.content, second.message.content) == ("abc", '"é\n')
    assert first.message.reasoning == first.message.reasoning_content == "hm"
    assert first.message.tool_calls[0].function.arguments == "{}"
    assert (answer.system_fingerprint, answer.usage.total_tokens) == ("fp", 7)


def test_a_chat_stream_fits_the_sdks_schema_and_names_each_role_once():
    encoder = chat_encoder(**STREAM)
    chunks = chunks_of(encoder.feed(EVENTS) + encoder.finish())
    *parts, last = map(ChatCompletionChunk.model_validate, chunks)

    assert [p.choices[0].index for p in parts if p.choices[0].delta.role] == [0, 1]
    assert (last.choices, last.usage.total_tokens) == ([], 7)
    assert {chunk["system_fingerprint"] for chunk in chunks} == {"fp"}


def test_how_events_are_batched_does_not_change_the_stream():
    def written(*batches):
        encoder = chat_encoder(**STREAM)
        chunks = chunks_of(b"".join(map(encoder.feed, batches)) + encoder.finish())
        return [chunk | {"id": "", "created": 0} for chunk in chunks]

    for cut in range(len(EVENTS)):
        assert written(EVENTS[:cut], EVENTS[cut:]) == written(EVENTS)


def test_each_chunk_has_its_own_running_count_though_several_come_at_once():
    options = {"include_usage": True, "continuous_usage_stats": True}
    encoder = chat_encoder(stream=True, stream_options=options)
    events = itertools.chain.from_iterable((Text(0, "a"), Usage(1, n)) for n in (1, 2, 3))
    chunks = chunks_of(encoder.feed(list(events)) + encoder.finish())
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


def test_a_failure_is_an_event_without_a_finish_reason():
    encoder = chat_encoder(**STREAM)
    text, error = chunks_of(encoder.feed([Text(0, "a")]) + encoder.fail(ReplicaError("Broke.")))
    assert (text["choices"][0]["finish_reason"], error["error"]["message"]) == (None, "Broke.")


def test_completions_get_parallel_lists_of_logprobs_and_no_fields_of_chat():
    _, encoder = completions.decode({"model": "m", "prompt": "Hi"})
    events = [EVENTS[0], Logprobs(0, [TOKEN, TOKEN]), Text(0, "abab"), Finish(0, "stop", "x")]
    answer = orjson.loads(encoder.whole(collect(events)))

    assert "system_fingerprint" not in answer
    assert answer["choices"][0]["stop_reason"] == "x"
    assert answer["choices"][0]["logprobs"] == {
        "tokens": ["ab", "ab"],
        "token_logprobs": [-1, -1],
        "top_logprobs": [{}, {}],
        "text_offset": [0, 2],
    }
