"""Reads the answers of all five APIs into one shape. One that is malformed or cut raises."""

import json
from dataclasses import dataclass, field

from tests.fronts.streams import parse
from tests.support.answers import Answer, Choice

_STOP_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}


@dataclass
class Reading:
    choices: list = field(default_factory=list)
    usage: tuple | None = None
    error: str | None = None


def read(response, front):
    if front not in ("responses", "messages"):
        answer = Answer(response, front)
        return Reading([c for _, c in sorted(answer.choices.items())], answer.usage, answer.error)
    if response.status_code != 200:
        return Reading(error=response.json()["error"]["message"])
    streamed = response.headers["content-type"].startswith("text/event-stream")
    events = parse(response.content) if streamed else None
    if front == "responses":
        return _response_stream(events) if streamed else _response(response.json())
    return _message_stream(events) if streamed else _message(response.json())


def _response(document):
    choice = Choice()
    for item in document["output"]:
        if item["type"] == "function_call":
            choice.calls.append(item)
        else:
            choice.text += item["content"][0]["text"]
    if document["status"] == "failed":
        return Reading([choice], error=document["error"]["message"])
    reasons = {"completed": "tool_calls" if choice.calls else "stop", "incomplete": "length"}
    choice.finish_reason = reasons[document["status"]]
    return Reading([choice], _usage(document["usage"]))


def _response_stream(events):
    reading = _response(events[-1]["response"])
    [choice] = reading.choices
    whole = choice.text + "".join(call["arguments"] for call in choice.calls)
    assert "".join(event.get("delta", "") for event in events) == whole, "the deltas differ"
    return reading


def _message(document):
    choice = Choice(finish_reason=_STOP_REASONS[document["stop_reason"]])
    for block in document["content"]:
        if block["type"] == "tool_use":
            choice.calls.append({"name": block["name"], "arguments": json.dumps(block["input"])})
        else:
            choice.text += block["text"]
    return Reading([choice], _usage(document["usage"]))


def _message_stream(events):
    choice = Choice()
    for event in events:
        block, delta = event.get("content_block", {}), event.get("delta", {})
        if block.get("type") == "tool_use":
            choice.calls.append({"name": block["name"], "arguments": ""})
        if "partial_json" in delta:
            choice.calls[-1]["arguments"] += delta["partial_json"]
        choice.text += delta.get("text", "")
    if events[-1]["type"] == "error":
        return Reading([choice], error=events[-1]["error"]["message"])
    assert events[-1]["type"] == "message_stop", "the stream has no end"
    choice.finish_reason = _STOP_REASONS[events[-2]["delta"]["stop_reason"]]
    return Reading([choice], _usage(events[-2]["usage"]))


def _usage(usage):
    return usage["input_tokens"], usage["output_tokens"]
