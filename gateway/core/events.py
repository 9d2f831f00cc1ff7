"""What an answer is made of, whichever API produced it. An unstreamed one is the collected events.

Events travel in batches: all that one read of a socket brought. `choice` numbers the answers of
one request. Events are shared between listeners, so nobody changes one that it has received.

A whole answer has one `Finish` for each choice, after that choice's other events. Its last `Usage`
is the total; it has none if the replica reported none and there is no tokenizer to count with.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from gateway.core.parameters import Json

# JSON has no -Infinity. This is what OpenAI and vLLM send in its place.
LOWEST_LOGPROB = -9999.0

Place = Literal["envelope", "top", "choice", "message"]


@dataclass(slots=True)
class Text:
    """A piece of a choice's content."""

    choice: int
    text: str


@dataclass(slots=True)
class Reasoning:
    """A piece of a choice's reasoning."""

    choice: int
    text: str


@dataclass(slots=True)
class CallStart:
    """The start of a tool call, whose arguments follow."""

    choice: int
    call: int  # Counts from 0 within the choice.
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """The next piece of a call's arguments, as JSON text."""

    choice: int
    call: int
    text: str


@dataclass(slots=True)
class Logprobs:
    """Comes before the text it describes.

    Each token is in chat's shape: `{token, logprob, bytes, top_logprobs}`.
    """

    choice: int
    tokens: list[Json]


@dataclass(slots=True)
class Finish:
    """The end of one choice."""

    choice: int
    reason: str  # stop, length, tool_calls, or another that the replica gave.
    matched: str | int | None = None  # The client's stop string or token that ended it.


@dataclass(slots=True)
class Usage:
    """The token counts of the whole answer."""

    prompt_tokens: int
    completion_tokens: int
    details: Json | None = None  # The other fields of OpenAI's usage object.


@dataclass(slots=True)
class Extra:
    """Fields that we don't know, for a front of the same API. Comes before the text it goes with.

    `envelope` fields, such as `id`, repeat in every chunk; `top` ones belong to a single chunk.
    """

    choice: int
    api: str
    place: Place
    fields: Json


ChoiceEvent = Text | Reasoning | CallStart | Arguments | Logprobs | Finish | Extra
Event = ChoiceEvent | Usage

# None while the reader keeps up; else a future that is done when it has caught up or left.
Backpressure = asyncio.Future[None] | None


class Stage(Protocol):
    """One step on the way to the client: synchronous, and blind to how its input is cut.

    It gives up what it still holds when it sees `Finish`, and passes on events that are not its.
    """

    def feed(self, events: list[Event], /) -> list[Event]: ...


class Sink(Protocol):
    """Where an answer goes. It takes every batch, even under backpressure, and never raises."""

    def write(self, events: list[Event], /) -> Backpressure: ...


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
