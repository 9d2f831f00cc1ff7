import json

import pytest

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import ChatFields
from gateway.fronts.messages import FRONT, decode_count
from gateway.fronts.validation import Shape

CHAT = Shape(ChatFields)
HI = {"role": "user", "content": "hi"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": PNG["source"] | {"media_type": "application/pdf"}}
PNG_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def decode(**body):
    request, _ = FRONT.decode({"model": "m", "max_tokens": 9, "messages": [HI], **body})
    CHAT.check(request.fields)
    return request


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def test_a_plain_request_is_byte_for_byte_the_chat_request():
    request = decode(
        system=[text("Be brief.", cache_control={"type": "ephemeral"})],
        messages=[{"content": [text("hi")], "role": "user"}],
        temperature=0,
        stop_sequences=["END"],
        metadata={"user_id": "u"},
        top_p=None,
        stream=True,
    )
    messages = [{"role": "system", "content": "Be brief."}, HI]
    expected = {"messages": messages, "max_tokens": 9, "temperature": 0, "stop": ["END"]}
    assert json.dumps(request.fields) == json.dumps(expected)
    assert (request.model, request.kind, request.api) == ("m", "chat", "messages")
    assert (request.stream, request.dropped) == (True, ())


def test_a_tool_loop():
    thinking = {"type": "thinking", "thinking": "hm", "signature": "s"}
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {"z": "é", "a": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("A cat."), PNG]}
    history = [HI, {"role": "assistant", "content": [thinking, call]}, user(text("And?"), result)]
    request = decode(messages=history, tools=[READ])
    function = {"name": "read", "arguments": '{"z": "é", "a": 1}'}
    assert request.messages[1:] == [
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "hm",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c", "content": [text("A cat."), PNG_PART]},
        {"role": "user", "content": "And?"},
    ]
    function = {"name": "read", "description": "Reads.", "parameters": SCHEMA}
    assert json.dumps(request.tools) == json.dumps([{"type": "function", "function": function}])


def test_an_empty_or_failed_result_is_still_a_tool_message():
    request = decode(messages=[user({"type": "tool_result", "tool_use_id": "c", "is_error": True})])
    assert request.messages == [{"role": "tool", "tool_call_id": "c", "content": ""}]
    assert request.dropped == ("tool_result.is_error",)


@pytest.mark.parametrize(
    "system",
    [
        [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")],
        [text("x-anthropic-billing-header: cch=2;\nBe brief.")],
        "x-anthropic-billing-header: cch=3;\n\nBe brief.",
    ],
)
def test_the_billing_line_is_left_out(system):
    assert decode(system=system).messages == [{"role": "system", "content": "Be brief."}, HI]


def test_a_late_system_message_stays_in_place():
    late = {"role": "system", "content": "Late."}
    request = decode(system="Early.", messages=[HI, late])
    assert request.messages == [{"role": "system", "content": "Early."}, HI, late]


def test_a_last_assistant_message_is_continued():
    start = {"role": "assistant", "content": "It is"}
    fields = decode(messages=[HI, start]).fields
    assert fields["messages"] == [HI, start]
    assert (fields["continue_final_message"], fields["add_generation_prompt"]) == (True, False)
    assert decode(messages=[HI, {**start, "content": ""}]).fields == decode().fields


def shown(**body):
    return [tool["function"]["name"] for tool in decode(**body).tools]


def test_a_deferred_tool_is_shown_once_it_has_been_found():
    tools = [READ, {**READ, "name": "rare", "defer_loading": True}]
    found = [{"type": "tool_reference", "tool_name": "rare"}]
    result = user({"type": "tool_result", "tool_use_id": "c", "content": found})
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    assert shown(tools=tools) == ["read"]
    assert shown(tools=tools, messages=[result]) == ["read", "rare"]
    assert shown(tools=[*tools, hosted_search]) == ["read", "rare"]


def test_a_system_message_adds_and_removes_tools():
    new = {"type": "tool_definition", "definition": {**READ, "name": "new"}}
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "rare"}},
        {"type": "tool_addition", "tool": new},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "read"}},
    ]
    tools = [READ, {**READ, "name": "rare", "defer_loading": True}]
    messages = [HI, {"role": "system", "content": changes}]
    assert shown(tools=tools, messages=messages) == ["rare", "new"]
    assert decode(tools=tools, messages=messages).messages == [HI]


