"""Has a template write assistant turns that we know, and checks that a grammar reads them back."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import reduce
from itertools import pairwise, takewhile

from gateway.chat.syntax.grammar import Grammar
from gateway.chat.syntax.output import Tools
from gateway.chat.syntax.parser import Parser
from gateway.chat.syntax.scanner import MARKER
from gateway.core.errors import InvalidRequest
from gateway.core.events import Finish, Text, collect
from gateway.core.parameters import Json

Call = tuple[str, Json]  # A tool's name, and its arguments.

NAME, KEY, VALUE = "probe_tool", "probe_key", "probe value"
CONTENT, REASONING = "Probe answer.", "Probe thought."
CALL: Call = (NAME, {KEY: VALUE})
ID_PREFIX = "probe000"  # With one more digit, an id has the nine characters that some insist on.
_QUESTION, _FOLLOW_UP = "Probe question?", "Probe follow-up?"
# What templates call the switch for reasoning.
_SWITCHES = ("enable_thinking", "thinking")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TOKEN = re.compile(rf"{MARKER.pattern}|\w+|\s+|.")
_SENTENCE = 8  # In words.


@dataclass(frozen=True, slots=True)
class Sample:
    """What an assistant says in one turn."""

    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message |= dict.fromkeys(("reasoning_content", "tool_plan"), self.reasoning)
        for number, (name, arguments) in enumerate(self.calls, 1):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"{ID_PREFIX}{number}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return message

    def schemas(self) -> dict[str, Json]:
        """The parameters of tools that these calls fit, by name."""
        return {name: _schema(arguments) for name, arguments in self.calls or [CALL]}


class Probe:
    """Renders turns through one template, and cuts out the part that a model would write.

    That part begins after the `header`, which the template prints before every assistant turn. It
    ends before the first of the `turn_ends`, where the replica would stop.
    """

    def __init__(self, render: Callable[[Json], str], end_tokens: Sequence[str]) -> None:
        self._render = render
        self._fields: Json = {}
        self._later: list[Json] = []  # Messages that follow each turn.
        self._postscript = ""
        self._rendered: dict[str, str] = {}
        self.prompt = self.conversation(add_generation_prompt=True)
        if not self.prompt:  # The template fails on tools, but its answers may still have markup.
            self._fields["tools"] = None

        on, off = ({"chat_template_kwargs": dict.fromkeys(_SWITCHES, s)} for s in (True, False))
        prompts = [self._after_question(add_generation_prompt=True, **s) for s in ({}, on, off)]
        if not self._shows_reasoning():
            self._fields |= on
            if not self._shows_reasoning():
                del self._fields["chat_template_kwargs"]
                self._avoid_prefill(prompts[0])
        self._postscript = self._find_postscript()
        lead, _, tail = self.whole(Sample(CONTENT)).partition(CONTENT)
        reasoned_lead = re.split(f"{REASONING}|{CONTENT}", self.whole(Sample(CONTENT, REASONING)))[
            0
        ]
        self.header = _header([p for p in prompts if p], [t for t in (lead, reasoned_lead) if t])
        # What the prompt adds to the header: by default, with reasoning on, and with it off.
        self.openings = [self._after_header(prompt) for prompt in prompts]
        self.turn_ends = [*end_tokens, *self._end_after_calls(tail)]

    def conversation(self, *replies: Json, **fields: object) -> str:
        """The whole prompt for a question and `replies`. Empty if the template refuses it."""
        body = {
            "messages": [{"role": "user", "content": _QUESTION}, *replies],
            "tools": _tools(Sample()),
            "add_generation_prompt": False,
            **self._fields,
            **fields,
        }
        key = json.dumps(body)
        if key not in self._rendered:
            try:
                self._rendered[key] = self._render(body)
            except InvalidRequest:
                self._rendered[key] = ""
        return self._rendered[key]

    def write(self, turn: Sample) -> str:
        """The model's part of `turn`. Empty if the template refuses it."""
        text = self._after_header(self.whole(turn))
        return text[: min((text.find(end) for end in self.turn_ends if end in text), default=None)]

    def read(self, grammar: Grammar, turn: Sample) -> Sample | None:
        """What a client would get if the model wrote `turn`. None if its calls are broken."""
        text = self.write(turn)
        opening = max((o for o in self.openings if text.startswith(o)), key=len, default="")
        if (block := grammar.block) and turn.reasoning and text.lstrip().startswith(turn.reasoning):
            # Perhaps only the prompt has the marker that opens the reasoning.
            opening = next(
                (o for o in self.openings if block.is_open(self.header + o, "")), opening
            )
        parser = Parser(grammar, Tools(turn.schemas()), 0, self.header + opening)
        events = parser.feed([Text(0, text.removeprefix(opening)), Finish(0, "stop")])
        (choice,) = collect(events).choices
        if choice.calls and choice.finish != Finish(0, "tool_calls"):
            return None
        calls = [(call.name, json.loads(call.arguments)) for call in choice.calls.values()]
        return Sample(choice.text.strip(), choice.reasoning.strip(), calls)

    def reads_back(self, grammar: Grammar, turns: Iterable[Sample]) -> bool:
        """Whether all that the template prints of each turn is read, and nothing else."""
        for turn in turns:
            text, read = self.write(turn), self.read(grammar, turn)
            calls = [call for call in turn.calls if call[0] in text]
            if read is None or _exactly(read.calls) != _exactly(calls):
                return False
            prose = [part if part in text else "" for part in (turn.reasoning, turn.content)]
            # Beside a call, some templates print the content as reasoning.
            is_joined = (
                calls and f"{read.reasoning} {read.content}".split() == " ".join(prose).split()
            )
            if [read.reasoning, read.content] != prose and not is_joined:
                return False
        return True

    def _after_question(self, *replies: Json, **fields: object) -> str:
        return self.conversation(*replies, **fields).rpartition(_QUESTION)[2]

    def whole(self, turn: Sample) -> str:
        """All that the template prints after the question, for `turn`."""
        tools = self._fields.get("tools", _tools(turn))
        text = self._after_question(turn.message(), *self._later, tools=tools)
        if not (text or turn.reasoning):  # Some templates insist on that field.
            text = self._after_question(turn.message() | {"reasoning_content": ""}, tools=tools)
        return text.partition(_FOLLOW_UP)[0].removesuffix(self._postscript)

    def _after_header(self, text: str) -> str:
        return text.partition(self.header)[2] if self.header and self.header in text else text

    def _shows_reasoning(self) -> bool:
        turns = (Sample(CONTENT, REASONING), Sample("", REASONING, [CALL]))
        return any(REASONING in self.whole(turn) for turn in turns)

    def _avoid_prefill(self, prompt: str) -> None:
        """Some templates print a last turn after their whole prompt, as if it had only begun."""
        if self.whole(Sample(CONTENT)).startswith(prompt + CONTENT):
            self._later = [{"role": "user", "content": _FOLLOW_UP}]
            earlier, found, _ = self.whole(Sample(CONTENT)).partition(CONTENT)
            if not (found and prompt.startswith(earlier) and prompt[len(earlier) :].strip()):
                self._later = []

    def _find_postscript(self) -> str:
        """An instruction that the template prints after the last turn, whichever that is."""
        endings = (
            self._after_question(),
            self.whole(Sample(CONTENT)),
            self.whole(Sample(calls=[CALL])),
        )
        backwards = zip(*(reversed(_TOKEN.findall(ending)) for ending in endings), strict=False)
        shared = [tokens[0] for tokens in takewhile(lambda each: len(set(each)) == 1, backwards)]
        text = "".join(reversed(shared))
        return text if len(text.split()) >= _SENTENCE else ""

    def _end_after_calls(self, after_answer: str) -> list[str]:
        """Where content follows the calls, it shows which token ends a turn that has calls."""
        before, _, after = self.whole(Sample(CONTENT, calls=[CALL])).partition(CONTENT)
        return [unit for unit in units(after)[:1] if VALUE in before and unit not in after_answer]


