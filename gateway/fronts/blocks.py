"""An answer as a row of blocks, one open at a time: the form of both Messages and Responses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import orjson

from gateway.core.errors import GatewayError, ReplicaError
from gateway.core.events import (
    Arguments,
    CallStart,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Reply,
    Text,
    Usage,
)
from gateway.core.parameters import Json

Kind = Literal["reasoning", "text", "call"]
_CUT_SHORT = ("length", "content_filter")


@dataclass(slots=True)
class Block:
    """A run of reasoning or text, or one tool call."""

    kind: Kind
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    index: int = -1  # Its place in the row, once it has been opened.
    cut: bool = False  # Whether the answer ended in the middle of it.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def is_object(text: str) -> bool:
    """Whether the text is one whole JSON object."""
    try:
        return isinstance(orjson.loads(text), dict)
    except orjson.JSONDecodeError:
        return False


def usage_detail(usage: Usage, group: str, name: str) -> int:
    """A count from the details of a usage report, or 0 if the replica gave none."""
    details = (usage.details or {}).get(group)
    count = details.get(name) if isinstance(details, dict) else None
    return count if isinstance(count, int) else 0


class BlockEncoder(ABC):
    """Puts events of any order into blocks, and leaves their spelling to a subclass.

    Blocks go out as they are written. A call cannot be reopened, so what interrupts one waits
    for the end of the answer: text, reasoning, and other calls while its arguments are unfinished.
    """

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._ending = Finish(0, "stop")
        self._usage = Usage(0, 0)  # Both APIs demand numbers, even if nobody counted.
        self._logprobs: list[Json] = []
        self._current: Block | None = None
        self._calls: dict[int, Block] = {}
        self._waiting_calls: list[Block] = []
        self._waiting_prose: dict[Kind, Block] = {}
        self._started = False
        self._overrun = False

    def whole(self, reply: Reply) -> bytes:
        choice = reply.choices[0]
        self._ending = choice.finish or self._ending
        self._usage = reply.usage or self._usage
        self._logprobs = list(choice.logprobs or ())
        prose = (Block("reasoning", choice.reasoning_pieces), Block("text", choice.text_pieces))
        self._blocks = [block for block in prose if any(block.pieces)]
        for call in choice.calls.values():
            self._blocks.append(Block("call", call.pieces, self._own_id(call.id), call.name))
        self._mark_cut(self._blocks)
        for index, block in enumerate(self._blocks):
            block.index = index
        return self._whole()

    def feed(self, events: list[Event]) -> bytes:
        out = [] if self._started else [self._start()]
        for event in events:
            if isinstance(event, Text):
                out.append(self._prose("text", event.text))
            elif isinstance(event, Reasoning):
                out.append(self._prose("reasoning", event.text))
            elif isinstance(event, Arguments):
                out.append(self._arguments(self._calls[event.call], event.text))
            elif isinstance(event, CallStart):
                out.append(self._call(event))
            elif isinstance(event, Usage):
                self._usage = event
            elif isinstance(event, Finish):
                self._ending = event
            elif isinstance(event, Logprobs):
                self._logprobs += event.tokens
        return b"".join(out)

    def heartbeat(self) -> bytes:
        return self._start() + self._ping()

    def finish(self) -> bytes:
        if self._overrun:
            return self.fail(ReplicaError("The model added to a tool call that it had finished."))
        out = [self._start()]
        waiting = [*self._waiting_calls, *self._waiting_prose.values()]
        self._mark_cut([self._current, *waiting] if self._current else [])
        for block in waiting:
            out.append(self._switch(block))
            if text := block.text:
                out.append(self._delta(block, text))
        if self._current:
            out.append(self._close(self._current))
        out.append(self._end())
        return b"".join(out)

    def fail(self, error: GatewayError) -> bytes:
        """The open block stays open: clients run a tool as soon as its block is closed."""
        if self._current:
            self._current.cut = True
        return self._start() + self._error(error)

    def _own_id(self, call_id: str) -> str:
        return call_id

    def _start(self) -> bytes:
        if self._started:
            return b""
        self._started = True
        return self._begin()

    def _prose(self, kind: Kind, text: str) -> bytes:
        if not text:
            return b""
        block = self._current
        if block and block.kind == kind:
            block.pieces.append(text)
            return self._delta(block, text)
        if self._calls:
            self._waiting_prose.setdefault(kind, Block(kind)).pieces.append(text)
            return b""
        block = Block(kind, [text])
        return self._switch(block) + self._delta(block, text)

    def _call(self, start: CallStart) -> bytes:
        block = self._calls[start.call] = Block("call", [], self._own_id(start.id), start.name)
        last = self._current
        if self._waiting_calls or (last and last.kind == "call" and not is_object(last.text)):
            self._waiting_calls.append(block)
            return b""
        return self._switch(block)

    def _arguments(self, block: Block, text: str) -> bytes:
        if block is self._current:
            block.pieces.append(text)
            return self._delta(block, text) if text else b""
        if block.index < 0:
            block.pieces.append(text)
        elif text.strip():
            self._overrun = True
        return b""

    def _switch(self, block: Block) -> bytes:
        closing = self._close(self._current) if self._current else b""
        block.index = len(self._blocks)
        self._blocks.append(block)
        self._current = block
        return closing + self._open(block)

    def _mark_cut(self, blocks: list[Block]) -> None:
        if self._ending.reason in _CUT_SHORT:
            for block in blocks:
                is_call = block.kind == "call"
                block.cut = not is_object(block.text) if is_call else block is blocks[-1]

    @abstractmethod
    def _whole(self) -> bytes: ...

    @abstractmethod
    def _begin(self) -> bytes: ...

    @abstractmethod
    def _open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _close(self, block: Block) -> bytes: ...

    @abstractmethod
    def _ping(self) -> bytes: ...

    @abstractmethod
    def _end(self) -> bytes: ...

    @abstractmethod
    def _error(self, error: GatewayError) -> bytes: ...
