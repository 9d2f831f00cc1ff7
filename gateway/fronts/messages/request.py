"""A Messages request as a chat request."""

from gateway.core.attachments import text_file
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.chat_body import (
    ChatBody,
    details,
    dump_arguments,
    function_tool,
    image_part,
    named_choice,
    text_part,
    unsupported,
)
from gateway.fronts.messages import shapes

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
_NO_FILES = "the gateway stores and fetches no files"
_TOOL_FIELDS = (
    "type",
    "name",
    "description",
    "input_schema",
    "strict",
    "defer_loading",
    "cache_control",
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def decode_request(body: Json) -> TextRequest:
    """The body of `/v1/messages`."""
    shapes.CREATE.check(body)
    return _translate(body)


def decode_count(body: Json) -> TextRequest:
    """The body of `/v1/messages/count_tokens`, which needs no `max_tokens`."""
    shapes.COUNT.check(body)
    return _translate(body)


class _Toolbox:
    """The tools that the model is shown, which the conversation may add to and take from."""

    def __init__(self, chat: ChatBody, tools: list[Json]) -> None:
        self._chat = chat
        self._functions: dict[str, Json] = {}
        self._hidden: set[str] = set()
        # Without Anthropic's own search tool, nothing would ever load the tools that it defers.
        can_load = not any((tool.get("type") or "").startswith("tool_search") for tool in tools)
        for tool in tools:
            if self._define(tool) and can_load and tool.get("defer_loading"):
                self._hidden.add(tool["name"])

    def load(self, name: str) -> None:
        self._hidden.discard(name)

    def change(self, block: Json) -> None:
        """Apply a `tool_addition` or a `tool_removal`."""
        tool = block["tool"]
        if tool["type"] == "tool_definition":
            if self._define(tool["definition"]):
                self.load(tool["definition"]["name"])
        elif tool["type"] != "tool_reference":
            self._chat.drop(f"tools.{tool['type']}")
        elif block["type"] == "tool_addition":
            self.load(tool["name"])
        else:
            self._hidden.add(tool["name"])

    def choose(self, choice: Json) -> None:
        mode: str | Json | None = _CHOICES.get(choice.get("type", ""))
        if choice.get("type") == "tool":
            if not choice.get("name"):
                raise InvalidRequest("'tool_choice.name' is required.", param="tool_choice.name")
            self.load(choice["name"])
            mode = named_choice(choice["name"])
        shown = [tool for name, tool in self._functions.items() if name not in self._hidden]
        self._chat.set_tools(
            shown, mode, False if choice.get("disable_parallel_tool_use") else None
        )

    def _define(self, tool: Json) -> bool:
        """Whether the model can call it: Anthropic's own tools come without a schema."""
        if (tool.get("type") or "custom") != "custom":
            self._chat.drop(f"tools.{tool['type']}")
            return False
        self._chat.drop_others("tools", tool, _TOOL_FIELDS)
        self._functions[tool["name"]] = function_tool(
            tool["name"], tool.get("description"), tool["input_schema"], tool.get("strict")
        )
        return True


def _translate(body: Json) -> TextRequest:
    if not body["messages"]:
        raise InvalidRequest("'messages' must hold at least one message.", param="messages")
    chat = ChatBody()
    chat.take_options(body, _HANDLED, _REFUSED)
    toolbox = _Toolbox(chat, body.get("tools") or [])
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


def _add_system(chat: ChatBody, toolbox: _Toolbox, blocks: list[Json], path: str) -> None:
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


def _add_user(chat: ChatBody, toolbox: _Toolbox, blocks: list[Json], path: str) -> None:
    parts = []
    for index, block in enumerate(blocks):
        if block["type"] != "tool_result":
            parts += _block_parts(chat, block, f"{path}[{index}]")
            continue
        result = _blocks(block.get("content"))
        chat.add_result(block["tool_use_id"], _parts(chat, result, f"{path}[{index}].content"))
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
            case "compaction" if block.get("content"):
                # The summary stands for all that came before it.
                chat.end_turn()
                chat.messages[:] = [m for m in chat.messages if m["role"] == "system"]
                chat.add_message("user", [text_part(block["content"])])
            case "image" | "document" as kind:
                why = "an assistant message holds no attachments"
                chat.add_text(chat.note(kind, f"{path}[{index}]", why)["text"])
            case kind:
                _add_other(chat, kind, block)


def _add_other(chat: ChatBody, kind: str, block: Json) -> None:
    """Such as a tool that Anthropic ran itself, whose call and result are both the assistant's."""
    call_id, name = block.get("id"), block.get("name")
    if kind.endswith("_tool_use") and isinstance(call_id, str) and isinstance(name, str):
        chat.add_call(call_id, name, dump_arguments(block.get("input")))
    elif isinstance(block.get("tool_use_id"), str):
        chat.add_result(block["tool_use_id"], [text_part(dump_arguments(details(block)))])
    elif isinstance(block.get("text"), str):
        chat.add_text(block["text"])
    else:
        chat.drop(kind)


def _parts(chat: ChatBody, content: str | list[Json], path: str) -> list[Json]:
    return [
        part
        for index, block in enumerate(_blocks(content))
        for part in _block_parts(chat, block, f"{path}[{index}]")
    ]


def _block_parts(chat: ChatBody, block: Json, path: str) -> list[Json]:
    match block["type"]:
        case "image":
            return [_image_part(chat, block["source"], f"{path}.source")]
        case "document":
            heading = _heading(block.get("title"), block.get("context"))
            return heading + _document_parts(chat, block["source"], f"{path}.source")
        case "search_result":
            heading = _heading(block["title"], block["source"])
            return heading + _parts(chat, block["content"], f"{path}.content")
        case "tool_reference":
            return [text_part(f"The tool {block['tool_name']} is available.")]
        case _ if isinstance(block.get("text"), str):
            return [text_part(block["text"])]
        case kind:
            return [chat.note(kind, path, f"a '{kind}' block cannot be shown to the model here")]


def _heading(*lines: str | None) -> list[Json]:
    return [text_part(line) for line in lines if line]


def _image_part(chat: ChatBody, source: Json, path: str) -> Json:
    if source["type"] == "base64":
        return image_part(f"data:{source['media_type']};base64,{source['data']}")
    if source["type"] == "url":
        return image_part(source["url"])
    return chat.note("image", path, f"{_NO_FILES}, so send the image as base64 or a URL")


def _document_parts(chat: ChatBody, source: Json, path: str) -> list[Json]:
    if source["type"] == "text":
        return [text_part(source["data"])]
    if source["type"] == "content":
        return _parts(chat, source["content"], f"{path}.content")
    file = {"file_data": f"data:{source.get('media_type')};base64,{source.get('data')}"}
    text = text_file(file) if source["type"] == "base64" else None
    why = "send the document as text, or its pages as images"
    return [text or chat.note("document", path, why)]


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
