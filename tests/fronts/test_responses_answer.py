import json

import pytest
from hypothesis import given, settings
from openai.types.responses import Response

from gateway.core import errors
from gateway.core.events import (
    Arguments,
    CallStart,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Usage,
    collect,
)
from gateway.fronts.responses import FRONT
from tests.fronts.streams import (
    RESPONSES_EVENT,
    TERMINAL,
    answers,
    parse,
    read_response,
    stream_of,
    without_noise,
)

READ = {"type": "function", "name": "read"}
TOOLS = [
    {"type": "function", "name": "plain"},
    {"type": "namespace", "name": "fs", "description": "", "tools": [READ]},
    {"type": "custom", "name": "patch"},
    {"type": "tool_search", "execution": "client"},
]
seeded = settings(derandomize=True, deadline=None, max_examples=150)


def encoder():
    return FRONT.decode({"model": "m", "input": "hi", "tools": TOOLS})[1]


def whole(events):
    body = json.loads(encoder().whole(collect(events)))
    Response.model_validate(body, strict=True)
    return without_noise(body)


def streamed(events):
    return without_noise(read_response(stream_of(encoder(), events)))


def answer(*events):
    response = whole(events)
    assert streamed(events) == response
    return response


def as_history(response):
    items = [{"role": "user", "content": "hi"}, *response["output"]]
    return FRONT.decode({"model": "m", "input": items})[0].fields


@seeded
@given(answers(interleaved=False))
def test_a_stream_assembles_to_the_whole_answer(events):
    assert streamed(events) == whole(events)


@seeded
@given(answers(interleaved=True))
def test_interleaved_events_make_the_same_turn(events):
    one, other = streamed(events), whole(events)
    assert as_history(one) == as_history(other)
    assert {**one, "output": []} == {**other, "output": []}


def test_reasoning_text_and_usage():
    details = {
        "prompt_tokens_details": {"cached_tokens": 8},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    response = answer(Reasoning(0, "hm"), Text(0, "4"), Finish(0, "stop"), Usage(10, 2, details))
    assert response["status"] == "completed"
    assert [item["content"] for item in response["output"]] == [
        [{"type": "reasoning_text", "text": "hm"}],
        [{"type": "output_text", "text": "4", "annotations": [], "logprobs": []}],
    ]
    assert response["usage"] == {
        "input_tokens": 10,
        "input_tokens_details": {"cached_tokens": 8, "cache_write_tokens": 0},
        "output_tokens": 2,
        "output_tokens_details": {"reasoning_tokens": 1},
        "total_tokens": 12,
    }


@pytest.mark.parametrize("usage", [[], [Usage(0, 0, {"prompt_tokens_details": None})]])
def test_usage_is_integers_even_if_nobody_counted(usage):
    counts = answer(Finish(0, "stop"), *usage)["usage"]
    assert (counts["total_tokens"], counts["input_tokens_details"]["cached_tokens"]) == (0, 0)


def test_a_namespaced_call_gets_its_own_name_back():
    response = answer(CallStart(0, 0, "c", "fs__read"), Finish(0, "tool_calls"))
    assert response["output"] == [
        {
            "type": "function_call",
            "call_id": "c",
            "name": "read",
            "namespace": "fs",
            "arguments": "{}",
            "status": "completed",
        }
    ]


@pytest.mark.parametrize("arguments", ['{"query": "read"}', '{\r\n  "query": "read"\n}\n'])
def test_a_tool_search_returns_as_its_own_kind_of_item(arguments):
    events = [CallStart(0, 0, "c", "tool_search"), Arguments(0, 0, arguments)]
    events.append(Finish(0, "tool_calls"))
    item = {"type": "tool_search_call", "call_id": "c", "execution": "client"}
    item |= {"arguments": {"query": "read"}, "status": "completed"}
    assert whole(events)["output"] == [item]
    *_, added, done, _ = parse(stream_of(encoder(), events))
    assert RESPONSES_EVENT.validate_python(added).type == "response.output_item.added"
    assert without_noise(done["item"]) == item


def test_a_call_to_an_unknown_tool_is_left_for_the_client_to_refuse():
    [item] = answer(CallStart(0, 0, "c", "fs__write"), Finish(0, "tool_calls"))["output"]
    assert (item["name"], item.get("namespace")) == ("fs__write", None)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"input": "a\\nb"}', "a\nb"),
        ('{"patch": "a"}', "a"),
        ("*** Begin", "*** Begin"),
        ('{"a": "1", "b": "2"}', '{"a": "1", "b": "2"}'),
        ('{"input": "say "hi" now"}', '{"input": "say "hi" now"}'),
        ('{"input": "unclosed', '{"input": "unclosed'),
        ('"a" b', '"a" b'),
    ],
)
def test_a_custom_call_returns_its_plain_input(arguments, expected):
    events = [CallStart(0, 0, "c", "patch"), Arguments(0, 0, arguments), Finish(0, "tool_calls")]
    [item] = answer(*events)["output"]
    assert (item["type"], item["input"]) == ("custom_tool_call", expected)


