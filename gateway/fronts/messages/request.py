"""A Messages request as a chat request."""

import json

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.messages import shapes
from gateway.fronts.messages.chat_body import (
    ChatBody,
    function_tool,
    image_part,
    named_choice,
    text_part,
    unsupported,
)

_HANDLED = shapes.READ | {"cache_control", "diagnostics", "inference_geo", "speed"}
_STATELESS = "the gateway keeps nothing between requests, so send the whole conversation"
_REFUSED = {
    "container": _STATELESS,
    "thread": _STATELESS,
    "resumption": _STATELESS,
    "compaction": "the gateway does not summarise conversations",
}
_TOOL_FIELDS = ("type", "name", "description", "input_schema", "strict", "cache_control")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code puts this line first, with a value that would spoil every cache.
_BILLING = "x-anthropic-billing-header:"
# With the spaces that models write, so that a past call reads as it was generated.
_dump_arguments = json.JSONEncoder(ensure_ascii=False).encode


def decode_request(body: Json) -> TextRequest:
    shapes.CREATE.check(body)
    return _translate(body)


def decode_count(body: Json) -> TextRequest:
    shapes.COUNT.check(body)
    return _translate(body)


def _translate(body: Json) -> TextRequest:
    chat = ChatBody()
    chat.take_options(body, _HANDLED, _REFUSED)
    _add_system(chat, body.get("system") or [], "system")
    for index, message in enumerate(body["messages"]):
        _ADD[message["role"]](chat, message["content"], f"messages[{index}].content")
        chat.drop_others("messages", message, ("role", "content"))
    if not body["messages"]:
        raise InvalidRequest("'messages' must hold at least one message.", param="messages")
    _continue_prefill(chat)
    _set_tools(chat, body.get("tools") or [], body.get("tool_choice") or {})
    _set_output(chat, body)
    return chat.request(body, "messages", "messages")


def _add_system(chat: ChatBody, content: str | list[Json], path: str) -> None:
    parts = _parts(content, path)
    for part in parts:
        if part.get("text", "").startswith(_BILLING):
            part["text"] = part["text"].partition("\n")[2].lstrip("\n")
    if parts := [part for part in parts if part.get("text") != ""]:
        chat.add_message("system", parts)


def _add_user(chat: ChatBody, content: str | list[Json], path: str) -> None:
    if isinstance(content, str):
        chat.add_message("user", [text_part(content)])
        return
    parts = []
    for index, block in enumerate(content):
        if block["type"] == "tool_result":
            result = _parts(block.get("content") or [], f"{path}[{index}].content")
            chat.add_result(block["tool_use_id"], result)
            if block.get("is_error"):
                chat.drop("tool_result.is_error")
        else:
            parts += _block_parts(block, f"{path}[{index}]")
    if parts or not content:
        chat.add_message("user", parts)


def _add_assistant(chat: ChatBody, content: str | list[Json], path: str) -> None:
    chat.split_turn()
    if isinstance(content, str):
        chat.add_text(content)
        return
    for index, block in enumerate(content):
        match block["type"]:
            case "text":
                chat.add_text(block["text"])
            case "thinking":
                chat.add_reasoning(block["thinking"])
            case "tool_use":
                chat.add_call(block["id"], block["name"], _dump_arguments(block["input"]))
            case "redacted_thinking":
                chat.drop("redacted_thinking")
            case kind:
                why = f"an assistant message holds text, thinking and tool_use, not '{kind}'"
                raise unsupported(f"{path}[{index}]", why)


_ADD = {"system": _add_system, "user": _add_user, "assistant": _add_assistant}


def _parts(content: str | list[Json], path: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        part
        for index, block in enumerate(content)
        for part in _block_parts(block, f"{path}[{index}]")
    ]


def _block_parts(block: Json, path: str) -> list[Json]:
    match block["type"]:
        case "text":
            return [text_part(block["text"])]
        case "image":
            return [image_part(_image_url(block["source"], f"{path}.source"))]
        case "document":
            heading = _heading(block.get("title"), block.get("context"))
            return heading + _document_parts(block["source"], f"{path}.source")
        case "search_result":
            heading = _heading(block["title"], block["source"])
            return heading + _parts(block["content"], f"{path}.content")
        case "tool_reference":
            # Deferred tools are shown from the start, so there is nothing left to load.
            return [text_part(f"The tool {block['tool_name']} is available.")]
        case kind:
            raise unsupported(path, f"a '{kind}' block cannot be shown to the model here")


def _heading(*lines: str | None) -> list[Json]:
    return [text_part(line) for line in lines if line]


def _image_url(source: Json, path: str) -> str:
    if source["type"] == "base64":
        return f"data:{source['media_type']};base64,{source['data']}"
    if source["type"] == "url":
        return str(source["url"])
    raise unsupported(path, "the gateway stores no files, so send the image as base64 or a URL")


def _document_parts(source: Json, path: str) -> list[Json]:
    if source["type"] == "text":
        return [text_part(source["data"])]
    if source["type"] == "content":
        return _parts(source["content"], f"{path}.content")
    raise unsupported(path, "send the document as text, or its pages as images")


def _continue_prefill(chat: ChatBody) -> None:
    """In this API, a last message from the assistant is the beginning of the answer."""
    chat.end_turn()
    last = chat.messages[-1] if chat.messages else {}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return
    if not last["content"]:
        chat.messages.pop()
    elif not chat.fields.keys() & {"add_generation_prompt", "continue_final_message"}:
        chat.fields.update(add_generation_prompt=False, continue_final_message=True)


def _set_tools(chat: ChatBody, tools: list[Json], choice: Json) -> None:
    functions = []
    for tool in tools:
        if (tool.get("type") or "custom") == "custom":
            name, schema = tool["name"], tool["input_schema"]
            functions.append(
                function_tool(name, tool.get("description"), schema, tool.get("strict"))
            )
            chat.drop_others("tools", tool, _TOOL_FIELDS)
        else:
            chat.drop(f"tools.{tool['type']}")
    mode: str | Json | None = _CHOICES.get(choice.get("type", ""))
    if choice.get("type") == "tool":
        if not choice.get("name"):
            raise InvalidRequest("'tool_choice.name' is required.", param="tool_choice.name")
        mode = named_choice(choice["name"])
    chat.set_tools(functions, mode, False if choice.get("disable_parallel_tool_use") else None)


def _set_output(chat: ChatBody, body: Json) -> None:
    if body.get("stop_sequences"):
        chat.fields["stop"] = body["stop_sequences"]
    if thinking := body.get("thinking"):
        chat.set_thinking(thinking["type"] != "disabled")
        chat.drop_others("thinking", thinking, ("type",))
    config = body.get("output_config") or {}
    chat.drop_others("output_config", config, ("effort", "format"))
    if config.get("effort"):
        chat.fields["reasoning_effort"] = config["effort"]
    if output := config.get("format") or body.get("output_format"):
        schema = {"name": "output", "schema": output["schema"]}
        chat.fields["response_format"] = {"type": "json_schema", "json_schema": schema}
