"""What an answer is made of, whichever API produced it.

Events travel in batches: all that one read of a socket brought. `choice` numbers the answers of
one request. Events are shared between listeners, so nobody changes one that it has received.

A whole answer has one `Finish` for each choice, after that choice's other events. Its last `Usage`
is the total; it has none if the replica reported none and there is no tokenizer to count with.
"""

import asyncio
from dataclasses import dataclass
from typing import Literal, Protocol

from gateway.core.parameters import Json

# JSON has no -Infinity. This is what OpenAI and vLLM send in its place.
LOWEST_LOGPROB = -9999.0

Place = Literal["envelope", "top", "choice", "message"]


@dataclass(slots=True)
class Text:
    choice: int
    text: str


@dataclass(slots=True)
class Reasoning:
    choice: int
    text: str


@dataclass(slots=True)
class CallStart:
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
    choice: int
    reason: str  # stop, length, tool_calls, or another that the replica gave.
    matched: str | int | None = None  # The client's stop string or token that ended it.


@dataclass(slots=True)
class Usage:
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
    """Where an answer goes. It takes every batch, even with a backlog, and never raises."""

    def write(self, events: list[Event], /) -> Backpressure: ...
