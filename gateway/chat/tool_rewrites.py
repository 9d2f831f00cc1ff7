"""Plainer forms of tools, calls and results, for a template that cannot print them as they are.

Each says the same as its input, which it does not change. Only the prompt shows it: arguments are
still read, and guided, by the client's own schema.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.chat.messages import arguments_object, joined
from gateway.core.parameters import Json

_NO_RESULT = "(This call has no result.)"
_IMAGE_FOLLOWS = "(The image follows in the next message.)"
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
_MAX_HOPS = 8


@dataclass(slots=True)
class _Turn:
    """A message, and the results of its calls by each call's position."""

    message: Json
    results: dict[int, Json] = field(default_factory=dict)

    @property
    def calls(self) -> list[Json]:
        return self.message.get("tool_calls") or []

    def messages(self) -> list[Json]:
        return [self.message, *(self.results[number] for number in sorted(self.results))]


def pair_results(messages: list[Json]) -> list[Json]:
    """Put each result straight after its call. One whose call is gone becomes the user's text."""
    return [message for turn in _turns(messages) for message in turn.messages()]


def answer_every_call(messages: list[Json]) -> list[Json]:
    """Give a result to each call that was interrupted."""
    turns = _turns(messages)
    for turn in turns:
        if turn.results or turn is not turns[-1]:
            for number, call in enumerate(turn.calls):
                missing = {"role": "tool", "tool_call_id": call.get("id"), "content": _NO_RESULT}
                turn.results.setdefault(number, missing)
    return [message for turn in turns for message in turn.messages()]


def one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Write parallel calls as if the model had made them one after another."""
    if all(len(message.get("tool_calls") or ()) < 2 for message in messages):
        return messages
    rewritten = []
    for turn in _turns(messages):
        if not turn.calls:
            rewritten.append(turn.message)
        for number, call in enumerate(turn.calls):
            host = {"role": "assistant", "content": ""} if number else turn.message
            rewritten.append(host | {"tool_calls": [call]})
            if number in turn.results:
                rewritten.append(turn.results[number])
    return rewritten


def move_images_to_user(messages: list[Json]) -> list[Json]:
    """Most templates that take images take them only from the user."""
    rewritten = []
    for turn in _turns(messages):
        images: list[Json] = []
        for number, result in sorted(turn.results.items()):
            parts = result.get("content")
            if isinstance(parts, list) and any(map(_is_image, parts)):
                images += filter(_is_image, parts)
                note = {"type": "text", "text": _IMAGE_FOLLOWS}
                content = [note if _is_image(part) else part for part in parts]
                turn.results[number] = result | {"content": content}
        rewritten += turn.messages()
        if images:
            rewritten.append({"role": "user", "content": images})
    return rewritten


def results_as_text(messages: list[Json]) -> list[Json]:
    """For a template that has no place for the `tool` role."""
    return [_as_user_text(m) if m["role"] == "tool" else m for m in messages]


def calls_as_text(messages: list[Json]) -> list[Json]:
    """For a template that has no place for `tool_calls`."""
    rewritten = []
    for message in messages:
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := message.get("tool_calls"):
            rest["content"] = joined([message.get("content") or "", *_written(calls)], "\n")
        rewritten.append(rest)
    return rewritten


def simpler_forms(tool: Json) -> Iterator[Json]:
    """First with every optional member filled in, then with plain types. Neither loses anything."""
    function = tool["function"]
    schema = function.get("parameters") or {}
    properties = _object(schema.get("properties"))
    required = schema.get("required")
    core = {"type": "object", "required": required if isinstance(required, list) else []}
    description = function.get("description") or ""

    def form(description: str, parameters: Json) -> Json:
        members = {"description": description, "parameters": parameters}
        return {"type": "function", "function": function | members}

    filled = {name: {"description": ""} | _object(each) for name, each in properties.items()}
    yield form(description, schema | core | {"properties": filled})

    plain = {name: _plain(_object(each), schema) for name, each in properties.items()}
    rest = {key: value for key, value in schema.items() if key not in (*core, "properties")}
    yield form(_described(description, rest), {"type": "object", "properties": plain} | core)


def with_schema_in_description(tool: Json) -> Json:
    """For a template that would print the tool, and leave a part of its parameters out."""
    function = tool["function"]
    description = _described(function.get("description") or "", function["parameters"])
    return tool | {"function": function | {"description": description}}


def _turns(messages: list[Json]) -> list[_Turn]:
    turns: list[_Turn] = []
    # By id, which some clients leave out, give to every call, or use again in each turn.
    waiting: dict[str | None, list[tuple[_Turn, int]]] = {}
    for message in messages:
        if message["role"] != "tool":
            turns.append(turn := _Turn(message))
            own: dict[str | None, list[tuple[_Turn, int]]] = {}
            for number, call in reversed(list(enumerate(turn.calls))):
                own.setdefault(call.get("id") or None, []).append((turn, number))
            waiting |= own
        elif callers := waiting.get(message.get("tool_call_id") or None):
            turn, number = callers.pop()
            turn.results[number] = message
        elif turns and (free := _first_unanswered(turns[-1], message)) is not None:
            turns[-1].results[free] = message | {"tool_call_id": turns[-1].calls[free].get("id")}
        else:
            turns.append(_Turn(_as_user_text(message)))
    return turns


def _first_unanswered(turn: _Turn, result: Json) -> int | None:
    """A result without an id answers the calls before it in order."""
    number = len(turn.results)
    is_free = number < len(turn.calls) and number not in turn.results
    return number if is_free and not result.get("tool_call_id") else None


def _is_image(part: Json) -> bool:
    return bool(part["type"] == "image_url")


def _as_user_text(result: Json) -> Json:
    # Not `<tool_response>`: some templates take that for a result again, and then miss the user.
    return {"role": "user", "content": joined(["Tool result:", result.get("content") or ""], "\n")}


def _written(calls: list[Json]) -> Iterator[str]:
    for call in calls:
        function = call["function"]
        written = {"name": function["name"], "arguments": arguments_object(function)}
        yield f"Tool call: {json.dumps(written, ensure_ascii=False)}"


def _plain(schema: Json, root: Json) -> Json:
    """One type and a description, in which the rest of the schema is written out."""
    kind = _main_type(schema, root)
    rest = {key: value for key, value in schema.items() if (key, value) != ("type", kind)}
    description = rest.pop("description", "")
    plain: Json = {"type": kind, "description": _described(str(description or ""), rest)}
    if kind == "array":
        plain["items"] = {"type": _main_type(_object(schema.get("items")), root)}
    elif kind == "object":
        plain["properties"] = {}
    return plain


def _main_type(schema: Json, root: Json) -> str:
    """The first type other than null, through references and unions."""
    for _ in range(_MAX_HOPS):
        stated = schema.get("type")
        for kind in stated if isinstance(stated, list) else [stated]:
            if kind in _TYPES:
                return str(kind)
        union = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
        if isinstance(union, list):
            schema = next((s for s in map(_object, union) if s.get("type") != "null"), {})
        elif isinstance(reference := schema.get("$ref"), str):
            schema = root
            for step in reference.split("/")[1:]:
                schema = _object(schema.get(step))
    return "object" if "properties" in schema else "string"


def _described(description: str, schema: Json) -> str:
    if not schema:
        return description
    return f"{description} JSON Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}
