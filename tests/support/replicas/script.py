"""What a scripted model does for one request. A string is one token of text."""

import asyncio
import contextlib
from dataclasses import dataclass


@dataclass
class Think:
    """Reasoning, as a chat route reports it."""

    text: str


@dataclass
class Call:
    """A tool call, as a chat route reports it."""

    name: str
    arguments: str = "{}"
    id: str | None = None


@dataclass
class Pause:
    seconds: float


class Gate:
    """Holds every answer that reaches it, until `open()`."""

    def __init__(self):
        self.arrived = 0
        self._is_open = False
        self._waiting = []

    def open(self):
        self._is_open = True
        for future in list(self._waiting):
            future.get_loop().call_soon_threadsafe(_release, future)

    async def wait(self):
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(future)
        self.arrived += 1
        if not self._is_open:
            await future


def _release(future):
    with contextlib.suppress(asyncio.InvalidStateError):
        future.set_result(None)


@dataclass
class Fail:
    """An error in the server's own shape: a status if nothing was sent yet, else an event.

    The default status is that of the server's own failures: 500, or Triton's 400.
    """

    message: str = "The engine failed."
    status: int | None = None


@dataclass
class Raw:
    """Bytes, written into a stream as they are."""

    data: bytes


@dataclass
class Finish:
    """The reason to give at the end, in place of `stop`. Put it last."""

    reason: str


@dataclass(frozen=True)
class Signal:
    name: str


HANG = Signal("sends nothing more, until the connection closes")
CUT = Signal("closes the connection, without the end of the body")
END = Signal("ends the body in good order, without a finish reason")
HEAD = Signal("sends a stream's headers now, and not with the first token")
