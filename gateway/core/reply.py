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
    """A whole call of a tool."""

    id: str
    name: str
    pieces: list[str] = field(default_factory=list)

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


@dataclass(slots=True)
class WholeChoice:
    """One of a whole answer's choices."""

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
    """A whole answer."""

    choices: list[WholeChoice]
    usage: Usage | None
    # The unknown fields, by API, place and choice, with what a stream sent in pieces joined.
    extras: dict[tuple[str, str, int], Json]

    def extra(self, api: str, place: str, choice: int = 0) -> Json:
        """The unknown fields of one place."""
        return self.extras.get((api, place, choice)) or {}


def merge_extra(merged: Json, extra: Extra) -> None:
    """Add an event's fields to those that came before it in the same place."""
    if not merged and extra.place == "envelope":
        merged.update(extra.fields)
        return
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
    """The whole answer that these events add up to."""
    choices: dict[int, WholeChoice] = {}
    usage = None
    extras: dict[tuple[str, str, int], Json] = {}
    for event in events:
        if isinstance(event, Usage):
            usage = event
        elif isinstance(event, Extra):
            merge_extra(extras.setdefault((event.api, event.place, event.choice), {}), event)
        else:
            choice = choices.get(event.choice)
            if choice is None:
                choice = choices[event.choice] = WholeChoice(event.choice)
            _add(choice, event)
    return Reply(list(map(choices.__getitem__, sorted(choices))), usage, extras)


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
