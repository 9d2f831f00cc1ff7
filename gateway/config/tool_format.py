"""A tool-call format, as the operator describes it. The built-in formats are written likewise."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from gateway.config.values import Section

PLACEHOLDER = re.compile(r"\{(calls|call|object|name|id|arguments|key|type|is_string|value)\}")

# One pattern or several. All are read, and the first is the one written.
Spellings = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]


class ToolFormatConfig(Section):
    """How a model writes a tool call."""

    around_all: Annotated[Spellings, Field(min_length=1)] = ["{calls}"]
    """What surrounds all the calls of an answer, such as `<calls>[{calls}]</calls>`."""
    around_each: Annotated[Spellings, Field(min_length=1)] = ["{call}"]
    """What surrounds each call, such as `<tool_call>{call}</tool_call>`."""
    call: Annotated[Spellings, Field(min_length=1)] = ["{object}"]
    """One call: `{object}` for JSON that holds both name and arguments, or a pattern with `{name}`,
    `{arguments}` and perhaps `{id}`. `{name}({arguments})` is a Python call."""
    argument: Spellings = []
    """One argument, where each has its own tags: a pattern with `{key}`, `{value}` and perhaps
    `{type}` or `{is_string}`. Default: the arguments are one JSON object."""
    nested: bool = False
    """Objects and lists are written as arguments within arguments, with the key `item` in lists."""
    encoding: Literal["text", "json", "xml"] = "text"
    """How a string is written as a `{value}`: as it is, as JSON, or with entities like `&lt;`."""
    name_key: str = "name"
    """The key of the name in an `{object}`."""
    arguments_key: str = "arguments"
    """The key of the arguments in an `{object}`."""
    quote: Annotated[str, Field(min_length=1)] | None = None
    """A marker that stands on both sides of a string, in place of quotes and escapes."""
    call_id: Literal["openai", "nine_characters", "indexed"] = "openai"
    """The ids given to calls: `call_…`, nine letters and digits, or `functions.NAME:N`."""

    @model_validator(mode="after")
    def _check_placeholders(self) -> Self:
        _expect("around_all", self.around_all, "calls", "{calls} once")
        _expect("around_each", self.around_each, "call", "{call} once")
        if self.call != ["{object}"]:
            expected = "{object} alone, or {name} and then {arguments}"
            _expect("call", self.call, "(id )*name (id |name )*arguments( id| name)*", expected)
        elif self.argument:
            raise ValueError("argument needs a call with {name} and {arguments}")
        typed = "key (type |is_string )?value( key)?"
        _expect("argument", self.argument, typed, "{key} and then {value}")
        for pattern in self.argument:
            before, after = (side.strip() for side in pattern.split("{value}"))
            if not after or before.endswith("{key}") or PLACEHOLDER.match(after):
                raise ValueError("expected argument to have a marker on each side of {value}")
        if self.nested and not self.argument:
            raise ValueError("nested needs an argument")
        return self


def _expect(field: str, patterns: list[str], order: str, expected: str) -> None:
    for pattern in patterns:
        if not re.fullmatch(order, " ".join(PLACEHOLDER.findall(pattern))):
            raise ValueError(f"expected {field} to have {expected}")
