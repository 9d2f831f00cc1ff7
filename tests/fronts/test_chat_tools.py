"""Chat's custom tools, `allowed_tools` and legacy functions, there and back."""

import copy

import orjson
import pytest
from openai.types.chat import ChatCompletion

from gateway.core.errors import InvalidRequest
from gateway.core.events import Arguments, CallStart, Finish, collect
from gateway.fronts.chat import FRONT

HI = {"role": "user", "content": "hi"}
READ = {"type": "function", "function": {"name": "read"}}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+"}}
PATCH = {"type": "custom", "custom": {"name": "patch", "format": GRAMMAR}}


def decode(**body):
    return FRONT.decode(copy.deepcopy({"model": "m", "messages": [HI], **body}))


def calling(*calls):
    events = []
    for number, (name, arguments) in enumerate(calls):
        events.append(CallStart(0, number, f"c{number}", name))
        events += [Arguments(0, number, letter) for letter in arguments]
    return [*events, Finish(0, "tool_calls")]


def whole(events, **body):
    answer = orjson.loads(decode(**body)[1].whole(collect(events)))
    return ChatCompletion.model_validate(answer).choices[0]


def streamed(events, **body):
    _, encoder = decode(stream=True, **body)
    lines = b"".join(encoder.feed([event]) for event in events).split(b"\n\n")[:-1]
    return [orjson.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines]


def test_a_custom_tool_is_a_function_with_one_string():
    made = {"id": "c", "type": "custom", "custom": {"name": "patch", "input": "aa"}}
    history = [HI, {"role": "assistant", "tool_calls": [made]}]
    request, _ = decode(tools=[READ, PATCH], tool_choice=PATCH, messages=history)
    assert request.tools[0] == READ
    assert "a+" in request.tools[1]["function"]["parameters"]["properties"]["input"]["description"]
    assert request.fields["tool_choice"] == {"type": "function", "function": {"name": "patch"}}
    function = {"name": "patch", "arguments": '{"input": "aa"}'}
    assert request.messages[1]["tool_calls"] == [
        {"id": "c", "type": "function", "function": function}
    ]


def test_a_custom_call_comes_back_as_one():
    events = calling(("patch", '{"input": "a\\nb"}'), ("read", "{}"))
    patch, read = whole(events, tools=[READ, PATCH]).message.tool_calls
    assert (patch.type, patch.custom.input, read.function.arguments) == ("custom", "a\nb", "{}")
    chunks = streamed(events, tools=[READ, PATCH])
    deltas = [call for chunk in chunks for call in chunk["delta"].get("tool_calls", ())]
    assert [delta for delta in deltas if delta["index"] == 0] == [
        {"index": 0, "id": "c0", "type": "custom", "custom": {"name": "patch", "input": ""}},
        {"index": 0, "custom": {"input": "a\nb"}},
    ]
    assert "".join(d["function"]["arguments"] for d in deltas if d["index"] == 1) == "{}"


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def test_allowed_tools_hide_the_others():
    request, _ = decode(tools=[READ, PATCH], tool_choice=allowing("required", READ))
    assert (request.tools, request.fields["tool_choice"]) == ([READ], "required")
    assert decode(tools=[READ], tool_choice=allowing("auto"))[0].fields == {"messages": [HI]}


def test_legacy_functions_become_tools():
    made = {"name": "read", "arguments": "{}"}
    history = [
        HI,
        {"role": "assistant", "content": None, "function_call": made},
        {"role": "function", "name": "read", "content": "Done."},
    ]
    request, _ = decode(functions=[{"name": "read"}], function_call=made, messages=history)
    _, call, result = request.fields.pop("messages")
    assert request.fields == {"tools": [READ], "parallel_tool_calls": False, "tool_choice": READ}
    assert call["tool_calls"][0]["function"] == made
    assert (result["role"], result["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])


def test_a_legacy_request_gets_a_legacy_answer():
    events, body = calling(("read", '{"a": 1}')), {"functions": [{"name": "read"}]}
    choice = whole(events, **body)
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.arguments == '{"a": 1}'
    *pieces, last = streamed(events, **body)
    assert pieces[0]["delta"]["function_call"] == {"name": "read", "arguments": ""}
    assert "".join(piece["delta"]["function_call"]["arguments"] for piece in pieces) == '{"a": 1}'
    assert last["finish_reason"] == "function_call"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [{"type": "custom"}]}, "tools[0].custom"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [READ, {"type": "custom", "custom": {"name": "read"}}]}, "tools"),
        ({"tools": [READ], "tool_choice": allowing("auto", PATCH)}, "tool_choice"),
        ({"tools": [READ], "tool_choice": allowing("x")}, "tool_choice.allowed_tools.mode"),
        ({"functions": [{}]}, "functions[0].name"),
        ({"functions": [{"name": "f"}], "tools": [READ]}, "functions"),
        ({"messages": [HI | {"function_call": 1}]}, "messages[0].function_call"),
        ({"messages": [HI | {"tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
    ],
)
def test_a_refusal_names_the_field(body, param):
    with pytest.raises(InvalidRequest) as refusal:
        decode(**body)
    assert refusal.value.param == param