def test_documents_and_search_results_become_text():
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    pages = {"type": "document", "source": {"type": "content", "content": [PNG]}}
    found = {"type": "search_result", "title": "F", "source": "S", "content": [text("C")]}
    [message] = decode(messages=[user(document, pages, found)]).messages
    assert message["content"] == [text("T"), text("D"), PNG_PART, text("F"), text("S"), text("C")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tool_choice": {"type": "tool", "name": "read"}},
            {"tool_choice": {"type": "function", "function": {"name": "read"}}},
        ),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            {"tool_choice": "auto", "parallel_tool_calls": False},
        ),
        (
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
        ),
        (
            {"thinking": {"type": "adaptive"}, "chat_template_kwargs": {"thinking": 0, "a": 1}},
            {"chat_template_kwargs": {"enable_thinking": True, "thinking": 0, "a": 1}},
        ),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "output", "schema": SCHEMA},
                }
            },
        ),
        ({"top_k": 5, "seed": 1, "cache_salt": "s"}, {"top_k": 5, "seed": 1, "cache_salt": "s"}),
    ],
)
def test_options(body, expected):
    assert decode(tools=[READ], **body).fields == decode(tools=[READ]).fields | expected


def test_what_has_no_counterpart_is_named():
    request = decode(
        context_management={"edits": []},
        thinking={"type": "enabled", "budget_tokens": 2000},
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        tool_choice={"type": "auto"},
    )
    assert request.dropped == (
        "context_management",
        "tools.web_search_20250305",
        "thinking.budget_tokens",
    )
    assert request.fields.keys() == {"messages", "max_tokens", "chat_template_kwargs"}


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"model": ""}, "model"),
        ({"max_tokens": None}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"stop_sequences": "END"}, "stop_sequences"),
        ({"n": 2}, "n"),
        ({"container": "c"}, "container"),
        ({"messages": [], "system": "Be brief."}, "messages"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
        ({"messages": [user("hi")]}, "messages[0].content[0]"),
        ({"messages": [user(text(1))]}, "messages[0].content[0].text"),
        ({"messages": [user({"text": "hi"})]}, "messages[0].content[0].type"),
        ({"messages": [user({"type": "tool_result"})]}, "messages[0].content[0].tool_use_id"),
        ({"messages": [user({"type": "video"})]}, "messages[0].content[0]"),
        (
            {"messages": [user({"type": "image", "source": {"type": "file", "file_id": "f"}})]},
            "messages[0].content[0].source",
        ),
        ({"messages": [user(PDF)]}, "messages[0].content[0].source"),
        ({"tools": [{"name": "read"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [READ], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "write"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_clients_own_field(body, param):
    with pytest.raises(InvalidRequest) as refusal:
        decode(**body)
    assert refusal.value.param == param
    assert f"'{param}'" in refusal.value.message


@pytest.mark.parametrize("block", [PDF, {"type": "container_upload", "file_id": "f"}])
def test_an_attachment_in_the_history_gets_a_note(block):
    for messages in (
        [user({"type": "tool_result", "tool_use_id": "t", "content": [block]})],
        [user(block), HI],
    ):
        request = decode(messages=messages)
        assert request.messages[0]["content"].endswith("left out: this model cannot read it.]")
        assert request.dropped == (f"messages.{block['type']}",)


def test_the_calls_and_results_of_anthropics_own_tools_are_shown():
    found = [{"type": "web_search_result", "title": "Herons", "encrypted_content": "x"}]
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "heron"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": found},
        {"type": "fallback"},
        text("Birds."),
    ]
    request = decode(messages=[HI, {"role": "assistant", "content": blocks}, HI])
    _, call, result, answer, _ = request.messages
    assert call["tool_calls"][0]["function"]["arguments"] == '{"query": "heron"}'
    assert result["content"] == '{"content": [{"type": "web_search_result", "title": "Herons"}]}'
    assert (answer["content"], request.dropped) == ("Birds.", ("fallback",))


def test_a_compaction_block_replaces_what_came_before():
    blocks = [{"type": "compaction", "content": "Summary."}, text("Yes.")]
    request = decode(system="S", messages=[HI, {"role": "assistant", "content": blocks}, HI])
    assert [message["content"] for message in request.messages] == ["S", "Summary.", "Yes.", "hi"]


def test_only_counting_does_without_max_tokens():
    assert decode_count({"model": "m", "messages": [HI]}).fields == {"messages": [HI]}
    with pytest.raises(InvalidRequest, match="'max_tokens' is required"):
        FRONT.decode({"model": "m", "messages": [HI]})
