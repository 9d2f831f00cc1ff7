"""Runs text through a parser, and gives what a client would make of the events."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from gateway.chat.syntax import Syntax, detect_syntax
from gateway.config.tool_formats import FORMATS
from gateway.core.events import Arguments, CallStart, Finish, Text, collect

QUESTION = [{"role": "user", "content": "Well?"}]


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # Each a name, and its arguments as text.
    finish: str = "stop"

    @property
    def values(self):
        """The calls, with their arguments decoded."""
        return [(name, json.loads(arguments)) for name, arguments in self.calls]

    @property
    def whole_calls(self):
        """The same for those calls that a client could run."""
        whole = []
        for name, arguments in self.calls:
            with suppress(ValueError):
                whole.append((name, json.loads(arguments)))
        return whole


def exactly(value):
    """For comparisons in which `True`, `1` and `1.0` differ."""
    return json.dumps(value, sort_keys=True)


def tool(name, required=(), **properties):
    schemas = {key: s if isinstance(s, dict) else {"type": s} for key, s in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def syntax_of(tool_format, reasoning=None, **options):
    """`tool_format` is a name from the table, or a description."""
    named = isinstance(tool_format, str)
    call_format = (tool_format, FORMATS[tool_format]) if named else ("custom", tool_format)
    return Syntax(reasoning_format=reasoning, call_format=call_format, prints_tools=True, **options)


def detected(template, setting="auto"):
    return detect_syntax(
        lambda fields: template.render(fields).text, template.source, setting, end_tokens(template)
    )


def end_tokens(template):
    """Those at which the gateway cuts an answer off, if it has no other file than the template."""
    return [
        token for token in (template.special_tokens.get("eos_token"), template.end_of_turn) if token
    ]


def plan_for(syntax, tools, **fields):
    return syntax.plan({"messages": QUESTION, "tools": tools, **fields})


def events_of(plan, pieces, prompt="", reason="stop", matched=None):
    parser = plan.parser(prompt, 0)
    given = [*(Text(0, piece) for piece in pieces), Finish(0, reason, matched)]
    return [event for each in given for event in parser.feed([each])] if parser else given


def read(plan, pieces, **options):
    events = events_of(plan, pieces, **options)
    assert [type(event) for event in events].index(Finish) == len(events) - 1
    current = -1
    for event in events:
        current += isinstance(event, CallStart)
        assert not isinstance(event, CallStart | Arguments) or event.call == current
    (choice,) = collect(events).choices
    calls = [(call.name, call.arguments) for call in choice.calls.values()]
    return Answer(choice.text, choice.reasoning, calls, choice.finish.reason)


def read_at_every_cut(plan, text, **options):
    """Reads `text` whole, in two pieces and character by character, which must all agree."""
    whole = read(plan, [text], **options)
    assert read(plan, text, **options) == whole
    for cut in range(1, len(text)):
        assert read(plan, [text[:cut], text[cut:]], **options) == whole, f"cut at {cut}"
    return whole
