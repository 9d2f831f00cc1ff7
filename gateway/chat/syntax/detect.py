"""Learns a model's syntax by having its template write a conversation that we know."""

import json
import re
from collections.abc import Callable, Iterator, Sequence

from gateway.chat.syntax.grammar import TAG, Grammar, Shape, is_tag, words
from gateway.chat.syntax.output import Tools
from gateway.chat.syntax.parser import Parser
from gateway.chat.syntax.plan import Syntax
from gateway.chat.syntax.prompting import History
from gateway.chat.syntax.reasoning import REASONING_FORMATS
from gateway.config.known_formats import FORMATS
from gateway.config.tool_format import ToolFormatConfig
from gateway.core.errors import InvalidRequest
from gateway.core.events import Finish, Text
from gateway.core.parameters import Json
from gateway.core.reply import collect

NamedFormat = tuple[str, ToolFormatConfig]

_NAME, _KEY, _VALUE = "probe_tool", "probe_key", "probe value"
_ANSWER, _RESULT = "Probe answer.", "Probe result."
_ID = "probe0001"
_ARGUMENTS = json.dumps({_KEY: _VALUE})
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "A value."}},
    "required": [_KEY],
}
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": _PARAMETERS}
_QUESTION = {"role": "user", "content": "Probe question?"}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}

_UNFINISHED_TAG = re.compile(r"[<\[][^>\]]*\Z")
_WRITTEN_ARGUMENTS = rf'\{{\s*"{_KEY}":\s*"{_VALUE}"\s*\}}'
_WRITTEN_OBJECT = re.compile(
    rf'(?P<before>.*?)(?P<list>\[\s*)?\{{\s*"(?P<name_key>\w+)":\s*"{_NAME}",'
    rf'\s*"(?P<arguments_key>\w+)":\s*{_WRITTEN_ARGUMENTS}\s*\}}(?(list)\s*\])(?P<after>.*)',
    re.DOTALL,
)
# How instructions show the formats that have no marker to look for.
_EXAMPLES = {
    "pythonic": re.compile(r"\[\w+\(\w+="),
    "llama3_json": re.compile(r'\{"name": [^"]+, "parameters":'),
}


def detect_syntax(
    render: Callable[[Json], str],
    source: str,
    setting: str | ToolFormatConfig,
    end_tokens: Sequence[str] = (),
) -> Syntax:
    """`render` takes an OpenAI chat body, `source` is the template, `setting` is `tool_format`."""
    probe = _Probe(render, source)
    if isinstance(setting, ToolFormatConfig):
        call_format: NamedFormat | None = ("custom", setting)
    elif setting in ("auto", "prompt"):
        call_format = probe.call_format()
    else:
        call_format = (setting, FORMATS[setting])

    describes_tools = setting == "prompt"
    writes_calls = probe.writes_calls and call_format is not None
    if describes_tools and call_format is None:
        call_format = ("hermes", FORMATS["hermes"])
    result_role = probe.result_role(knows_tools=writes_calls or probe.prints_tools)
    history = None
    prints_history = writes_calls and result_role == "tool"
    if call_format and (describes_tools or (probe.prints_tools and not prints_history)):
        as_messages = not writes_calls and probe.prints_metadata()
        history = History(None if writes_calls else call_format[1], result_role, as_messages)
    return Syntax(
        reasoning_format=probe.reasoning_format,
        call_format=call_format,
        prints_tools=probe.prints_tools,
        describes_tools=describes_tools,
        needs_tools=probe.needs_tools,
        history=history,
        turn_ends=[*end_tokens, *probe.turn_ends()],
    )


