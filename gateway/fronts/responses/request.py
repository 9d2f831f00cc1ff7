"""A Responses request as a chat request."""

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
from gateway.fronts.responses import shapes
from gateway.fronts.responses.tools import SEARCH, Toolbox, flat_name

_HANDLED = shapes.READ | {"client_metadata", "prompt_cache_options", "prompt_cache_retention"}
_STATELESS = "the gateway stores no responses, so send the whole conversation in 'input'"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "the gateway stores no responses, so wait for the answer or stream it",
    "prompt": "the gateway stores no prompts, so send the text in 'instructions'",
    "moderation": "the gateway does not moderate",
}


def decode_request(body: Json) -> tuple[TextRequest, Toolbox]:
    _refuse_references(body.get("input"))
    shapes.CREATE.check(body)
    chat = ChatBody()
    chat.take_options(body, _HANDLED, _REFUSED)
    toolbox = Toolbox(chat)
    toolbox.add(body.get("tools") or [])
    if body.get("instructions"):
        chat.add_message("system", [text_part(body["instructions"])])
    items = body.get("input")
    if isinstance(items, str):
        chat.add_message("user", [text_part(items)])
    else:
        _add_items(chat, toolbox, items or [])
    toolbox.choose(body.get("tool_choice"), body.get("parallel_tool_calls"))
    _set_output(chat, body)
    return chat.request(body, "responses", "input"), toolbox


def _refuse_references(items: object) -> None:
    """A reference may be a bare `id`, which validation would take for a broken message."""
    for index, item in enumerate(items if isinstance(items, list) else ()):
        has_id = isinstance(item, dict) and "id" in item
        if has_id and "role" not in item and item.get("type") in (None, "item_reference"):
            why = f"it is an item_reference, and {_STATELESS} (with 'store': false)"
            raise unsupported(f"input[{index}]", why)


def _add_items(chat: ChatBody, toolbox: Toolbox, items: list[Json]) -> None:
    previous = ""
    for index, item in enumerate(items):
        kind = item.get("type") or "message"
        match kind:
            case "message":
                if previous == "message":
                    chat.split_turn()
                _add_message(chat, item, f"input[{index}].content")
            case "reasoning":
                _add_reasoning(chat, item)
            case "function_call":
                chat.add_call(item["call_id"], flat_name(item), item["arguments"])
            case "custom_tool_call":
                arguments = dump_arguments({"input": item["input"]})
                chat.add_call(item["call_id"], flat_name(item), arguments)
            case "function_call_output" | "custom_tool_call_output":
                chat.add_result(item["call_id"], _parts(item["output"], f"input[{index}].output"))
            case "tool_search_call":
                chat.add_call(item["call_id"], SEARCH, dump_arguments(item["arguments"]))
            case "tool_search_output":
                found = ", ".join(toolbox.add(item["tools"])) or "none"
                chat.add_result(item["call_id"], [text_part(f"Tools now available: {found}.")])
            case "additional_tools":
                toolbox.add(item["tools"])
            case "web_search_call":
                # It only notes that a search took place; the findings are in the next message.
                chat.drop("input.web_search_call")
            case _:
                raise unsupported(f"input[{index}]", f"a '{kind}' item has no form in a chat")
        previous = kind


def _add_message(chat: ChatBody, item: Json, path: str) -> None:
    parts = _parts(item["content"], path)
    if item["role"] == "developer":
        # Many templates skip this role without a word, and Codex sends its whole prompt in it.
        chat.add_instructions(parts)
    elif item["role"] != "assistant":
        chat.add_message(item["role"], parts)
    elif all(part["type"] == "text" for part in parts):
        chat.add_text("".join(part["text"] for part in parts))
    else:
        raise unsupported(path, "an assistant message holds only text")


def _add_reasoning(chat: ChatBody, item: Json) -> None:
    if parts := item.get("content") or item.get("summary"):
        chat.add_reasoning("\n\n".join(part["text"] for part in parts))
    elif item.get("encrypted_content"):
        chat.drop("input.encrypted_content")


def _parts(content: str | list[Json], path: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _part(part: Json, path: str) -> Json:
    match part["type"]:
        case "input_text" | "output_text" | "text":
            return text_part(part["text"])
        case "refusal":
            return text_part(part["refusal"])
        case "input_image" if part.get("image_url"):
            return image_part(part["image_url"], part.get("detail"))
        case "input_image":
            raise unsupported(path, "the gateway stores no files, so send an 'image_url'")
        case kind:
            raise unsupported(path, f"content is text and images, not '{kind}'")


def _set_output(chat: ChatBody, body: Json) -> None:
    if body.get("max_output_tokens") is not None:
        chat.fields["max_tokens"] = body["max_output_tokens"]
    if body.get("top_logprobs"):
        chat.fields.update(logprobs=True, top_logprobs=body["top_logprobs"])
    elif "message.output_text.logprobs" in (body.get("include") or ()):
        chat.fields["logprobs"] = True
    reasoning = body.get("reasoning") or {}
    chat.drop_others("reasoning", reasoning, ("effort",))
    if effort := reasoning.get("effort"):
        chat.fields["reasoning_effort"] = effort
    text = body.get("text") or {}
    chat.drop_others("text", text, ("format",))
    if (form := text.get("format")) and form["type"] != "text":
        chat.fields["response_format"] = _response_format(form)


def _response_format(form: Json) -> Json:
    if form["type"] == "json_object":
        return {"type": "json_object"}
    for name in ("name", "schema"):
        if name not in form:
            raise InvalidRequest(f"'text.format.{name}' is required.", param=f"text.format.{name}")
    schema = {name: value for name, value in form.items() if name != "type" and value is not None}
    return {"type": "json_schema", "json_schema": schema}
