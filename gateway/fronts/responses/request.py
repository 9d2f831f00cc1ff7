"""A Responses request as a chat request."""

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.chat_body import ChatBody, text_part, unsupported
from gateway.fronts.responses import shapes
from gateway.fronts.responses.items import ItemReader
from gateway.fronts.responses.store import ResponseStore
from gateway.fronts.responses.tools import Toolbox

_HANDLED = shapes.READ | {
    "previous_response_id",
    "client_metadata",
    "prompt_cache_options",
    "prompt_cache_retention",
}
STORE_IS_OFF = "the gateway stores no responses unless its config sets responses.store"
_REFUSED = {
    "conversation": "the gateway keeps no conversations, so use 'previous_response_id' or 'input'",
    "background": "the gateway runs nothing in the background, so wait for the answer or stream it",
    "prompt": "the gateway stores no prompts, so send the text in 'instructions'",
    "moderation": "the gateway does not moderate",
}


async def load_history(body: Json, store: ResponseStore) -> list[Json]:
    """The items that come before the request's own. Its references are replaced by their items."""
    shapes.STORING.check(body)
    if references := _references(body.get("input")):
        for index, item in (await store.items(references)).items():
            body["input"][index] = item
    previous = body.get("previous_response_id")
    return await store.history(previous) if previous else []


def own_items(body: Json) -> list[Json]:
    """The input of a valid request, as a list."""
    items = body.get("input")
    return [{"role": "user", "content": items}] if isinstance(items, str) else items or []


def decode_request(body: Json, history: list[Json] | None = None) -> tuple[TextRequest, Toolbox]:
    """`history` is from `load_history`, or None if nothing is stored."""
    if history is None:
        _refuse_state(body)
    shapes.CREATE.check(body)
    chat = ChatBody()
    chat.take_options(body, _HANDLED, _REFUSED)
    toolbox = Toolbox(chat)
    toolbox.add(body.get("tools") or [])
    if body.get("instructions"):
        chat.add_message("system", [text_part(body["instructions"])])
    reader, history = ItemReader(chat, toolbox), history or []
    reader.add_all([*history, *own_items(body)], -len(history))
    toolbox.choose(body.get("tool_choice"), body.get("parallel_tool_calls"))
    _set_output(chat, body | reader.settings)
    return chat.request(body, "responses", "input"), toolbox


def _references(items: object) -> dict[int, str]:
    """A reference may be a bare `id`, which validation would take for a broken message."""
    return {
        index: str(item["id"])
        for index, item in enumerate(items if isinstance(items, list) else ())
        if isinstance(item, dict) and "id" in item and "role" not in item
        if item.get("type") in (None, "item_reference")
    }


def _refuse_state(body: Json) -> None:
    why = f"{STORE_IS_OFF}, so send the whole conversation in 'input'"
    if body.get("previous_response_id"):
        raise unsupported("previous_response_id", why)
    for index in _references(body.get("input")):
        raise unsupported(f"input[{index}]", f"it is an item_reference, and {why}")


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
