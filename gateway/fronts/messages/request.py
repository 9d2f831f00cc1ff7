"""A Messages request as a chat request."""

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.chat_body import (
    ChatBody,
    dump_arguments,
    image_part,
    text_part,
    unsupported,
)
from gateway.fronts.messages import shapes
from gateway.fronts.messages.tools import Toolbox

_HANDLED = shapes.READ | {"cache_control", "diagnostics", "inference_geo", "speed"}
_STATELESS = "the gateway keeps nothing between requests, so send the whole conversation"
_REFUSED = {
    "container": _STATELESS,
    "thread": _STATELESS,
    "resumption": _STATELESS,
    "compaction": "the gateway does not summarise conversations",
}
# Claude Code puts this line first, with a value that would spoil every cache.
_BILLING = "x-anthropic-billing-header:"


def decode_request(body: Json) -> TextRequest:
    shapes.CREATE.check(body)
    return _translate(body)


def decode_count(body: Json) -> TextRequest:
    shapes.COUNT.check(body)
    return _translate(body)


def _translate(body: Json) -> TextRequest:
    if not body["messages"]:
        raise InvalidRequest("'messages' must hold at least one message.", param="messages")
    chat = ChatBody()
    chat.take_options(body, _HANDLED, _REFUSED)
    toolbox = Toolbox(chat, body.get("tools") or [])
    _add_system(chat, toolbox, _blocks(body.get("system")), "system")
    for index, message in enumerate(body["messages"]):
        blocks, path = _blocks(message["content"]), f"messages[{index}].content"
        if message["role"] == "user":
            _add_user(chat, toolbox, blocks, path)
        elif message["role"] == "assistant":
            _add_assistant(chat, blocks, path)
        else:
            _add_system(chat, toolbox, blocks, path)
        chat.drop_others("messages", message, ("role", "content"))
    _continue_prefill(chat)
    toolbox.choose(body.get("tool_choice") or {})
    _set_output(chat, body)
    return chat.request(body, "messages", "messages")


def _blocks(content: str | list[Json] | None) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content or []


def _add_system(chat: ChatBody, toolbox: Toolbox, blocks: list[Json], path: str) -> None:
    parts = []
    for index, block in enumerate(blocks):
        if block["type"] in ("tool_addition", "tool_removal"):
            toolbox.change(block)
        elif block["type"] != "text":
            raise unsupported(f"{path}[{index}]", "a system message holds only text")
        elif text := _without_billing(block["text"]):
            parts.append(text_part(text))
    if parts:
        chat.add_message("system", parts)


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


def _add_user(chat: ChatBody, toolbox: Toolbox, blocks: list[Json], path: str) -> None:
    parts = []
    for index, block in enumerate(blocks):
        if block["type"] != "tool_result":
            parts += _block_parts(block, f"{path}[{index}]")
            continue
        result = _blocks(block.get("content"))
        chat.add_result(block["tool_use_id"], _parts(result, f"{path}[{index}].content"))
        for found in result:
            if found["type"] == "tool_reference":
                toolbox.load(found["tool_name"])
        if block.get("is_error"):
            chat.drop("tool_result.is_error")
    if parts or not blocks:
        chat.add_message("user", parts)


def _add_assistant(chat: ChatBody, blocks: list[Json], path: str) -> None:
    chat.split_turn()
    for index, block in enumerate(blocks):
        match block["type"]:
            case "text":
                chat.add_text(block["text"])
            case "thinking":
                chat.add_reasoning(block["thinking"])
            case "tool_use":
                chat.add_call(block["id"], block["name"], dump_arguments(block["input"]))
            case "redacted_thinking":
                chat.drop("redacted_thinking")
            case kind:
                why = f"an assistant message holds text, thinking and tool_use, not '{kind}'"
                raise unsupported(f"{path}[{index}]", why)


def _parts(content: str | list[Json], path: str) -> list[Json]:
    return [
        part
        for index, block in enumerate(_blocks(content))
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


def _set_output(chat: ChatBody, body: Json) -> None:
    if body.get("stop_sequences"):
        chat.fields["stop"] = body["stop_sequences"]
    if thinking := body.get("thinking"):
        # Templates know the switch under one name or the other, and ignore the one they don't.
        switches = dict.fromkeys(("enable_thinking", "thinking"), thinking["type"] != "disabled")
        chat.fields["chat_template_kwargs"] = switches | chat.fields.get("chat_template_kwargs", {})
        chat.drop_others("thinking", thinking, ("type",))
    config = body.get("output_config") or {}
    chat.drop_others("output_config", config, ("effort", "format"))
    if config.get("effort"):
        chat.fields["reasoning_effort"] = config["effort"]
    if output := config.get("format") or body.get("output_format"):
        schema = {"name": "output", "schema": output["schema"]}
        chat.fields["response_format"] = {"type": "json_schema", "json_schema": schema}