class _Probe:
    def __init__(self, render: Callable[[Json], str], source: str) -> None:
        self._render = render
        self._source = source
        self._prompt = self._conversation(add_generation_prompt=True)
        self._answered = self._conversation({"role": "assistant", "content": _ANSWER})
        self._called = self._conversation(_CALLING)
        self._after_answer = self._answered.partition(_ANSWER)[2].strip()

        self.prints_tools = _NAME in self._prompt
        self.writes_calls = _VALUE in self._called
        self.needs_tools = not self._conversation(tools=None, add_generation_prompt=True)
        seen = source + self._prompt + self._answered
        self.reasoning_format = next(
            (
                name
                for name, reasoning in REASONING_FORMATS.items()
                if all(sign in seen for sign in reasoning.signs)
            ),
            None,
        )

    def _conversation(self, *replies: Json, **fields: object) -> str:
        """Empty if the template refuses it."""
        body = {
            "messages": [_QUESTION, *replies],
            "tools": [{"type": "function", "function": _TOOL}],
            "add_generation_prompt": False,
        }
        try:
            return self._render(body | fields)
        except InvalidRequest:
            return ""

    def result_role(self, knows_tools: bool) -> str:
        """The role under which the model expects to see a tool's result."""
        if "observation" in self._source and self.prints_metadata():
            return "observation"
        result = {"role": "tool", "tool_call_id": _ID, "content": _RESULT}
        return "tool" if knows_tools and _RESULT in self._conversation(_CALLING, result) else "user"

    def prints_metadata(self) -> bool:
        """GLM-4's templates know no `tool_calls`. A call is a message, its name the `metadata`."""
        call = {"role": "assistant", "metadata": _NAME, "content": _ARGUMENTS}
        return f"{_NAME}\n{_ARGUMENTS}" in self._conversation(call)

    def turn_ends(self) -> list[str]:
        """The tokens that end a turn, in case one is left in the text."""
        after_answer = TAG.findall(self._after_answer)[:1]
        after_call = TAG.findall(self._called.partition(_VALUE)[2])[-1:]
        return after_answer + after_call

    def call_format(self) -> NamedFormat | None:
        if self.writes_calls:
            return self._format_that_reads_the_call()
        if self.prints_metadata():
            return "glm4", FORMATS["glm4"]
        return self._format_in_the_instructions()

    def _format_that_reads_the_call(self) -> NamedFormat | None:
        """Of those that do, the one that leaves the least text over, and explains the most."""
        ranked = []
        for written in self._written_calls():
            for name, config in [*FORMATS.items(), *_derived(written)]:
                evidence = _evidence(config, written)
                if evidence is not None and (left := self._left_over(config, written)) is not None:
                    ranked.append(((left, name == "derived", -evidence), (name, config)))
        return min(ranked, key=lambda entry: entry[0])[1] if ranked else None

    def _written_calls(self) -> list[str]:
        """The model's part of the turn with the call. Templates disagree on where that begins."""
        turn = self._called.rstrip().removesuffix(self._after_answer)
        starts = {_divergence(turn, other) for other in (self._prompt, self._answered)}
        return [turn[start:] for start in sorted(starts, reverse=True)]

    def _left_over(self, config: ToolFormatConfig, written: str) -> int | None:
        """How much text remains after the call has been read back; None if it cannot be."""
        reasoning = REASONING_FORMATS.get(self.reasoning_format or "")
        parser = Parser(Grammar(reasoning, config), Tools({_NAME: _PARAMETERS}), choice=0)
        (choice,) = collect(parser.feed([Text(0, written), Finish(0, "stop")])).choices
        if choice.finish != Finish(0, "tool_calls"):
            return None
        calls = [(call.name, json.loads(call.arguments)) for call in choice.calls.values()]
        is_right = calls == [(_NAME, {_KEY: _VALUE})] and written.rstrip().endswith(choice.text)
        return len(choice.text) if is_right else None

    def _format_in_the_instructions(self) -> NamedFormat | None:
        marked = {
            name: evidence
            for name, config in FORMATS.items()
            if any(map(is_tag, Shape(config).openers))
            and (evidence := _evidence(config, self._prompt))
            and name != "glm4"
        }
        shown = (name for name, example in _EXAMPLES.items() if example.search(self._prompt))
        name = max(marked, key=marked.__getitem__) if marked else next(shown, None)
        return (name, FORMATS[name]) if name else None


def _divergence(first: str, second: str) -> int:
    """Where two texts part, or the start of the tag in which they do."""
    pairs = enumerate(zip(first, second, strict=False))
    end = next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
    tag = _UNFINISHED_TAG.search(first, max(end - 32, 0), end)
    return tag.start() if tag else end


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


def _derived(written: str) -> Iterator[NamedFormat]:
    """A format that is not in the table, if it is JSON between markers of its own."""
    if (match := _WRITTEN_OBJECT.fullmatch(written.strip())) and is_tag(match["before"]):
        calls = "[{calls}]" if match["list"] else "{calls}"
        config = ToolFormatConfig(
            around_all=[match["before"] + calls + match["after"]],
            name_key=match["name_key"],
            arguments_key=match["arguments_key"],
        )
        yield "derived", config
