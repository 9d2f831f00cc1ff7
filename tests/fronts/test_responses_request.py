import base64
import json

import pytest

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import ChatFields
from gateway.fronts.responses import FRONT
from gateway.fronts.validation import Shape

CHAT = Shape(ChatFields)
HI = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA}
FILES = {"type": "namespace", "name": "fs", "description": "Local files.", "tools": [READ]}
PNG = "data:image/png;base64,AAAA"


def decode(**body):
    request, _ = FRONT.decode({"model": "m", "input": "hi", **body})
    CHAT.check(request.fields)
    return request


def user(*parts):
    return {"role": "user", "content": list(parts)}


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_a_plain_request_is_byte_for_byte_the_chat_request():
    request = decode(
        instructions="Be brief.",
        input=[{"type": "message", "id": "x", **user({"type": "input_text", "text": "hi"})}],
        temperature=0,
        max_output_tokens=9,
        tools=[{**READ, "strict": False}],
        text={"format": {"type": "text"}},
        include=["reasoning.encrypted_content"],
        store=True,
        metadata={"a": "b"},
        prompt_cache_key="k",
        previous_response_id=None,
        background=False,
        stream=True,
    )
    function = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
    assert json.dumps(request.fields) == json.dumps(
        {
            "messages": [{"role": "system", "content": "Be brief."}, HI],
            "temperature": 0,
            "tools": [{"type": "function", "function": function}],
            "max_tokens": 9,
        }
    )
    assert (request.model, request.kind, request.api) == ("m", "chat", "responses")
    assert (request.stream, request.dropped) == (True, ())


def test_the_items_of_one_turn_make_one_message():
    image = {"type": "input_image", "image_url": PNG, "detail": "auto"}
    request = decode(
        input=[
            HI,
            {"type": "reasoning", "summary": [], "content": [{"text": "hm"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {
                "type": "function_call",
                "call_id": "a",
                "namespace": "fs",
                "name": "read",
                "arguments": "{}",
            },
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "é\n"},
            {"type": "function_call_output", "call_id": "a", "output": [image]},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
            {"role": "developer", "content": "Late."},
        ]
    )
    calls = [chat_call("a", "fs__read", "{}"), chat_call("b", "patch", '{"input": "é\\n"}')]
    part = {"type": "image_url", "image_url": {"url": PNG}}
    assert request.messages[1:] == [
        {
            "role": "assistant",
            "content": "Looking.",
            "reasoning_content": "hm",
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": "a", "content": [part]},
        {"role": "tool", "tool_call_id": "b", "content": "Done."},
        {"role": "system", "content": "Late."},
    ]


def test_developer_messages_join_the_system_message_before_them():
    first, second = ({"role": "developer", "content": text} for text in "bc")
    parts = [{"type": "text", "text": text} for text in "abc"]
    request = decode(instructions="a", input=[first, second, HI])
    assert request.messages == [{"role": "system", "content": parts}, HI]


def test_a_clients_tool_search_loads_the_tools_that_it_found():
    search = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
    call = {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "read"}}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [FILES]}
    request = decode(tools=[search], input=[HI, call, found])
    assert [tool["function"]["name"] for tool in request.tools] == ["tool_search", "fs__read"]
    assert request.messages[1]["tool_calls"] == [chat_call("c", "tool_search", '{"query": "read"}')]
    assert request.messages[2]["content"] == "Tools now available: fs__read."


def texts(request):
    contents = (message["content"] for message in request.messages)
    return [c if isinstance(c, str | None) else " ".join(p["text"] for p in c) for c in contents]


def test_an_agents_message_is_read_unless_openai_encrypted_it():
    def sent(payload):
        parts = [{"type": "encrypted_content", "encrypted_content": payload}]
        item = {"type": "agent_message", "author": "/root", "recipient": "/a", "content": parts}
        request = decode(input=[item], tools=[READ])
        return texts(request), request.dropped

    assert sent("Count.") == (["Message from the agent /root: Count."], ())
    [said], dropped = sent("gAAAAABo1234")
    assert ("gAAAAA" in said, dropped) == (False, ("input.encrypted_content",))


def test_items_of_other_kinds_are_shown_as_the_calls_results_or_text_that_they_hold():
    shot = {"type": "computer_screenshot", "image_url": PNG}
    request = decode(
        input=[
            {"type": "compaction", "encrypted_content": "x"},
            {"type": "current_time_reminder", "id": "t", "current_time": "noon"},
            {"type": "tomorrows_item", "content": [{"type": "new_text", "text": "Hello."}]},
            {"type": "local_shell_call", "id": "i", "call_id": "a", "action": {"command": ["ls"]}},
            {"type": "mcp_call", "id": "m", "name": "wiki", "output": "Herons."},
            {"type": "local_shell_call_output", "id": "a", "output": "a.txt"},
            {"type": "function_call_output", "output": "Late."},
            {"type": "empty_marker", "id": "e"},
        ]
    )
    assert texts(request) == [
        "[Compaction left out: this model cannot read it.]",
        '[current_time_reminder] {"current_time": "noon"}',
        "[tomorrows_item] Hello.",
        None,
        '{"output": "Herons."}',
        "a.txt",
        "Tool result: Late.",
    ]
    assert request.messages[3]["tool_calls"] == [
        chat_call("a", "local_shell", '{"action": {"command": ["ls"]}}'),
        chat_call("m", "mcp", '{"name": "wiki"}'),
    ]
    assert request.dropped == ("input.compaction", "input.empty_marker")
    seen = decode(input=[{"type": "computer_call_output", "call_id": "c", "output": shot}])
    assert seen.messages[0]["content"] == [{"type": "image_url", "image_url": {"url": PNG}}]


def test_a_configuration_update_overrides_the_request():
    change = {"remove": [FILES], "add": [{"definition": READ}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}, "tools": change}
    request = decode(input=[HI, update], reasoning={"effort": "high"}, tools=[FILES])
    assert request.fields["reasoning_effort"] == "low"
    assert [tool["function"]["name"] for tool in request.tools] == ["read"]


def file(content, header="data:text/plain;base64,"):
    data = header + base64.b64encode(content).decode()
    return {"type": "input_file", "filename": "a.txt", "file_data": data}


@pytest.mark.parametrize("header", ["", "data:text/csv;base64,"])
def test_a_text_file_is_read(header):
    request = decode(input=[user(file("é,1".encode(), header))])
    assert (texts(request), request.dropped) == (["File: a.txt\né,1"], ())


@pytest.mark.parametrize("content", [b"%PDF-1.4", b"\xff\xfe", b"a\0b"])
def test_any_other_file_gets_a_note_unless_it_is_a_plain_question(content):
    asking = user(file(content))
    for body in ({"input": [asking, HI]}, {"input": [asking], "tools": [READ]}):
        request = decode(**body)
        assert texts(request)[0] == "[File left out: this model cannot read it.]"
        assert request.dropped == ("input.input_file",)
    with pytest.raises(InvalidRequest, match="only UTF-8 text"):
        decode(input=[asking])


def test_assistant_messages_in_a_row_stay_apart():
    messages = [HI, {"role": "assistant", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert decode(input=messages).messages == messages


def test_namespaced_and_custom_tools_become_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    later = {
        "type": "additional_tools",
        "tools": [{"type": "custom", "name": "p", "format": grammar}],
    }
    request = decode(tools=[FILES, {"type": "web_search"}], input=[later, HI])
    read, patch = (tool["function"] for tool in request.tools)
    assert read["name"] == "fs__read"
    assert read["description"] == "Reads.\n\nAbout the fs tools: Local files."
    assert patch["parameters"]["required"] == ["input"]
    assert "start: PATCH" in patch["parameters"]["properties"]["input"]["description"]
    assert request.dropped == ("tools.web_search",)


def test_allowed_tools_hide_the_others():
    allowed = [{"type": "function", "name": "read"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    request = decode(tools=[FILES, READ], tool_choice=choice)
    assert [tool["function"]["name"] for tool in request.tools] == ["read"]
    assert request.fields["tool_choice"] == "required"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            {"tool_choice": {"type": "function", "name": "read"}},
            {"tool_choice": {"type": "function", "function": {"name": "read"}}},
        ),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"text": {"format": {"type": "json_object"}}},
            {"response_format": {"type": "json_object"}},
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": SCHEMA},
                }
            },
        ),
        ({"include": ["message.output_text.logprobs"]}, {"logprobs": True}),
        ({"top_logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"stop": "END", "top_k": 5, "priority": 1}, {"stop": ["END"], "top_k": 5, "priority": 1}),
    ],
)
def test_options(body, expected):
    assert decode(tools=[READ], **body).fields == decode(tools=[READ]).fields | expected


