"""The gateway's own HTTP/1.1 client. On an open connection, a request needs no task or timer."""

import asyncio
from collections.abc import Callable, Iterator
from typing import cast

from gateway.core.errors import GatewayError
from gateway.core.events import Backpressure
from gateway.core.http import Body, Endpoint, Exchange, HttpRequest, Receiver, ReplicaDeadline
from gateway.transport.exchange import (
    ReplicaExchange,
    closed_early,
    unreachable,
)
from gateway.transport.response import ResponseReader
from gateway.transport.target import ConnectionPool, Target, Tls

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
        self._backlog: Backpressure = None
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
        self._exchange = self._unanswered = self._unsent = self._backlog = None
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
        backlog = exchange.deliver(head, body)
        if complete or error is not None:
            exchange.abort(error)
        elif (backlog is not None or self._unread) and self._exchange is exchange:
            self._pause(backlog or _next_turn())

    def connection_lost(self, error: Exception | None) -> None:
        """End the exchange, or send it again if a kept connection turned out to be stale."""
        while self._unread:
            self.data_received(b"")
        exchange, unanswered = self._exchange, self._unanswered
        self._exchange = self._unanswered = self._unsent = self._backlog = None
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
        if self._backlog is not None:
            self._resume(self._backlog)
        self._reused = True
        self._reader.expect_response()
        self._pool.put(self._target.endpoint, self)

    def _pause(self, backlog: asyncio.Future[None]) -> None:
        if self._backlog is None:
            self._socket.pause_reading()
        self._backlog = backlog
        backlog.add_done_callback(self._resume)

    def _resume(self, backlog: asyncio.Future[None]) -> None:
        if backlog is self._backlog and self._unread:
            self.data_received(b"")
        if backlog is self._backlog and not self._unread:
            self._backlog = None
            self._socket.resume_reading()


def _next_turn() -> asyncio.Future[None]:
    done: asyncio.Future[None] = asyncio.Future()
    done.set_result(None)
    return done
