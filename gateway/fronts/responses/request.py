"""A Responses request as a chat request."""

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.chat_body import ChatBody, text_part, unsupported
from gateway.fronts.responses import shapes
from gateway.fronts.responses.items import ItemReader
from gateway.fronts.responses.tools import Toolbox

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
    reader = ItemReader(chat, toolbox)
    if isinstance(items, str):
        chat.add_message("user", [text_part(items)])
    else:
        reader.add_all(items or [])
    toolbox.choose(body.get("tool_choice"), body.get("parallel_tool_calls"))
    _set_output(chat, body | reader.settings)
    return chat.request(body, "responses", "input"), toolbox


def _refuse_references(items: object) -> None:
    """A reference may be a bare `id`, which validation would take for a broken message."""
    for index, item in enumerate(items if isinstance(items, list) else ()):
        has_id = isinstance(item, dict) and "id" in item
        if has_id and "role" not in item and item.get("type") in (None, "item_reference"):
            why = f"it is an item_reference, and {_STATELESS} (with 'store': false)"
            raise unsupported(f"input[{index}]", why)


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