def units(text: str) -> list[str]:
    """The separate markers in `text`. A word holds on to the tags that it touches.

    So `</think><answer>` is two, and `<|open|>think<|sep|>` is one.
    """
    cuts = {0, len(text), *(space.end() for space in re.finditer(r"\n", text))}
    for marker in MARKER.finditer(text):
        if not re.match(r"""[\w"']""", text[: marker.start()][-1:]):
            cuts.add(marker.start())
        if not re.match(r"\w", text[marker.end() :]):
            cuts.add(marker.end())
    pieces = (text[start:end].strip() for start, end in pairwise(sorted(cuts)))
    return [piece for piece in pieces if piece]


def _header(prompts: list[str], leads: list[str]) -> str:
    """The longest text that all have, without a tag that belongs to the word after it."""
    shared = reduce(_longest_shared, map(_TOKEN.findall, prompts + leads or [""]))
    header = "".join(shared)
    goes_on = (re.search(re.escape(header) + r"\w", prompt) for prompt in prompts)
    return "".join(shared[:-1]) if shared and MARKER.match(shared[-1]) and all(goes_on) else header


def _longest_shared(one: list[str], other: list[str]) -> list[str]:
    start, _, size = SequenceMatcher(None, one, other, autojunk=False).find_longest_match()
    return one[start : start + size]


def _tools(turn: Sample) -> list[Json]:
    functions = (
        {"name": name, "description": "A tool.", "parameters": parameters}
        for name, parameters in turn.schemas().items()
    )
    return [{"type": "function", "function": function} for function in functions]


def _schema(value: object) -> Json:
    schema: Json = {"type": _TYPES.get(type(value), "object"), "description": "A value."}
    if isinstance(value, dict):
        schema["properties"] = {key: _schema(member) for key, member in value.items()}
        schema["required"] = list(value)
    elif isinstance(value, list):
        schema["items"] = _schema(value[0])
    return schema


def _exactly(calls: Sequence[Call]) -> str:
    """For a comparison in which `True` and `1` differ."""
    return json.dumps(calls, sort_keys=True)