@pytest.mark.parametrize(
    ("name", "field", "expected"),
    [("plain", "arguments", '{"input": "ab'), ("patch", "input", "ab")],
)
def test_only_the_call_that_was_cut_off_is_incomplete(name, field, expected):
    response = answer(
        Text(0, "Two calls."),
        CallStart(0, 0, "c0", "plain"),
        Arguments(0, 0, "{}"),
        CallStart(0, 1, "c1", name),
        Arguments(0, 1, '{"input": "ab'),
        Finish(0, "length"),
    )
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed"] * 2 + ["incomplete"]
    assert response["output"][-1][field] == expected


def test_logprobs_go_with_their_text():
    def token(text):
        return {"token": text, "logprob": -1.0, "bytes": None, "top_logprobs": []}

    events = [Logprobs(0, [token("a")]), Text(0, "a"), Logprobs(0, [token("é")]), Text(0, "é")]
    events.append(Finish(0, "stop"))
    scores = answer(*events)["output"][0]["content"][0]["logprobs"]
    assert [score["bytes"] for score in scores] == [[97], [195, 169]]
    deltas = [event for event in parse(stream_of(encoder(), events)) if "delta" in event]
    assert [event["logprobs"] for event in deltas] == [scores[:1], scores[1:]]


def test_heartbeats_are_numbered_events_that_fit_anywhere():
    stream = encoder()
    start = stream.heartbeat() + stream.feed([Text(0, "a")])
    beat = stream.heartbeat()
    assert [event["type"] for event in parse(beat)] == ["response.in_progress"]
    response = read_response(start + beat + stream_of(stream, [Text(0, "b")]))
    assert response["output"][0]["content"][0]["text"] == "ab"


def test_a_failure_never_hands_over_the_open_call():
    stream = encoder()
    start = stream.feed([CallStart(0, 0, "c", "plain"), Arguments(0, 0, '{"a')])
    events = parse(start + stream.fail(errors.ReplicaError("It died.")))
    kinds = [RESPONSES_EVENT.validate_python(event).type for event in events]
    assert "response.output_item.done" not in kinds
    assert [kind for kind in kinds if kind in TERMINAL] == ["response.failed"] == kinds[-1:]
    assert events[-1]["response"]["error"] == {"code": "server_error", "message": "It died."}
    assert events[-1]["response"]["output"][0]["status"] == "incomplete"


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (errors.ContextOverflow, "context_length_exceeded"),
        (errors.InvalidRequest, "invalid_prompt"),
        (errors.ReplicaBusy, "rate_limit_exceeded"),
        (errors.ReplicaTimeout, "server_error"),
    ],
)
def test_a_failure_has_a_code_that_codex_acts_on(error, code):
    events = parse(encoder().fail(error("Why.")))
    assert events[0]["type"] == "response.created"
    assert events[-1]["response"]["error"]["code"] == code