def test_what_has_no_counterpart_is_named():
    request = decode(
        input=[HI, {"type": "reasoning", "summary": [], "encrypted_content": "x"}],
        truncation="auto",
        reasoning={"summary": "auto"},
        text={"verbosity": "low"},
        tool_choice="auto",
        parallel_tool_calls=True,
    )
    assert request.fields == {"messages": [HI]}
    assert request.dropped == (
        "truncation",
        "input.encrypted_content",
        "reasoning.summary",
        "text.verbosity",
    )


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"n": 2}, "n"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
        ({"top_p": 2}, "top_p"),
        ({"input": []}, "input"),
        ({"input": 1}, "input"),
        ({"input": ["hi"]}, "input[0]"),
        ({"input": [HI, {"type": "item_reference", "id": "msg_1"}]}, "input[1]"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"input": [HI, {"type": "compaction_trigger"}]}, "input[1]"),
        ({"input": [{"content": "hi"}]}, "input[0].role"),
        ({"input": [{"type": "function_call_output", "call_id": "a"}]}, "input[0].output"),
        ({"input": [user({"type": "input_text", "text": 1})]}, "input[0].content[0].text"),
        ({"input": [user({"type": "input_image", "file_id": "f"})]}, "input[0].content[0]"),
        ({"input": [user({"type": "input_file", "file_id": "f"})]}, "input[0].content[0]"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tool_choice": "required", "tools": [{"type": "web_search"}]}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "f"}, "tools": [READ]}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [READ]}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "n"}}}, "text.format.schema"),
    ],
)
def test_a_refusal_names_the_clients_own_field(body, param):
    with pytest.raises(InvalidRequest) as refusal:
        decode(**body)
    assert refusal.value.param == param
    assert f"'{param}'" in refusal.value.message


def test_tools_that_would_share_a_name_are_refused():
    with pytest.raises(InvalidRequest, match="both be named 'fs__read'"):
        decode(tools=[FILES, {**READ, "name": "fs__read"}])
