"""What must hold for any text at all. The property tests and the fuzzer both check it."""

import json
import re
from dataclasses import replace
from functools import cache

from gateway.chat.syntax.grammar import words
from gateway.chat.syntax.prompting import write_calls
from gateway.chat.syntax.reasoning import REASONING_FORMATS
from gateway.config.tool_formats import FORMATS
from tests.chat.syntax.answers import plan_for, read, syntax_of, tool

# No format has it in a marker, a name or an id, so each one must come out somewhere.
TRACER = "☃"
# But for these, which are markup whatever they hold.
_MODELS_OWN_ID = re.compile(r"""(id|type|index)["']*\s*:""")
_NESTED_TAG = re.compile(r"(?<=\[>\[)<[^<>]*>")
TOOLS = [
    tool("f", ["s"], s="string", n="integer", o="object", a="array", u=["string", "null"]),
    tool("g"),
]
# The reasoning that goes with a format. The others are tried with `<think>`.
REASONING = {
    "harmony": "harmony",
    "muse": "muse",
    "kimi_k3": "kimi_k3",
    "command_action": "command",
    "gemma4": "gemma4",
    "mistral_args": "mistral",
    "granite_array": "granite",
    "apertus": "apertus",
    "llama3_json": None,
}
_COMMON = [
    *(TRACER, " ", "\n", "f", "g", "s", "n", "1", "true", "None", "<", ">", "\\", "\\u00", "="),
    *"{}[](),:\"'",
    *('"name": ', '"arguments": ', '"f"', '"function": {', "```", "```json", '"""', "`", "/>"),
    *("to=functions.f", "to=self", "to=f", "analysis", "final", "assistant", "<|end_of_turn|>"),
]


def reasoning_of(name):
    return REASONING.get(name, "think")


@cache
def plan_of(name, tool_choice="auto"):
    choice = {"function": {"name": "f"}} if tool_choice == "named" else tool_choice
    syntax = syntax_of(name, reasoning_of(name), turn_ends=["<|end_of_turn|>"])
    plan = plan_for(syntax, TOOLS, tool_choice=choice)
    # As in the step of a forced call whose output is only the arguments.
    return replace(plan, _tools=replace(plan._tools, named="f")) if tool_choice == "named" else plan


@cache
def fragments(name):
    """Pieces from which near misses of the format are easily made."""
    config, reasoning = FORMATS[name], REASONING_FORMATS.get(reasoning_of(name))
    arguments = {"s": TRACER, "n": 1, "o": {"k": [TRACER]}}
    calls = [write_calls(config, [call]) for call in (("f", arguments), ("g", {}))]
    return [
        *calls,
        *calls[0].split(TRACER),
        *words(*config.around_all, *config.around_each, *config.call, *config.argument),
        *(reasoning.markers if reasoning else ()),
        *filter(None, [config.quote]),
        *_COMMON,
    ]


def check(name, text, cuts, *, tool_choice="auto", in_reasoning=False, reason="stop"):
    reasoning = REASONING_FORMATS.get(reasoning_of(name))
    plan = plan_of(name, tool_choice)
    options = {"prompt": reasoning.start if reasoning and in_reasoning else "", "reason": reason}
    whole = read(plan, [text], **options)

    ends = sorted(cut % (len(text) + 1) for cut in cuts)
    pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    assert read(plan, pieces, **options) == whole
    assert read(plan, text, **options) == whole

    if whole.finish == "tool_calls":
        assert whole.calls
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole.calls)

    given = whole.content + whole.reasoning + "".join(map("".join, whole.calls))
    assert given.count(TRACER) <= text.count(TRACER)
    if not _MODELS_OWN_ID.search(text):
        assert given.count(TRACER) >= _NESTED_TAG.sub("", text).count(TRACER)
