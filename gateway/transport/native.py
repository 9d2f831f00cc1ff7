"""The gateway's own HTTP/1.1 client. On an open connection, a request needs no task or timer."""

import asyncio
from collections.abc import Callable, Iterator
from typing import cast

import httptools

from gateway.core.errors import GatewayError, ReplicaError
from gateway.core.events import Backpressure
from gateway.core.http import Body, Endpoint, Exchange, HttpRequest, Receiver, ReplicaDeadline
from gateway.transport.exchange import (
    Head,
    ReplicaExchange,
    closed_early,
    compressed,
    headers_too_large,
    not_http,
    unreachable,
)
from gateway.transport.target import ConnectionPool, Target, Tls


def add_header(headers: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Add a header under its name in lower case. Repeated values are joined by commas."""
    name, value = name.lower(), value.strip()
    headers[name] = headers[name] + b", " + value if name in headers else value


def is_compressed(headers: dict[bytes, bytes]) -> bool:
    """Whether the body has any encoding other than chunks."""
    return (
        headers.get(b"content-encoding", b"").lower() not in (b"", b"identity")
        or headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked"
    )


class ResponseReader:
    """A parser of one connection's responses. The `on_` methods are for httptools."""

    def __init__(self, max_headers: int) -> None:
        self._max_headers = max_headers
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpResponseParser(self)
        self.expect_response()

    def expect_response(self) -> None:
        """Get ready for the next response."""
        self.has_head = False
        self.ends_at_close = False
        self.complete = False
        self.reusable = False
        self.error: ReplicaError | None = None
        self._head: Head | None = None
        self._headers: dict[bytes, bytes] = {}
        self._allowance = self._max_headers

    def feed(self, data: bytes) -> tuple[Head | None, bytes]:
        """The head, if these bytes ended it, and their share of the body.

        A fault is left in `error`, so that what came before it is not lost.
        """
        try:
            if self.has_head:
                self._parse_body(data)
            else:
                self._parse_head(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            # Rubbish after a whole response spoils only the connection.
            self.reusable = False
            if not self.complete and self.error is None:
                self.error = not_http()
        head, self._head = self._head, None
        body = b"".join(self._pieces)
        self._pieces.clear()
        return head, body

    def _parse_head(self, data: bytes) -> None:
        allowance = self._allowance
        self._parser.feed_data(data[:allowance])
        if self.has_head:
            self._allowance = self._max_headers
            if len(data) > allowance:
                self._parser.feed_data(data[allowance:])
        else:
            self._spend(len(data))

    def _parse_body(self, data: bytes) -> None:
        self._parser.feed_data(data)
        if self._pieces:
            self._allowance = self._max_headers
        elif not self.complete:
            # Trailers, which the parser would collect without end.
            self._spend(len(data))

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance <= 0:
            self.error = headers_too_large(self._max_headers)

    def on_message_begin(self) -> None:
        """Refuse a response that no request has asked for."""
        if self.complete:
            raise ValueError("A response that nobody asked for.")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Take one header. Trailers are ignored."""
        if not self.has_head:
            add_header(self._headers, name, value)

    def on_headers_complete(self) -> None:
        """Check the head. An interim response is skipped."""
        status, headers = self._parser.get_status_code(), self._headers
        if status < 200:
            self._headers = {}
            return
        if is_compressed(headers):
            self.error = compressed()
            raise self.error
        self.has_head = True
        self.ends_at_close = (
            b"content-length" not in headers and b"transfer-encoding" not in headers
        )
        self._head = status, headers

    def on_message_complete(self) -> None:
        """Note the end, and whether the connection can be used again."""
        if self.has_head:
            self.complete = True
            self.reusable = self._parser.should_keep_alive()


Redial = Callable[[Target, Body, ReplicaExchange], None]

# Bytes delivered in one turn of the loop. It would read megabytes from a fast replica in one go,
# and their tokens would hold up every other stream.
_TURN = 32 * 2**10


class NativeTransport:
    """The default `Transport`: it calls receivers straight from the socket."""

    def __init__(self, tls: Tls, max_headers: int) -> None:
        self._tls = tls
        self._max_headers = max_headers
        self._pool: ConnectionPool[Connection] = ConnectionPool()

    def send(self, endpoint: Endpoint, request: HttpRequest, receiver: Receiver) -> Exchange:
        """Start a request, on an idle connection if there is one."""
        exchange = ReplicaExchange(receiver)
        try:
            target = self._pool.target(endpoint)
            message = target.encode(request)
        except GatewayError as error:
            exchange.finish(error)
            return exchange
        connection = self._pool.take(endpoint)
        if connection is None:
            self._dial(target, message, exchange)
        else:
            connection.start(message, exchange)
        return exchange

    async def close(self) -> None:
        """Close the idle connections. Exchanges under way go on."""
        self._pool.close()
        await asyncio.sleep(0)  # The loop closes sockets on its next turn.

    def _dial(self, target: Target, message: Body, exchange: ReplicaExchange) -> None:
        exchange.hang_up = asyncio.create_task(self._connect(target, message, exchange)).cancel

    async def _connect(self, target: Target, message: Body, exchange: ReplicaExchange) -> None:
        endpoint = target.endpoint
        try:
            context = self._tls.context if target.tls else None
            async with ReplicaDeadline(endpoint.connect_timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(target, self._pool, self._max_headers, self._dial),
                    endpoint.address or target.host,
                    target.port,
                    ssl=context,
                    server_hostname=target.host if context else None,
                )
        except GatewayError as error:
            exchange.finish(error)
        except Exception as error:
            exchange.finish(unreachable(error, endpoint.connect_timeout))
        else:
            connection.start(message, exchange)


class Connection(asyncio.Protocol):
    """One socket to a replica, carrying one exchange at a time."""

    _socket: asyncio.Transport

    def __init__(
        self, target: Target, pool: "ConnectionPool[Connection]", max_headers: int, redial: Redial
    ) -> None:
        self._target = target
        self._pool = pool
        self._redial = redial
        self._reader = ResponseReader(max_headers)
        self._exchange: ReplicaExchange | None = None
        self._reused = False
        # The request, for as long as the connection may turn out to have been stale.
        self._unanswered: Body | None = None
        self._unsent: Iterator[bytes] | None = None  # The rest of a large request.
        self._is_full = False
        self._backpressure: Backpressure = None
        self._unread = b""  # What waits for a later turn. Reading is paused meanwhile.

    def start(self, message: Body, exchange: ReplicaExchange) -> None:
        """Write a request, whose answer will go to `exchange`."""
        self._exchange = exchange
        exchange.hang_up = self.close
        self._unanswered = message if self._reused else None
        if self._socket.is_closing():
            self.connection_lost(None)
        elif isinstance(message, bytes):
            self._socket.write(message)
        else:
            self._unsent = message.portions()
            self._write_more(self._unsent)

    def close(self) -> None:
        """Drop the connection, and tell the exchange nothing more."""
        self._exchange = self._unanswered = self._unsent = self._backpressure = None
        self._unread = b""
        # Unlike `close`, this waits neither for unsent bytes nor for a TLS farewell.
        self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Keep the socket that asyncio has opened."""
        self._socket = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        """Note that the replica is behind in reading the request."""
        self._is_full = True

    def resume_writing(self) -> None:
        """Go on with a large request."""
        self._is_full = False
        if self._unsent:
            asyncio.get_running_loop().call_soon(self._write_more, self._unsent)

    def data_received(self, data: bytes) -> None:
        """Parse a part of the answer, and pass it to the exchange."""
        exchange = self._exchange
        if exchange is None:
            self.close()
            return
        if len(data) > _TURN or self._unread:
            data = self._unread + data
            data, self._unread = data[:_TURN], data[_TURN:]
        self._unanswered = None
        reader = self._reader
        head, body = reader.feed(data)
        complete, error = reader.complete, reader.error
        if complete:
            # First, so that a receiver that aborts on seeing the end costs no connection.
            self._release(exchange)
        backpressure = exchange.deliver(head, body)
        if complete or error is not None:
            exchange.abort(error)
        elif (backpressure is not None or self._unread) and self._exchange is exchange:
            self._pause(backpressure or _next_turn())

    def connection_lost(self, error: Exception | None) -> None:
        """End the exchange, or send it again if a kept connection turned out to be stale."""
        while self._unread:
            self.data_received(b"")
        exchange, unanswered = self._exchange, self._unanswered
        self._exchange = self._unanswered = self._unsent = self._backpressure = None
        if exchange is None:
            self._pool.discard(self._target.endpoint, self)
        elif unanswered is not None:
            exchange.resent = True
            self._redial(self._target, unanswered, exchange)
        elif self._reader.ends_at_close and error is None:
            exchange.finish()
        else:
            exchange.finish(closed_early(self._reader.has_head, error))

    def _write_more(self, unsent: Iterator[bytes]) -> None:
        """One portion for each turn of the loop, and only as fast as the replica reads."""
        if unsent is not self._unsent or self._is_full or self._socket.is_closing():
            return
        if (portion := next(unsent, None)) is None:
            self._unsent = None
            return
        self._socket.write(portion)
        if not self._is_full:
            asyncio.get_running_loop().call_soon(self._write_more, unsent)

    def _release(self, exchange: ReplicaExchange) -> None:
        self._exchange = exchange.hang_up = None
        # A replica that answers before it has read the request may never read the rest.
        unsent = self._unsent or self._socket.get_write_buffer_size()
        if not self._reader.reusable or self._unread or unsent:
            self.close()
            return
        if self._backpressure is not None:
            self._resume(self._backpressure)
        self._reused = True
        self._reader.expect_response()
        self._pool.put(self._target.endpoint, self)

    def _pause(self, backpressure: asyncio.Future[None]) -> None:
        if self._backpressure is None:
            self._socket.pause_reading()
        self._backpressure = backpressure
        backpressure.add_done_callback(self._resume)

    def _resume(self, backpressure: asyncio.Future[None]) -> None:
        if backpressure is self._backpressure and self._unread:
            self.data_received(b"")
        if backpressure is self._backpressure and not self._unread:
            self._backpressure = None
            self._socket.resume_reading()


def _next_turn() -> asyncio.Future[None]:
    done: asyncio.Future[None] = asyncio.Future()
    done.set_result(None)
    return done
