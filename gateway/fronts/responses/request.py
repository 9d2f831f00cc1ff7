"""A Responses request as a chat request, with its items as the messages."""

from gateway.core.attachments import note, text_file
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.chat_body import (
    ChatBody,
    details,
    dump_arguments,
    image_part,
    text_part,
    unsupported,
)
from gateway.fronts.responses import shapes
from gateway.fronts.responses.store import ResponseStore
from gateway.fronts.responses.tools import SEARCH, Toolbox, flat_name

_NO_FILES = "the gateway stores and fetches no files"
_CIPHERTEXT = "gAAAAA"  # How all that OpenAI has encrypted begins.
# The fields in which a tool that OpenAI ran has its result.
_RESULT_FIELDS = ("output", "outputs", "result", "results", "error")


class ItemReader:
    """Adds items to a chat. An unknown kind is shown as the call, result or text it holds."""

    def __init__(self, chat: ChatBody, toolbox: Toolbox) -> None:
        self.settings: Json = {}  # The request's fields that items have overridden.
        self._chat = chat
        self._toolbox = toolbox

    def add_all(self, items: list[Json], first_index: int = 0) -> None:
        """Items from earlier responses come first, and have negative numbers."""
        previous = ""
        for index, item in enumerate(items, first_index):
            kind = item.get("type") or "message"
            if kind == previous == "message":
                self._chat.split_turn()
            self._add(kind, item, f"input[{index}]")
            previous = kind

    def _add(self, kind: str, item: Json, path: str) -> None:
        chat = self._chat
        match kind:
            case "message":
                self._add_message(item["role"], self._parts(item["content"], f"{path}.content"))
            case "reasoning":
                self._add_reasoning(item)
            case "function_call":
                chat.add_call(item["call_id"], flat_name(item), item["arguments"])
            case "custom_tool_call":
                arguments = dump_arguments({"input": item["input"]})
                chat.add_call(item["call_id"], flat_name(item), arguments)
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item.get("call_id"), self._parts(item["output"], f"{path}.output"))
            case "tool_search_call" if item.get("call_id"):
                chat.add_call(item["call_id"], SEARCH, dump_arguments(item["arguments"]))
            case "tool_search_output" | "additional_tools":
                found = ", ".join(self._toolbox.add(item["tools"])) or "none"
                if kind == "tool_search_output" and item.get("call_id"):
                    chat.add_result(item["call_id"], [text_part(f"Tools now available: {found}.")])
            case "web_search_call" | "tool_search_call":
                # It only notes that a search took place; the findings are in the next item.
                chat.drop(f"input.{kind}")
            case "agent_message":
                heading = f"Message from the agent {item.get('author') or 'above'}:"
                parts = self._parts(item.get("content") or [], f"{path}.content")
                chat.add_message("user", [text_part(heading), *parts])
            case "configuration_update":
                self._update(item)
            case "compaction_trigger":
                raise unsupported(path, "the gateway does not summarise conversations")
            case _:
                self._add_other(kind, item, path)

    def _add_message(self, role: str, parts: list[Json]) -> None:
        if role == "developer":
            # Many templates skip this role without a word, and Codex sends its whole prompt in it.
            self._chat.add_instructions(parts)
        elif role != "assistant":
            self._chat.add_message(role, parts)
        else:
            why = "an assistant message holds only text"
            texts = (p if "text" in p else self._chat.note("image", "input", why) for p in parts)
            self._chat.add_text("".join(part["text"] for part in texts))

    def _add_reasoning(self, item: Json) -> None:
        if parts := item.get("content") or item.get("summary"):
            self._chat.add_reasoning("\n\n".join(part["text"] for part in parts))
        elif item.get("encrypted_content"):
            self._chat.drop("input.encrypted_content")

    def _add_result(self, call_id: object, parts: list[Json]) -> None:
        if call_id and isinstance(call_id, str):
            self._chat.add_result(call_id, parts)
        else:
            self._chat.add_message("user", [text_part("Tool result:"), *parts])

    def _update(self, item: Json) -> None:
        for name in ("reasoning", "text"):
            if item.get(name):
                self.settings[name] = item[name]
        if item.get("tools"):
            self._toolbox.update(item["tools"])

    def _add_other(self, kind: str, item: Json, path: str) -> None:
        chat, said = self._chat, details(item)
        call_id = item.get("call_id") or item.get("id")
        if kind == "image_generation_call" and "result" in said:
            said["result"] = chat.note("image", path, _NO_FILES)["text"]
        if kind.endswith("_output"):
            result = said.get("output", said)
            self._add_result(call_id, self._loose_parts(result, f"{path}.output"))
        elif isinstance(call_id, str) and (kind.endswith("_call") or "call_id" in item):
            results = {name: said.pop(name) for name in _RESULT_FIELDS if name in said}
            chat.add_call(call_id, kind.removesuffix("_call") or kind, dump_arguments(said))
            if "call_id" not in item:
                # OpenAI ran the tool itself, so no other item answers the call.
                chat.add_result(call_id, [text_part(dump_arguments(results))])
        elif said:
            role = "assistant" if said.pop("role", None) == "assistant" else "user"
            if "content" in said or "text" in said:
                content = said.pop("content" if "content" in said else "text")
                parts = self._loose_parts(content, f"{path}.content")
            else:
                parts = []
            heading = f"[{kind}] {dump_arguments(said)}" if said else f"[{kind}]"
            self._add_message(role, [text_part(heading), *parts] if role == "user" else parts)
        else:
            # Such as a summary that only OpenAI can read.
            chat.drop(f"input.{kind}")
            if "encrypted_content" in item:
                chat.add_message("user", [note(kind)])

    def _loose_parts(self, value: object, path: str) -> list[Json]:
        """Content that validation has not seen: parts where it has them, and else JSON."""
        parts = []
        for index, each in enumerate(value if isinstance(value, list) else [value]):
            part: Json = each if isinstance(each, dict) else {"text": each}
            if isinstance(part.get("text"), str):
                parts.append(text_part(part["text"]))
            elif isinstance(part.get("image_url"), str):
                parts.append(image_part(part["image_url"]))
            elif part.get("type") in ("input_file", "input_audio", "input_video"):
                parts.append(self._part(part, f"{path}[{index}]"))
            else:
                parts.append(text_part(dump_arguments(each)))
        return parts

    def _parts(self, content: str | list[Json], path: str) -> list[Json]:
        if isinstance(content, str):
            return [text_part(content)]
        return [self._part(part, f"{path}[{index}]") for index, part in enumerate(content)]

    def _part(self, part: Json, path: str) -> Json:
        kind = part["type"]
        if kind == "input_image" and part.get("image_url"):
            return image_part(part["image_url"], part.get("detail"))
        if kind == "input_file":
            if str(part.get("file_data"))[:11] == "data:image/":
                return image_part(part["file_data"])
            why = f"{_NO_FILES}, and reads only UTF-8 text in 'file_data'"
            return text_file(part) or self._chat.note(kind, path, why)
        # Codex passes a model's own words to its sub-agents as `encrypted_content`.
        text = part.get(kind if kind in ("refusal", "encrypted_content") else "text")
        if isinstance(text, str) and not (kind == "encrypted_content" and _is_ciphertext(text)):
            return text_part(text)
        if kind == "input_image":
            return self._chat.note(kind, path, f"{_NO_FILES}, so send an 'image_url'")
        return self._chat.note(kind, path, f"content is text and images, not '{kind}'")


def _is_ciphertext(text: str) -> bool:
    return text.startswith(_CIPHERTEXT) and " " not in text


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
