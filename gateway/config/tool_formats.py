"""Tool-call formats: how an operator describes one, and the built-in ones, written likewise."""

import re
from collections.abc import Mapping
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


_TOOL_CALL = "<tool_call>\n{call}\n</tool_call>"
_FUNCTION = "<function={name}>\n{arguments}</function>"
_PYTHON = "{name}({arguments})"
_DEEPSEEK_ALL = "<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"
_DEEPSEEK_EACH = "<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
_MINIMAX = "]<]minimax[>["

FORMATS: Mapping[str, ToolFormatConfig] = {
    # JSON that holds the name and the arguments.
    "hermes": ToolFormatConfig(around_each=[_TOOL_CALL]),
    "llama3_json": ToolFormatConfig(
        around_all=["{calls}", "<|python_tag|>{calls}"], arguments_key="parameters"
    ),
    "mistral_array": ToolFormatConfig(
        around_all=["[TOOL_CALLS][{calls}]"], call_id="nine_characters"
    ),
    "granite_array": ToolFormatConfig(around_all=["<|tool_call|>[{calls}]"]),
    "nemotron_array": ToolFormatConfig(around_all=["<TOOLCALL>[{calls}]</TOOLCALL>"]),
    "command_r": ToolFormatConfig(
        around_all=["Action:\n```json\n[{calls}]```"],
        name_key="tool_name",
        arguments_key="parameters",
    ),
    "command_action": ToolFormatConfig(
        around_all=["<|START_ACTION|>[{calls}]<|END_ACTION|>"],
        name_key="tool_name",
        arguments_key="parameters",
    ),
    # A name, and then JSON.
    "mistral_args": ToolFormatConfig(
        around_each=["[TOOL_CALLS]{call}"],
        call=["{name}[ARGS]{arguments}", "{name}[CALL_ID]{id}[ARGS]{arguments}"],
        call_id="nine_characters",
    ),
    "deepseek_v3": ToolFormatConfig(
        around_all=[_DEEPSEEK_ALL],
        around_each=[_DEEPSEEK_EACH],
        call=["function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```"],
    ),
    "deepseek_v31": ToolFormatConfig(
        around_all=[_DEEPSEEK_ALL],
        around_each=[_DEEPSEEK_EACH],
        call=["{name}<｜tool▁sep｜>{arguments}"],
    ),
    "kimi_k2": ToolFormatConfig(
        around_all=["<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>"],
        around_each=["<|tool_call_begin|>{call}<|tool_call_end|>"],
        call=[
            "functions.{name}:{id}<|tool_call_argument_begin|>{arguments}",
            "{name}:{id}<|tool_call_argument_begin|>{arguments}",
        ],
        call_id="indexed",
    ),
    "apertus": ToolFormatConfig(
        around_all=["<|tools_prefix|>[{calls}]<|tools_suffix|>"],
        call=['{ "{name}": {arguments} }'],
    ),
    "gemma4": ToolFormatConfig(
        around_each=["<|tool_call>{call}<tool_call|>"],
        call=["call:{name}{arguments}"],
        quote='<|"|>',
    ),
    "glm4": ToolFormatConfig(
        around_each=["{call}", "<|assistant|>{call}"], call=["{name}\n{arguments}"]
    ),
    "harmony": ToolFormatConfig(
        call=["to=functions.{name}<|channel|>commentary json<|message|>{arguments}"]
    ),
    # Python calls.
    "pythonic": ToolFormatConfig(
        around_all=["[{calls}]", "<|python_start|>[{calls}]<|python_end|>"], call=[_PYTHON]
    ),
    "lfm_pythonic": ToolFormatConfig(
        around_all=["<|tool_call_start|>[{calls}]<|tool_call_end|>"], call=[_PYTHON]
    ),
    # Tagged keys and values.
    "qwen_xml": ToolFormatConfig(
        around_each=[_TOOL_CALL],
        call=[_FUNCTION],
        argument=["<parameter={key}>\n{value}\n</parameter>\n"],
    ),
    "seed_xml": ToolFormatConfig(
        around_each=["<seed:tool_call>\n{call}\n</seed:tool_call>"],
        call=[_FUNCTION],
        argument=["<parameter={key}>{value}</parameter>\n"],
    ),
    "glm_kv": ToolFormatConfig(
        around_each=["<tool_call>{call}</tool_call>"],
        call=["{name}\n{arguments}"],
        argument=["<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"],
    ),
    "deepseek_dsml": ToolFormatConfig(
        around_all=[
            "<｜DSML｜function_calls>\n{calls}\n</｜DSML｜function_calls>",
            "<｜DSML｜tool_calls>\n{calls}\n</｜DSML｜tool_calls>",
        ],
        call=['<｜DSML｜invoke name="{name}">\n{arguments}</｜DSML｜invoke>'],
        argument=[
            '<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>\n',
            '<｜DSML｜parameter name="{key}">{value}</｜DSML｜parameter>\n',
        ],
    ),
    "kimi_k3": ToolFormatConfig(
        around_all=["<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>"],
        call=[
            '<|open|>call tool="{name}" index="{id}"<|sep|>{arguments}<|close|>call<|sep|>',
            '<|open|>call tool="{name}"<|sep|>{arguments}<|close|>call<|sep|>',
        ],
        argument=[
            '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
            '<|open|>argument key="{key}"<|sep|>{value}<|close|>argument<|sep|>',
        ],
    ),
    "minimax_m2": ToolFormatConfig(
        around_all=["<minimax:tool_call>\n{calls}\n</minimax:tool_call>"],
        call=['<invoke name="{name}">\n{arguments}</invoke>'],
        argument=['<parameter name="{key}">{value}</parameter>\n'],
    ),
    "minimax_m3": ToolFormatConfig(
        around_all=[_MINIMAX + "<tool_call>\n{calls}\n" + _MINIMAX + "</tool_call>"],
        call=[_MINIMAX + '<invoke name="{name}">{arguments}' + _MINIMAX + "</invoke>"],
        argument=[_MINIMAX + "<{key}>{value}" + _MINIMAX + "</{key}>"],
        nested=True,
    ),
    "muse": ToolFormatConfig(
        around_each=["<atem:function_calls>\n{call}\n</atem:function_calls>"],
        call=['<atem:invoke name="{name}">\n{arguments}</atem:invoke>'],
        argument=['<atem:parameter name="{key}">{value}</atem:parameter>\n'],
    ),
}
