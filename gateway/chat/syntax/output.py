"""Where the readers put what they have read."""

import random
import string
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from gateway.chat.syntax.scanner import Write
from gateway.core.events import Arguments, CallStart, Event, Reasoning, Text

_MAX_HELD_SPACE = 256
_ID_CHARACTERS = string.ascii_letters + string.digits
_forget: Write = deque[str](maxlen=0).append  # Quicker than a function that does nothing.


@dataclass(frozen=True, slots=True)
class Tools:
    """What one request lets the model call."""

    parameters: Mapping[str, object]  # Each tool's schema, by name.
    named: str | None = None  # The tool whose arguments the output is constrained to be.
    parallel: bool = True
    id_shape: str = "openai"
    earlier_calls: int = 0

    def new_id(self, name: str, index: int) -> str:
        if self.id_shape == "indexed":
            return f"functions.{name}:{self.earlier_calls + index}"
        if self.id_shape == "nine_characters":
            return "".join(random.choices(_ID_CHARACTERS, k=9))
        return f"call_{random.getrandbits(96):024x}"


class Batch:
    """The events of one feed, with neighbouring pieces of one kind joined."""

    __slots__ = ("_events", "_kind", "_pieces", "call", "choice")

    def __init__(self, choice: int) -> None:
        self.choice = choice
        self.call = -1
        self._events: list[Event] = []
        self._kind: type[Text | Reasoning | Arguments] = Text
        self._pieces: list[str] = []

    def add_piece(self, kind: type[Text | Reasoning | Arguments], text: str) -> None:
        if kind is not self._kind:
            self._join()
            self._kind = kind
        self._pieces.append(text)

    def add(self, event: Event) -> None:
        self._join()
        self._events.append(event)

    def drain(self) -> list[Event]:
        self._join()
        events, self._events = self._events, []
        return events

    def _join(self) -> None:
        if not self._pieces:
            return
        text = "".join(self._pieces)
        self._pieces.clear()
        if self._kind is Arguments:
            self._events.append(Arguments(self.choice, self.call, text))
        elif self._kind is Reasoning:
            self._events.append(Reasoning(self.choice, text))
        else:
            self._events.append(Text(self.choice, text))


class Prose:
    """Content or reasoning. Whitespace at its edges waits, as it may only pad a marker."""

    __slots__ = ("_batch", "kind", "record", "space", "started", "trims_start")

    def __init__(self, batch: Batch, kind: type[Text | Reasoning]) -> None:
        self._batch = batch
        self.record = _forget  # Also gets all that is written.
        self.kind = kind
        self.space = ""
        self.started = False
        self.trims_start = False

    def write(self, text: str) -> None:
        self.record(text)
        if self.trims_start and not self.started:
            text, self.space = text.lstrip(), ""
        if text := self.release(text):
            self.started = True
            self._batch.add_piece(self.kind, text)

    def release(self, text: str) -> str:
        """What can go out once `text` has come: all that waited, up to its last whitespace."""
        text = self.space + text
        end = max(len(text.rstrip()), len(text) - _MAX_HELD_SPACE)
        self.space = text[end:]
        return text[:end]

    def flush(self) -> None:
        if self.space and (self.started or not self.trims_start):
            self._batch.add_piece(self.kind, self.space)
        self.space = ""


class CallSink(Protocol):
    """Takes calls piece by piece: each a name, and then its arguments as JSON text."""

    def start(self, name: str) -> None: ...

    def write(self, arguments: str) -> None: ...

    def complete(self) -> None:
        """Say that the arguments of the current call are whole."""


class Calls:
    """Calls on their way to the client."""

    __slots__ = ("_batch", "_muted", "_tools", "_whole", "count")

    def __init__(self, batch: Batch, tools: Tools) -> None:
        self._batch = batch
        self._tools = tools
        self._muted = False
        self._whole = 0
        self.count = 0

    @property
    def runnable(self) -> bool:
        return 0 < self.count == self._whole

    def start(self, name: str) -> None:
        self._muted = self.count > 0 and not self._tools.parallel
        if not self._muted:
            batch = self._batch
            call_id = self._tools.new_id(name, self.count)
            batch.add(CallStart(batch.choice, self.count, call_id, name))
            batch.call = self.count
            self.count += 1

    def write(self, arguments: str) -> None:
        if arguments and not self._muted:
            self._batch.add_piece(Arguments, arguments)

    def complete(self) -> None:
        self._whole += not self._muted


class Draft:
    """Calls that the model may only be talking about, kept until what follows them tells."""

    __slots__ = ("_calls", "_whole")

    def __init__(self) -> None:
        self._calls: list[tuple[str, list[str]]] = []
        self._whole = 0

    @property
    def started(self) -> bool:
        return bool(self._calls)

    @property
    def runnable(self) -> bool:
        return 0 < len(self._calls) == self._whole

    def start(self, name: str) -> None:
        self._calls.append((name, []))

    def write(self, arguments: str) -> None:
        self._calls[-1][1].append(arguments)

    def complete(self) -> None:
        self._whole += 1

    def send(self, calls: Calls) -> None:
        for name, pieces in self._calls:
            calls.start(name)
            calls.write("".join(pieces))
            calls.complete()
