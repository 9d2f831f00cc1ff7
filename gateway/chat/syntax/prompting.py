"""Writes into the messages what a template has no place for: tools, calls and their results."""

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.chat.syntax.grammar import words
from gateway.config.tool_formats import PLACEHOLDER, ToolFormatConfig
from gateway.core.parameters import Json

_INSTRUCTIONS = """\
# Tools

You can call these tools. Each is described by a JSON Schema:

{tools}

To call a tool, write exactly this, with its name and its arguments:

{example}

Then stop, and the result will be sent to you. If you need no tool, answer as usual."""


def write_calls(config: ToolFormatConfig, calls: Sequence[tuple[str, Json]]) -> str:
    """Calls, each a name with its arguments, as a model of this format writes them."""
    return _fill(config.around_all[0], calls=_join_calls(config, calls))


def spelled_as_in(example: str, config: ToolFormatConfig) -> ToolFormatConfig:
    """`config` for writing: of each part's spellings, the one that `example` shows comes first."""

    def shown(pattern: str) -> int:
        fixed = words(pattern)
        return sum(map(len, fixed)) if all(word in example for word in fixed) else -1

    parts = ("around_all", "around_each", "call", "argument")
    ordered = {part: sorted(getattr(config, part), key=shown, reverse=True) for part in parts}
    return config.model_copy(update=ordered) if example else config


def write_calls_so_far(config: ToolFormatConfig, calls: Sequence[tuple[str, Json]]) -> str:
    """The same without what closes them all, so that the model can add more."""
    return config.around_all[0].partition("{calls}")[0] + _join_calls(config, calls)


def begin_call(
    config: ToolFormatConfig, earlier: Sequence[tuple[str, Json]], name: str | None
) -> str:
    """The `earlier` calls, and the next up to its arguments. Without `name`, only its marker."""
    text = write_calls_so_far(config, earlier) + (_separator(config) if earlier else "")
    text += config.around_each[0].partition("{call}")[0]
    if name is None:
        return text
    if config.call == ["{object}"]:
        return text + _write_call(config, name, {}, 0).removesuffix(" {}}")
    head = config.call[0].partition("{arguments}")[0]
    digits = 9 if config.call_id == "nine_characters" else 1
    return text + _fill(head, name=name, id=str(len(earlier)).zfill(digits))


def _join_calls(config: ToolFormatConfig, calls: Sequence[tuple[str, Json]]) -> str:
    return _separator(config).join(
        _fill(config.around_each[0], call=_write_call(config, name, arguments, index))
        for index, (name, arguments) in enumerate(calls)
    )


def _separator(config: ToolFormatConfig) -> str:
    return ", " if "[{calls}]" in config.around_all[0] else "\n"


def _write_call(config: ToolFormatConfig, name: str, arguments: Json, index: int) -> str:
    pattern = config.call[0]
    if pattern == "{object}":
        return _json({config.name_key: name, config.arguments_key: arguments})
    if config.argument:
        text = "".join(_write_argument(config, key, value) for key, value in arguments.items())
    elif "({arguments})" in pattern:
        text = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    else:
        text = _quoted(arguments, config.quote) if config.quote else _json(arguments)
    return _fill(pattern, name=name, id=str(index), arguments=text)


def _quoted(value: object, quote: str) -> str:
    """JSON with `quote` around its strings, and no quotes around keys that are one word."""
    if isinstance(value, dict):
        members = (
            f"{key if key.isidentifier() else _quoted(key, quote)}:{_quoted(member, quote)}"
            for key, member in value.items()
        )
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _write_argument(config: ToolFormatConfig, key: str, value: object) -> str:
    if config.nested and isinstance(value, dict):
        text = "".join(_write_argument(config, *member) for member in value.items())
    elif config.nested and isinstance(value, list):
        text = "".join(_write_argument(config, "item", item) for item in value)
    else:
        text = value if isinstance(value, str) and config.encoding != "json" else _json(value)
        text = html.escape(text, quote=False) if config.encoding == "xml" else text
    kinds = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
    kind = kinds.get(type(value), "number")
    return _fill(
        config.argument[0], key=key, value=text, type=kind, is_string=_json(kind == "string")
    )


def _fill(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda placeholder: values[placeholder[1]], pattern)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def describe_tools(messages: list[Json], tools: list[Json], config: ToolFormatConfig) -> list[Json]:
    """The messages, with the tools and the way to call them in the system prompt."""
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(_json(tool["function"]) for tool in tools),
        example=write_calls(config, [("tool_name", {"argument_name": "value"})]),
    )
    first = messages[0]
    if first["role"] in ("system", "developer"):
        return [{**first, "content": _joined(first.get("content"), instructions)}, *messages[1:]]
    return [{"role": "system", "content": instructions}, *messages]


@dataclass(frozen=True, slots=True)
class History:
    """How to show earlier calls and results to a template that would drop or refuse them."""

    call_format: ToolFormatConfig | None  # None where the template writes calls itself.
    result_role: str
    # Whether a call is a message of its own, with the tool's name as its `metadata`.
    calls_as_messages: bool = False

    def rewrite(self, messages: list[Json]) -> list[Json]:
        rewritten: list[Json] = []
        after_result = False
        for original in messages:
            message = original
            is_result = message["role"] == "tool"
            if is_result:
                message = self._result(message)
            elif self.calls_as_messages and message.get("tool_calls"):
                *earlier, message = _with_calls_as_messages(message)
                rewritten += earlier
            elif self.call_format and message.get("tool_calls"):
                message = _with_calls_as_text(message, self.call_format)
            if after_result and message["role"] == self.result_role == "user":
                # Many templates insist that the user and the assistant take turns.
                content = _joined(rewritten[-1]["content"], message.get("content"))
                rewritten[-1] = {"role": "user", "content": content}
            else:
                rewritten.append(message)
            after_result = is_result
        return rewritten

    def _result(self, message: Json) -> Json:
        if self.result_role != "user":
            return {**message, "role": self.result_role}
        opened = _joined("<tool_response>", message.get("content"), "\n")
        return {"role": "user", "content": _joined(opened, "</tool_response>", "\n")}


def _with_calls_as_text(message: Json, config: ToolFormatConfig) -> Json:
    rest, calls = _split_off_calls(message)
    return {**rest, "content": _joined(rest.get("content"), write_calls(config, calls), "\n")}


def _with_calls_as_messages(message: Json) -> list[Json]:
    rest, calls = _split_off_calls(message)
    written = [
        {"role": "assistant", "metadata": name, "content": _json(arguments)}
        for name, arguments in calls
    ]
    return [rest, *written] if rest.get("content") else written


def _split_off_calls(message: Json) -> tuple[Json, list[tuple[str, Json]]]:
    functions = (call["function"] for call in message["tool_calls"])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest, [(each["name"], as_object(each.get("arguments"))) for each in functions]


def as_object(arguments: object) -> Json:
    """A call's arguments, given as JSON text or as an object. Empty if they are neither."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            return {}
    return arguments if isinstance(arguments, dict) else {}


Content = str | list[Json] | None


def _joined(first: Content, second: Content, separator: str = "\n\n") -> Content:
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + separator + second
    return _parts(first) + _parts(second)


def _parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
