"""Maps a client's effort level and thinking switch to the variables that a template reads."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from gateway.chat.messages import joined
from gateway.chat.template import ChatTemplate
from gateway.chat.traits import SAMPLE_TOOL
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")
# How clients and templates spell a switch, as (off, on).
_SWITCH_WORDS = (
    ("disabled", "enabled"),
    ("off", "on"),
    ("no_think", "think"),
    ("chat", "thinking"),
)
_OFF_WORDS = ("none", "disabled", "off", "no_think", "nothink")
_OFF_COMMANDS = ("/no_think", "/nothink")

# Top-level fields of the APIs of Alibaba, DeepSeek, Ollama and OpenRouter.
_SWITCH_FIELDS = ("enable_thinking", "thinking", "think", "reasoning")
_BUDGET_FIELDS = ("thinking_budget", "reasoning_budget", "thinking_token_budget")
_ALL_FIELDS = frozenset(
    {"reasoning_effort", "chat_template_kwargs", *_SWITCH_FIELDS, *_BUDGET_FIELDS}
)
# What an object under one of those fields may say, and we act on.
_READ_MEMBERS = frozenset({"type", "enabled", "effort"})

_RELATED_NAME = re.compile(r"think|reason|effort")
_EFFORT_NAME = re.compile(r"effort|strength|level")
_NEGATED_NAME = re.compile(r"(^|_)(no|disable|skip)")
_NONSENSE = "Sample0value"

# Takes template variables. Gives "" if the template fails.
_Render = Callable[[Json], str]


@dataclass(slots=True)
class ThinkingRequest:
    """What a client asked of the model's reasoning, in whichever spelling."""

    enabled: bool | None = None
    effort: str | None = None
    switched_by: str = ""  # The field that set `enabled`.
    fields: tuple[str, ...] = ()  # Top-level fields that have no other meaning than the above.

    def read(self, name: str, value: object) -> bool:
        """Take in one field, and return whether all of it was understood. The first one wins."""
        if isinstance(value, dict):
            read = [self.read(name, value[key]) for key in value if key in _READ_MEMBERS]
            return len(read) == len(value) and all(read)
        if not isinstance(value, bool | str):
            return False
        if value in LEVELS:
            self.effort = self.effort or str(value)
        if self.enabled is None:
            self.enabled = value is not False and value not in _OFF_WORDS
            self.switched_by = name
        return True


def read_thinking(fields: Json) -> ThinkingRequest | None:
    """None for the usual request, which says nothing about reasoning."""
    if _ALL_FIELDS.isdisjoint(fields):
        return None
    asked = ThinkingRequest(effort=fields.get("reasoning_effort"))
    variables = fields.get("chat_template_kwargs") or {}
    for name in ("enable_thinking", "thinking"):
        asked.read(name, variables.get(name))
    for name in _BUDGET_FIELDS:
        if fields.get(name) == 0 and asked.read(name, False):
            asked.fields += (name,)
    asked.fields += tuple(name for name in _SWITCH_FIELDS if asked.read(name, fields.get(name)))
    for source in (fields, variables):
        asked.read("reasoning_effort", source.get("reasoning_effort"))
    return None if asked.enabled is None else asked


