"""One request and its response on the gateway's own server: a `ResponseWriter`, also as ASGI."""

import asyncio
import logging
from http import HTTPStatus
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope

from gateway.core.events import Backpressure
from gateway.server.writer import Headers

logger = logging.getLogger(__name__)

_HIGH_WATER = 256 * 2**10
_PIECE_SIZE = 48  # What a piece of a body takes in memory, besides its bytes.
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}


class Carrier(Protocol):
    """What an exchange needs of its connection."""

    transport: asyncio.Transport
    backpressure: Backpressure

    def common_headers(self) -> Headers:
        """The headers of every response, such as `date`."""

    def pause_reading(self) -> None:
        """Take no more from the client for now."""

    def resume_reading(self) -> None:
        """Undo `pause_reading`."""

    def on_response_end(self, exchange: "ClientExchange") -> None:
        """Go on to the next request, or close."""


class ClientExchange:
    """One request and its response. It is a `ResponseWriter`, and ASGI's `receive` and `send`."""

    __slots__ = (
        "_body",
        "_cancels",
        "_carrier",
        "_chunked",
        "_delivered",
        "_head",
        "_started",
        "_unread",
        "_waiter",
        "answered",
        "awaits_continue",
        "keep_alive",
        "left",
        "received",
        "scope",
        "task",
    )

    def __init__(self, carrier: Carrier, scope: Scope, keep_alive: bool, expects: bool) -> None:
        self.scope = scope
        self.keep_alive = keep_alive
        self.awaits_continue = expects
        self.received = self.answered = self.left = False
        self.task: asyncio.Task[None] | None = None
        self._carrier = carrier
        self._body: list[bytes] = []
        self._unread = 0
        self._head = b""
        self._started = self._chunked = self._cancels = self._delivered = False
        self._waiter: asyncio.Future[None] | None = None

    async def run(self, app: ASGIApp, running: set[asyncio.Task[None]]) -> None:
        """Have `app` answer. However that ends, the client gets a response or a cut connection."""
        try:
            await app(self.scope, self.receive, self.send)
        except Exception:
            logger.exception("A request failed unexpectedly.")
            if not self._started:
                self.respond(500, [(b"content-type", b"text/plain")], b"Internal Server Error")
        finally:
            running.discard(self.task)
            # The scope and the task refer back to this, which would leave it to the collector.
            self.scope, self.task = {}, None
            if not self.answered:
                self.cut()

    def on_body(self, data: bytes) -> None:
        """Keep a piece of the body until it is asked for."""
        self.awaits_continue = False
        if self.answered:
            return
        self._body.append(data)
        self._unread += len(data) + _PIECE_SIZE
        if self._unread > _HIGH_WATER:
            self._carrier.pause_reading()
        if self._waiter is not None:
            self._wake()

    def on_complete(self) -> None:
        """Note that the whole request has arrived."""
        self.received = True
        self.awaits_continue = False
        if self._waiter is not None:
            self._wake()

    def on_leave(self) -> None:
        """Note that the client has gone."""
        if self.answered or self.left:
            return
        self.left = True
        self._wake()
        if self._cancels and self.task:
            self.task.cancel()

    def whole_body(self) -> bytes | None:
        """The request's body, if all of it is here."""
        if not self.received:
            return None
        self._delivered = True
        return self._take()

    def cancel_on_leave(self) -> None:
        """From now on, cancel the request's task if the client goes."""
        self._cancels = True
        if self.left and self.task:
            self.task.cancel()

    def respond(self, status: int, headers: Headers, body: bytes) -> None:
        """Send a whole response."""
        self._begin(status, headers, b"content-length: %d\r\n\r\n" % len(body))
        if len(body) > _HIGH_WATER:
            self.write(b"")  # The head alone, to spare a copy of the body.
        self.end(body)

    def start(self, status: int, headers: Headers) -> None:
        """Begin a streamed response."""
        if any(name == b"content-length" for name, _ in headers) or status in (204, 304):
            self._begin(status, headers, b"\r\n")
        elif self.scope["http_version"] == "1.1":
            self._chunked = True
            self._begin(status, headers, b"transfer-encoding: chunked\r\n\r\n")
        else:
            self.keep_alive = False
            self._begin(status, headers, b"\r\n")

    def write(self, data: bytes) -> Backpressure:
        """Send a part of the body. If the client is behind, the result tells when to go on."""
        if self._chunked and data:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if self._head:
            data, self._head = self._head + data, b""
        carrier = self._carrier
        if not carrier.transport.is_closing():
            carrier.transport.write(data)
        return carrier.backpressure

    def end(self, data: bytes = b"") -> None:
        """Send the last part of the body."""
        if self.scope["method"] == "HEAD":
            data = b""
        elif self._chunked:
            data = b"%x\r\n%b\r\n0\r\n\r\n" % (len(data), data) if data else b"0\r\n\r\n"
        self._chunked = False
        self.write(data)
        self._finish()

    def cut(self) -> None:
        """End so that the client sees a broken response."""
        self.keep_alive = False
        self.received = True
        self._finish()

    async def receive(self) -> Message:
        """ASGI's `receive`: the next part of the body, or the client's leaving."""
        if self.awaits_continue and not self._started:
            self.awaits_continue = False
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self.left or self.answered):
            if self._body or (self.received and not self._delivered):
                self._delivered = self.received
                return {
                    "type": "http.request",
                    "body": self._take(),
                    "more_body": not self.received,
                }
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        """ASGI's `send`."""
        if message["type"] == "http.response.start":
            headers = [(name, value) for name, value in message.get("headers", ())]
            self.start(message["status"], headers)
        elif not message.get("more_body"):
            self.end(message.get("body", b""))
        elif self.scope["method"] != "HEAD" and (
            backpressure := self.write(message.get("body", b""))
        ):
            await asyncio.wait([backpressure])

    def _begin(self, status: int, headers: Headers, last_lines: bytes) -> None:
        self._started = True
        # Whether the body of such a request still comes is the client's choice.
        if self.awaits_continue:
            self.keep_alive = False
        if not self.keep_alive:
            headers = [*headers, (b"connection", b"close")]
        first_line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        lines = map(b"%b: %b\r\n".__mod__, self._carrier.common_headers() + headers)
        self._head = b"".join((first_line, *lines, last_lines))

    def _finish(self) -> None:
        self.answered = True
        if self._body:
            self._take()
        if self._waiter is not None:
            self._wake()
        self._carrier.on_response_end(self)

    def _take(self) -> bytes:
        data = b"".join(self._body)
        if self._unread > _HIGH_WATER:
            self._carrier.resume_reading()
        self._body, self._unread = [], 0
        return data

    def _wake(self) -> None:
        wake, self._waiter = self._waiter, None
        if wake is not None and not wake.done():
            wake.set_result(None)
