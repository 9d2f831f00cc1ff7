"""Finds out a model's syntax: derives it from the template, or takes it from the tables.

No format is accepted until it has read back turns other than those that it was derived from.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from gateway.chat.syntax.derive import derive_calls, derive_reasoning
from gateway.chat.syntax.grammar import TAG, Grammar, Shape, is_tag, words
from gateway.chat.syntax.plan import Syntax
from gateway.chat.syntax.probe import (
    CALL,
    CONTENT,
    ID_PREFIX,
    NAME,
    VALUE,
    Call,
    Probe,
    Sample,
    units,
)
from gateway.chat.syntax.prompting import History
from gateway.chat.syntax.reasoning import REASONING_FORMATS, Block, ReasoningFormat, Wrapped
from gateway.config.tool_formats import FORMATS, ToolFormatConfig
from gateway.core.parameters import Json

NamedFormat = tuple[str, ToolFormatConfig]

_SAID, _THOUGHT = "Fresh words, and more.", "A fresh idea."
_FIRST: Call = ("look_up", {"place": "Lima, Peru"})
_SECOND: Call = ("get-time", {})
_ANSWERS = (Sample(_SAID), Sample(_SAID, _THOUGHT))
_CALLS = (
    Sample(calls=[_FIRST]),
    Sample(calls=[_FIRST, _SECOND]),
    Sample(_SAID, _THOUGHT, [_FIRST]),
)
_EVERY_TYPE = {
    "text": "1 < 2 & é\nnext line",
    "digits": "42",
    "count": 3,
    "ratio": -0.5,
    "flag": True,
    "tags": ["x", "y"],
    "range": {"low": 1, "unit": "km"},
}
_VALUES = (Sample(calls=[("set_all", _EVERY_TYPE)]),)

# What gives away the formats that have no marker to look for in a template's instructions.
_SIGNS = {
    "pythonic": re.compile(r"\[\w+\(\w+="),
    "llama3_json": re.compile(r'\{"name": [^"]+, "parameters":'),
    "lfm_pythonic": re.compile(r"List of tools: (<\|tool_list_start\|>)?\["),
}


def detect_syntax(
    render: Callable[[Json], str],
    source: str,
    setting: str | ToolFormatConfig,
    end_tokens: Sequence[str] = (),
) -> Syntax:
    """`render` takes an OpenAI chat body, `source` is the template, `setting` is `tool_format`.

    `end_tokens` are those at which the model's answer is cut off.
    """
    probe = Probe(render, end_tokens)
    reasoning_format, reasoning = _reasoning_format(probe, source)
    called = probe.whole(Sample(calls=[CALL]))
    if isinstance(setting, ToolFormatConfig):
        call_format: NamedFormat | None = ("custom", setting)
    elif setting not in ("auto", "prompt"):
        call_format = (setting, FORMATS[setting])
    elif VALUE in called:
        call_format = _format_that_reads_calls(probe, reasoning)
    else:
        call_format = _format_in_the_instructions(probe)

    describes_tools, prints_tools = setting == "prompt", NAME in probe.prompt
    writes_calls = VALUE in called and call_format is not None
    if describes_tools and call_format is None:
        call_format = ("hermes", FORMATS["hermes"])
    result_role = _result_role(probe, source, knows_tools=writes_calls or prints_tools)
    history = None
    prints_history = writes_calls and result_role == "tool"
    if call_format and (describes_tools or (prints_tools and not prints_history)):
        as_messages = not writes_calls and _prints_metadata(probe)
        history = History(None if writes_calls else call_format[1], result_role, as_messages)
    return Syntax(
        reasoning_format=reasoning_format,
        call_format=call_format,
        prints_tools=prints_tools,
        describes_tools=describes_tools,
        needs_tools=not probe.conversation(tools=None, add_generation_prompt=True),
        history=history,
        turn_ends=[*probe.turn_ends, *TAG.findall(called.partition(VALUE)[2])[-1:]],
        reasoning=reasoning,
        unreadable=_unreadable(probe, reasoning),
        example=called,
    )


def _reasoning_format(probe: Probe, source: str) -> tuple[str | None, ReasoningFormat | None]:
    """A known format goes before one that was derived, as it may know of more spellings."""
    seen = source + probe.prompt + probe.header + probe.whole(Sample(CONTENT))
    mentioned = (n for n, each in REASONING_FORMATS.items() if all(s in seen for s in each.signs))
    name = next(mentioned, None)
    known = REASONING_FORMATS.get(name or "")
    derived = list(derive_reasoning(probe, source, known if isinstance(known, Block) else None))
    candidates: list[tuple[str | None, ReasoningFormat]] = [
        (None if isinstance(each, Wrapped) else "derived", each) for each in derived
    ]
    blocks = [each for each in derived if isinstance(each, Block)]
    is_contradicted = isinstance(known, Block) and any(
        (block.start, block.end) != (known.start, known.end) for block in blocks
    )
    if known and not is_contradicted:
        candidates.insert(0, (name, known))
    fitting = (each for each in candidates if probe.reads_back(Grammar(each[1]), _ANSWERS))
    return next(fitting, (name, known))


def _unreadable(probe: Probe, reasoning: ReasoningFormat | None) -> str | None:
    """The reason to refuse all requests, if markup would reach the client as text."""
    grammar = Grammar(reasoning)
    for turn in _ANSWERS:
        read = probe.read(grammar, turn) or Sample()
        left = f"{read.reasoning} {read.content}".replace(_SAID, " ").replace(_THOUGHT, " ")
        if left.strip() and _SAID in probe.write(turn):
            return (
                "This model's chat template writes answers with markup that the gateway cannot "
                f"read, such as {units(left)[0][:80]}. Serve it with `api: chat`, or set another "
                "`chat_template`."
            )
    return None


def _format_that_reads_calls(probe: Probe, reasoning: ReasoningFormat | None) -> NamedFormat | None:
    def candidates() -> Iterator[NamedFormat]:
        written = probe.write(Sample(calls=[CALL])) + probe.write(Sample(calls=[CALL, CALL]))
        ranked = {n: e for n, c in FORMATS.items() if (e := _evidence(c, written)) is not None}
        for name in sorted(ranked, key=lambda name: -ranked[name]):
            yield name, FORMATS[name]
        for config in derive_calls(probe, reasoning):
            yield "derived", config

    if VALUE not in probe.write(Sample(calls=[CALL])):  # The replica would stop before the call.
        return None
    inexact = None
    for name, config in candidates():
        grammar = Grammar(reasoning, config, probe.turn_ends)
        if probe.reads_back(grammar, _CALLS):
            if probe.reads_back(grammar, _VALUES):
                return name, config
            # A template may garble values that its model writes well, in a format that we know.
            if name != "derived":
                inexact = inexact or (name, config)
    return inexact


def _format_in_the_instructions(probe: Probe) -> NamedFormat | None:
    if _prints_metadata(probe):
        return "glm4", FORMATS["glm4"]
    marked = {
        name: evidence
        for name, config in FORMATS.items()
        if any(map(is_tag, Shape(config).openers))
        and (evidence := _evidence(config, probe.prompt))
        and name != "glm4"
    }
    shown = (name for name, sign in _SIGNS.items() if sign.search(probe.prompt))
    name = max(marked, key=marked.__getitem__) if marked else next(shown, None)
    return (name, FORMATS[name]) if name else None


def _evidence(config: ToolFormatConfig, text: str) -> int | None:
    """How much of the format's fixed text is in `text`; None if it lacks a part.

    Readers forgive missing markers, so that one can read a call does not make it the right one.
    """
    keys = [f'"{config.name_key}"'] if config.name_key != "name" else [""]
    total = 0
    for spellings in (config.around_all, config.around_each, config.call, config.argument, keys):
        present = [
            sum(map(len, fixed))
            for fixed in map(words, spellings or [""])
            if all(word in text for word in fixed)
        ]
        if not present:
            return None
        total += max(present)
    return total


def _result_role(probe: Probe, source: str, knows_tools: bool) -> str:
    """The role under which the model expects to see a tool's result."""
    if "observation" in source and _prints_metadata(probe):
        return "observation"
    result = {"role": "tool", "tool_call_id": f"{ID_PREFIX}1", "content": "Probe result."}
    shown = result["content"] in probe.conversation(Sample(calls=[CALL]).message(), result)
    return "tool" if knows_tools and shown else "user"


def _prints_metadata(probe: Probe) -> bool:
    """GLM-4's templates know no `tool_calls`. A call is a message, its name the `metadata`."""
    call = {"role": "assistant", "metadata": NAME, "content": "{}"}
    return f"{NAME}\n{{}}" in probe.conversation(call)
