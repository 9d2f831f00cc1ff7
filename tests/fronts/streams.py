"""Strict readers of Responses and Messages streams, and the answers to try them on."""

import json

from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import RawMessageStreamEvent
from hypothesis import strategies as st
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.core.events import Arguments, CallStart, Finish, Reasoning, Text, Usage

RESPONSES_EVENT = TypeAdapter(ResponseStreamEvent)
MESSAGES_EVENT = TypeAdapter(RawMessageStreamEvent)
TERMINAL = ("response.completed", "response.incomplete", "response.failed")
ITEM_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def parse(stream):
    assert stream.endswith(b"\n\n")
    events = []
    for frame in stream.split(b"\n\n")[:-1]:
        name, data = frame.split(b"\n")
        event = json.loads(data.removeprefix(b"data: "))
        assert name.decode() == f"event: {event['type']}"
        events.append(event)
    return events


def read_response(stream):
    """The final response, once every event has been checked against it."""
    events = parse(stream)
    for event in events:
        RESPONSES_EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert events[-1]["type"] in TERMINAL
    assert {event["response"]["id"] for event in events if "response" in event} == {response["id"]}
    rest = [event for event in events[2:-1] if event["type"] != "response.in_progress"]
    places = [event["output_index"] for event in rest]
    assert places == sorted(places)
    assert set(places) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        _check_item(item, [event for event in rest if event["output_index"] == index])
    return response


def _check_item(item, events):
    name, field = ITEM_EVENTS[item["type"]]
    deltas = [event["delta"] for event in events if "delta" in event]
    order = [*[f"{name}.delta"] * len(deltas), f"{name}.done"]
    if "content" in item:
        order = ["content_part.added", *order, "content_part.done"]
        assert events[0]["item"]["content"] == []
        assert [events[-2]["part"]] == item["content"]
    order = ["output_item.added", *order, "output_item.done"]
    assert [event["type"].removeprefix("response.") for event in events] == order
    assert {event.get("item_id") or event["item"]["id"] for event in events} == {item["id"]}
    assert events[0]["item"]["status"] == "in_progress"
    assert events[-1]["item"] == item
    text = item.get("content", [item])[0][field]
    assert "".join(deltas) == events[order.index(f"{name}.done")][field] == text


def read_message(stream):
    """The message that Anthropic's SDK makes of the stream, once its order has been checked."""
    events = parse(stream)
    assert events[0]["type"] == "message_start"
    events = [event for event in events if event["type"] != "ping"]
    assert [event["type"] for event in events[-2:]] == ["message_delta", "message_stop"]
    closed, is_open = 0, False
    for event in events[1:-2]:
        assert event["index"] == closed
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        closed += not is_open
    assert not is_open
    message, buffers = None, {}
    for event in events:
        typed = MESSAGES_EVENT.validate_python(event)
        message = accumulate_event(event=typed, current_snapshot=message, json_bufs=buffers)
    return without_noise(message.model_dump())


def without_noise(value):
    """Leaves out nulls, and the ids and times that differ from one answer to the next."""
    if isinstance(value, list):
        return [without_noise(member) for member in value]
    if not isinstance(value, dict):
        return value
    noise = ("created_at", "completed_at", *(() if value.get("type") == "tool_use" else ("id",)))
    return {k: without_noise(v) for k, v in value.items() if v is not None and k not in noise}


def stream_of(encoder, events):
    return b"".join(encoder.feed([event]) for event in events) + encoder.finish()


@st.composite
def answers(draw, interleaved):
    """Reasoning, text and calls, cut anywhere; if interleaved, their pieces are mixed."""

    def pieces(text):
        cuts = sorted(draw(st.lists(st.integers(0, len(text)), max_size=3)))
        return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    words = st.text('ab }"\\\né猫\u2028', max_size=6)
    reason = draw(st.sampled_from(["stop", "length", "tool_calls"]))
    strands = [[kind(0, piece) for piece in pieces(draw(words))] for kind in (Reasoning, Text)]
    names = draw(st.lists(st.sampled_from(["plain", "fs__read", "patch"]), max_size=3))
    for call, name in enumerate(names):
        arguments = draw(st.just("") | words.map(lambda word: json.dumps({"input": word})))
        if reason == "length" and call == len(names) - 1:
            arguments = arguments[: draw(st.integers(0, len(arguments)))]
        rest = [Arguments(0, call, piece) for piece in pieces(arguments)]
        strands.append([CallStart(0, call, f"call_{call}", name), *rest])
    events = []
    while strands:
        strand = strands[draw(st.integers(0, len(strands) - 1)) if interleaved else 0]
        events.append(strand.pop(0))
        strands = [other for other in strands if other]
    return [*events, Finish(0, reason), *draw(st.sampled_from([[], [Usage(7, 3)]]))]
