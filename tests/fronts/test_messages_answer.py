import json

import pytest
from anthropic.types import Message
from hypothesis import given, settings

from gateway.core import errors
from gateway.core.events import Arguments, CallStart, Finish, Reasoning, Text, Usage, collect
from gateway.fronts.messages import FRONT
from tests.fronts.streams import answers, parse, read_message, stream_of, without_noise

HI = {"role": "user", "content": "hi"}
seeded = settings(derandomize=True, deadline=None, max_examples=150)


def encoder():
    return FRONT.decode({"model": "m", "max_tokens": 9, "messages": [HI]})[1]


def whole(events):
    body = json.loads(encoder().whole(collect(events)))
    Message.model_validate(body, strict=True)
    return without_noise(body)


def answer(*events):
    message = whole(events)
    assert read_message(stream_of(encoder(), events)) == message
    return message


def as_history(message):
    messages = [HI, {"role": "assistant", "content": message["content"]}, HI]
    return FRONT.decode({"model": "m", "max_tokens": 9, "messages": messages})[0].fields


@seeded
@given(answers(interleaved=False))
def test_a_stream_assembles_to_the_whole_answer(events):
    assert read_message(stream_of(encoder(), events)) == whole(events)


@seeded
@given(answers(interleaved=True))
def test_interleaved_events_make_the_same_turn(events):
    streamed, unstreamed = read_message(stream_of(encoder(), events)), whole(events)
    assert as_history(streamed) == as_history(unstreamed)
    assert {**streamed, "content": []} == {**unstreamed, "content": []}


def test_thinking_text_and_a_call():
    message = answer(
        Reasoning(0, "hm"),
        Text(0, "Looking."),
        CallStart(0, 0, "c1", "read"),
        Arguments(0, 0, '{"path": "a"}'),
        Finish(0, "tool_calls"),
        Usage(10, 4, {"prompt_tokens_details": {"cached_tokens": 8}}),
    )
    assert message == {
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [
            {"type": "thinking", "thinking": "hm", "signature": "unsigned"},
            {"type": "text", "text": "Looking."},
            {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "a"}},
        ],
        "stop_reason": "tool_use",
        "usage": {
            "input_tokens": 2,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 8,
            "output_tokens": 4,
        },
    }


@pytest.mark.parametrize(
    ("finish", "reason", "sequence"),
    [
        (Finish(0, "stop"), "end_turn", None),
        (Finish(0, "stop", "END"), "stop_sequence", "END"),
        (Finish(0, "stop", 42), "end_turn", None),
        (Finish(0, "length"), "max_tokens", None),
        (Finish(0, "content_filter"), "refusal", None),
    ],
)
def test_stop_reasons(finish, reason, sequence):
    message = answer(Text(0, "a"), finish)
    assert (message["stop_reason"], message.get("stop_sequence")) == (reason, sequence)


def test_a_forced_call_that_finishes_with_stop_is_tool_use():
    assert answer(CallStart(0, 0, "c", "f"), Finish(0, "stop"))["stop_reason"] == "tool_use"


@pytest.mark.parametrize(
    ("arguments", "reason", "expected"),
    [
        ([], "tool_calls", {}),
        ([" ", '\n{"a"', ": 1} "], "tool_calls", {"a": 1}),
        (['{"a": 1, "b": "unfini'], "length", {"a": 1}),
        (["[1,", " {}]"], "tool_calls", {"INVALID_JSON": "[1, {}]"}),
        (['{"n": 123456789012345678901234}'], "tool_calls", {"n": 123456789012345678901234}),
    ],
)
def test_input_is_always_an_object(arguments, reason, expected):
    pieces = [Arguments(0, 0, piece) for piece in arguments]
    message = answer(CallStart(0, 0, "c", "f"), *pieces, Finish(0, reason))
    assert message["content"][0]["input"] == expected


def test_broken_arguments_are_not_passed_off_as_their_readable_part():
    events = [CallStart(0, 0, "c", "f"), Arguments(0, 0, '{"a": 1, "b'), Finish(0, "tool_calls")]
    assert whole(events)["content"][0]["input"] == {"INVALID_JSON": '{"a": 1, "b'}


def test_calls_in_a_row_are_each_streamed_as_they_come():
    stream = encoder()
    stream.feed([CallStart(0, 0, "c0", "f"), Arguments(0, 0, "{}"), Text(0, "\n")])
    events = parse(stream.feed([CallStart(0, 1, "c1", "f"), Arguments(0, 1, '{"a')]))
    assert [(event["type"], event["index"]) for event in events] == [
        ("content_block_stop", 0),
        ("content_block_start", 1),
        ("content_block_delta", 1),
    ]


def test_more_arguments_for_a_closed_call_fail_the_stream():
    events = [CallStart(0, 0, "c0", "f"), Arguments(0, 0, "{}"), CallStart(0, 1, "c1", "f")]
    last = parse(stream_of(encoder(), [*events, Arguments(0, 0, "{}"), Finish(0, "stop")]))[-1]
    assert last["error"]["type"] == "api_error"


def test_heartbeats_open_the_stream_and_fit_anywhere():
    stream = encoder()
    first = stream.heartbeat()
    assert [event["type"] for event in parse(first)] == ["message_start", "ping"]
    rest = stream.feed([Text(0, "a")]) + stream.heartbeat() + stream_of(stream, [Text(0, "b")])
    assert read_message(first + rest)["content"] == [{"type": "text", "text": "ab"}]


def test_a_failure_closes_neither_the_call_nor_the_message():
    stream = encoder()
    stream.feed([CallStart(0, 0, "c", "f"), Arguments(0, 0, '{"a')])
    assert parse(stream.fail(errors.ReplicaError("It died."))) == [
        {"type": "error", "error": {"type": "api_error", "message": "It died."}}
    ]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (errors.InvalidRequest, "invalid_request_error"),
        (errors.Unauthorized, "authentication_error"),
        (errors.Forbidden, "permission_error"),
        (errors.ModelNotFound, "not_found_error"),
        (errors.TooLarge, "request_too_large"),
        (errors.RateLimited, "rate_limit_error"),
        (errors.ReplicaError, "api_error"),
        (errors.Unavailable, "overloaded_error"),
        (errors.ReplicaTimeout, "timeout_error"),
    ],
)
def test_error_types(error, kind):
    body = FRONT.error_body(error("Why."))
    assert body == {"type": "error", "error": {"type": kind, "message": "Why."}}


def test_overflow_has_the_words_that_claude_code_looks_for():
    body = FRONT.error_body(errors.ContextOverflow("Why."))
    assert body["error"]["message"] == "prompt is too long: Why."
