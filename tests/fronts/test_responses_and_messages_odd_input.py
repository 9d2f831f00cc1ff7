"""Whatever is wrong with one field, the result is a valid chat request or a refusal."""

import json
import re

import pytest

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import ChatFields
from gateway.fronts import messages, responses
from gateway.fronts.validation import Shape

CHAT = Shape(ChatFields)
ABSENT = object()
ODD = [ABSENT, None, 0, 1, True, "", "x", [], {}, [1], {"a": 1}, [{}]]
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": {}, "strict": True}
SEARCH = {"type": "tool_search", "execution": "client", "description": "d", "parameters": {}}
RESPONSES = {
    "model": "m",
    "instructions": "i",
    "stream": True,
    "tools": [
        FUNCTION,
        SEARCH,
        {
            "type": "custom",
            "name": "c",
            "format": {"type": "grammar", "syntax": "lark", "definition": "x"},
        },
        {"type": "namespace", "name": "n", "description": "d", "tools": [FUNCTION, SEARCH]},
    ],
    "tool_choice": {
        "type": "allowed_tools",
        "mode": "auto",
        "tools": [{"type": "function", "name": "f", "namespace": "n"}],
    },
    "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}},
    "reasoning": {"effort": "low"},
    "include": ["x"],
    "stop": "x",
    "n": 1,
    "chat_template_kwargs": {},
    "input": [
        {
            "type": "message",
            "role": "developer",
            "content": [
                {"type": "input_text", "text": "a"},
                {"type": "input_image", "image_url": "u", "detail": "low"},
            ],
        },
        {"type": "reasoning", "summary": [{"text": "s"}], "content": [{"text": "c"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "r"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "c", "name": "c", "input": ""},
        {"type": "function_call_output", "call_id": "c", "output": "x"},
        {"type": "tool_search_call", "call_id": "c", "arguments": {}},
        {"type": "tool_search_output", "call_id": "c", "tools": [FUNCTION]},
    ],
}
TOOL = {
    "type": "custom",
    "name": "f",
    "description": "d",
    "input_schema": {},
    "defer_loading": True,
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "i", "data": "d"}}
MESSAGES = {
    "model": "m",
    "max_tokens": 1,
    "system": [{"type": "text", "text": "s"}],
    "tools": [TOOL, {"type": "bash_1", "name": "b"}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled"},
    "chat_template_kwargs": {},
    "output_config": {"effort": "l", "format": {"type": "json_schema", "schema": {}}},
    "stop_sequences": ["x"],
    "messages": [
        {
            "role": "user",
            "content": [
                IMAGE,
                {
                    "type": "document",
                    "title": "t",
                    "source": {"type": "content", "content": [IMAGE]},
                },
                {
                    "type": "search_result",
                    "title": "t",
                    "source": "s",
                    "content": [{"type": "text", "text": "t"}],
                },
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "t"},
                {"type": "tool_use", "id": "i", "name": "f", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "i",
                    "content": [{"type": "tool_reference", "tool_name": "f"}],
                }
            ],
        },
        {
            "role": "system",
            "content": [
                {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}},
                {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
            ],
        },
    ],
}


def paths(value, path=()):
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield (*path, step)
            yield from paths(value[step], (*path, step))


def changed(text, path, value):
    body = parent = json.loads(text)
    for step in path[:-1]:
        parent = parent[step]
    if value is ABSENT:
        del parent[path[-1]]
    else:
        parent[path[-1]] = value
    return body


CHANGE = {"add": [{"definition": FUNCTION}], "remove": [{"type": "namespace", "name": "n"}]}
OTHER_ITEMS = [
    {
        "type": "agent_message",
        "author": "a",
        "content": [{"type": "input_file", "file_data": "aGk="}],
    },
    {"type": "configuration_update", "tools": CHANGE, "text": {"format": {"type": "text"}}},
    {"type": "mcp_call", "id": "i", "output": "o"},
    {"type": "shell_call_output", "call_id": "c", "output": [{"type": "input_file"}]},
    {"type": "new", "role": "assistant", "content": [{"image_url": "u"}]},
]
OTHER_BLOCKS = [
    {"type": "server_tool_use", "id": "i", "name": "n", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "i", "content": []},
    {"type": "compaction", "content": "c"},
]


@pytest.mark.parametrize(
    ("front", "body"),
    [
        (responses.FRONT, RESPONSES),
        (responses.FRONT, {"model": "m", "input": OTHER_ITEMS}),
        (messages.FRONT, MESSAGES),
        (
            messages.FRONT,
            {
                "model": "m",
                "max_tokens": 1,
                "messages": [{"role": "assistant", "content": OTHER_BLOCKS}],
            },
        ),
    ],
)
def test_one_odd_field(front, body):
    text = json.dumps(body)
    CHAT.check(front.decode(json.loads(text))[0].fields)
    types = sorted(set(re.findall(r'"type": "(\w+)"', text)))
    for path in paths(body):
        for value in ODD + types if path[-1] == "type" else ODD:
            try:
                request, encoder = front.decode(changed(text, path, value))
            except InvalidRequest as refusal:
                assert refusal.param, (path, value)
            else:
                CHAT.check(request.fields)
                assert encoder.finish()
