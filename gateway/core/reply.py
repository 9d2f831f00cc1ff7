"""An unstreamed answer is the collected events."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gateway.core.events import (
    Arguments,
    CallStart,
    Event,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Usage,
)
from gateway.core.parameters import Json


@dataclass(slots=True)
class ToolCall:
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class WholeChoice:
    index: int
    text_pieces: list[str] = field(default_factory=list)
    reasoning_pieces: list[str] = field(default_factory=list)
    calls: dict[int, ToolCall] = field(default_factory=dict)
    logprobs: list[Json] | None = None
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join(self.text_pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.reasoning_pieces)


@dataclass(slots=True)
class Reply:
    choices: list[WholeChoice]
    usage: Usage | None
    extras: list[Extra]

    def extra(self, api: str, place: str, choice: int = 0) -> Json:
        """The unknown fields of one place, with what a stream sent in pieces joined."""
        merged: Json = {}
        for extra in self.extras:
            if extra.place == place and extra.api == api and extra.choice == choice:
                merge_extra(merged, extra)
        return merged


def merge_extra(merged: Json, extra: Extra) -> None:
    for name, value in extra.fields.items():
        earlier = merged.get(name)
        if isinstance(value, list) and extra.place in ("choice", "message"):
            if isinstance(earlier, list):
                earlier.extend(value)
            else:
                merged[name] = list(value)
        elif extra.place == "message" and isinstance(value, str) and isinstance(earlier, str):
            merged[name] = earlier + value
        elif value is not None or earlier is None:
            merged[name] = value


def collect(events: Iterable[Event]) -> Reply:
    choices: dict[int, WholeChoice] = {}
    usage = None
    extras = []
    for event in events:
        if isinstance(event, Usage):
            usage = event
        elif isinstance(event, Extra):
            extras.append(event)
        else:
            choice = choices.get(event.choice)
            if choice is None:
                choice = choices[event.choice] = WholeChoice(event.choice)
            _add(choice, event)
    return Reply([choices[index] for index in sorted(choices)], usage, extras)


def _add(
    choice: WholeChoice, event: Text | Reasoning | CallStart | Arguments | Logprobs | Finish
) -> None:
    if isinstance(event, Text):
        choice.text_pieces.append(event.text)
    elif isinstance(event, Finish):
        choice.finish = event
    elif isinstance(event, Reasoning):
        choice.reasoning_pieces.append(event.text)
    elif isinstance(event, Arguments):
        choice.calls[event.call].pieces.append(event.text)
    elif isinstance(event, CallStart):
        choice.calls[event.call] = ToolCall(event.id, event.name)
    elif choice.logprobs is None:
        choice.logprobs = list(event.tokens)
    else:
        choice.logprobs += event.tokens
