"""The way back to one client, writable straight from a replica's socket callback."""

import asyncio
from collections import deque
from typing import Protocol

from starlette.types import Message, Receive, Send

from gateway.core.events import Backpressure

Headers = list[tuple[bytes, bytes]]

# The scope key under which a server offers its own writer.
WRITER = "gateway.writer"

_HIGH_WATER = 64 * 2**10


class ResponseWriter(Protocol):
    """Writes one response: a `respond`, or a `start`, any `write`s and an `end` or `cut`.

    None of them raises or waits.
    """

    left: bool  # Whether the client has gone.

    def whole_body(self) -> bytes | None:
        """The request's body if all of it is here; else it has to be received."""

    def cancel_on_leave(self) -> None:
        """Cancel the request's task when the client goes. Call it once the body is read."""

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a whole response."""

    def start(self, status: int, headers: Headers) -> None:
        """Begin a streamed response. Its head goes out with the first write."""

    def write(self, data: bytes) -> Backpressure:
        """Send a part of the body. If the client is behind, the result tells when to go on."""

    def end(self, data: bytes = b"") -> None:
        """Send the last part of the body."""

    def cut(self) -> None:
        """End so that the client sees a broken response, for bodies with no error event."""


class AsgiWriter:
    """A `ResponseWriter` over plain ASGI, for other servers and for middleware.

    Make it in the request's task, and await `close` at the end.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self.left = False
        self._receive = receive
        self._send = send
        self._task = asyncio.current_task()
        self._messages: deque[Message] = deque()
        self._unsent = 0
        self._backpressure: Backpressure = None
        self._sender: asyncio.Task[None] | None = None
        self._watcher: asyncio.Task[None] | None = None

    def whole_body(self) -> bytes | None:
        """None: under ASGI, a body always has to be received."""
        return None

    def cancel_on_leave(self) -> None:
        """From now on, cancel the request's task if the client goes."""
        self._watcher = asyncio.create_task(self._watch())

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a whole response."""
        self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        self.end(body)

    def start(self, status: int, headers: Headers) -> None:
        """Begin a streamed response."""
        self._messages.append({"type": "http.response.start", "status": status, "headers": headers})

    def write(self, data: bytes) -> Backpressure:
        """Send a part of the body. If the client is behind, the result tells when to go on."""
        self._queue(data, more=True)
        if self._unsent > _HIGH_WATER and self._backpressure is None:
            self._backpressure = asyncio.get_running_loop().create_future()
        return self._backpressure

    def end(self, data: bytes = b"") -> None:
        """Send the last part of the body."""
        self._stop_watching()
        self._queue(data, more=False)

    def cut(self) -> None:
        """End so that the client sees a broken response."""
        # An ASGI server closes the connection of a response that was never ended.
        self._stop_watching()

    async def close(self) -> None:
        """Wait until all that was written has been sent."""
        self._stop_watching()
        if self._sender is None:
            return
        if self.left:
            self._sender.cancel()
        else:
            await self._sender

    def _queue(self, data: bytes, more: bool) -> None:
        if self.left:
            return
        self._messages.append({"type": "http.response.body", "body": data, "more_body": more})
        self._unsent += len(data)
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_queued())

    async def _send_queued(self) -> None:
        try:
            while self._messages:
                await self._send(self._messages.popleft())
        except OSError:
            self._leave()
        finally:
            self._sender, self._unsent = None, 0
            backpressure, self._backpressure = self._backpressure, None
            if backpressure is not None and not backpressure.done():
                backpressure.set_result(None)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._leave()

    def _leave(self) -> None:
        if self._task and self._watcher and not self.left:
            self._task.cancel()
        self.left = True

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