class ThinkingControls:
    """The switches and effort levels of one template, found by rendering with each in turn."""

    def __init__(self, template: ChatTemplate) -> None:
        question = {"messages": [{"role": "user", "content": "Hello"}]}

        def render(variables: Json, fields: Json = question) -> str:
            for tools in (None, [SAMPLE_TOOL]):
                with suppress(InvalidRequest):
                    more = {"tools": tools, "chat_template_kwargs": variables}
                    return template.render(fields | more).text
            return ""

        self._off: Json = {}
        self._on: Json = {}
        # For each effort variable: the levels that it takes, and its own word for each.
        self._efforts: dict[str, dict[str, str]] = {}
        for name in sorted(filter(_RELATED_NAME.search, template.variables)):
            if _EFFORT_NAME.search(name):
                if levels := _learn_levels(render, name, template.strings):
                    self._efforts[name] = levels
            elif switch := _learn_switch(render, name, template.strings):
                self._off[name], on = switch
                if on is not None:
                    self._on[name] = on
        # Some templates have no variable, and look for a command in the messages.
        commands = (text for text in _OFF_COMMANDS if text in template.strings)
        self._command = None if self._off else next(commands, None)
        self.can_switch_off = bool(self._off or self._command) or any(
            "none" in levels for levels in self._efforts.values()
        )

    def apply(self, fields: Json, asked: ThinkingRequest) -> Json:
        """`fields` with the template's variables set. Those that the client set itself stay."""
        variables = {"enable_thinking": asked.enabled} | (self._on if asked.enabled else self._off)
        effort = asked.effort if asked.enabled or (asked.effort and self._off) else "none"
        for name, levels in self._efforts.items():
            # With a switch to say it, "none" need not become the lowest level.
            if effort and (effort != "none" or "none" in levels or not self._off):
                variables[name] = _nearest(effort, levels)
        given = fields.get("chat_template_kwargs") or {}
        fields = fields | {"chat_template_kwargs": variables | given}
        if "reasoning_effort" in self._efforts and fields.get("reasoning_effort"):
            fields["reasoning_effort"] = variables.get("reasoning_effort")
        if self._command and not asked.enabled:
            fields["messages"] = _with_command(fields["messages"], self._command)
        return fields

    def effort(self, level: str) -> str:
        """The level to send to a replica that renders this template itself."""
        levels = self._efforts.get("reasoning_effort")
        nearest = _nearest(level, levels) if levels and level != "none" else level
        return nearest if nearest in LEVELS else level


def _learn_switch(
    render: _Render, name: str, strings: frozenset[str]
) -> tuple[object, object] | None:
    """The variable's values for off and on, if it changes the prompt of a first question."""
    candidates: list[tuple[object, object]] = [
        pair for pair in _SWITCH_WORDS if not strings.isdisjoint(pair)
    ]
    if "budget" in name:
        candidates = [(0, None)]
    elif _NONSENSE not in render({name: _NONSENSE}):
        candidates.append((True, False) if _NEGATED_NAME.search(name) else (False, True))
    for off, on in candidates:
        prompts = {render({name: off}), render({} if on is None else {name: on})}
        if len(prompts) == 2 and "" not in prompts:
            return off, on
    return None


def _learn_levels(render: _Render, name: str, strings: frozenset[str]) -> dict[str, str]:
    words = {level: level for level in LEVELS if level in strings}
    if off := next((word for word in _OFF_WORDS if word in strings), None):
        words["none"] = off
    unknown = render({name: _NONSENSE})
    if _NONSENSE.lower() in unknown.lower():
        # It prints any word, but the model was trained on a few.
        words |= {level: level for level in _USUAL_LEVELS}
    prompts = {level: render({name: word}) for level, word in words.items()}
    if set(prompts.values()) <= {unknown}:
        return {}
    if unknown and _NONSENSE.lower() not in unknown.lower():
        # It ignores other words. Its default is one of its levels, or else stands for the middle.
        alike = [level for level, prompt in prompts.items() if prompt == unknown]
        if not alike and "medium" not in words:
            words["medium"], prompts["medium"] = "medium", unknown
    return {level: word for level, word in words.items() if prompts[level]}


def _nearest(effort: str, levels: dict[str, str]) -> str:
    """The higher of two that are equally near. A word that is no level stays as it is."""
    if effort not in LEVELS:
        return effort
    rank = LEVELS.index(effort)
    # Asking for a little thought never switches it off.
    choices: Iterable[str] = [each for each in levels if each != "none" or not rank] or levels
    return levels[min(choices, key=lambda each: abs(LEVELS.index(each) - rank - 0.1))]


def _with_command(messages: list[Json], command: str) -> list[Json]:
    first = messages[0]
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": command}, *messages]
    return [first | {"content": joined([first.get("content") or "", command])}, *messages[1:]]
