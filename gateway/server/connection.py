"""Clients' HTTP/1.1 connections: the protocol class that `gateway serve` gives to uvicorn.

Uvicorn's own can only be written to from a task, which costs a task switch for every token, and
it lets a client take for ever over a request's head.
"""

import asyncio
import resource
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Protocol, cast
from urllib.parse import unquote

import httptools
import orjson
from starlette.types import Receive, Scope, Send
from uvicorn.config import Config
from uvicorn.server import ServerState

from gateway.config.schema import Limits
from gateway.core.events import Backpressure
from gateway.server.exchange import ClientExchange
from gateway.server.writer import WRITER, Headers

# A request takes a second socket to its replica, and probes and files need some too.
_SHARE_OF_FILES = 0.4
# A connection that has kept the gateway waiting for this long gives its place to a new one.
_PATIENCE = 1.0
_PARSING_TIME = 0.003  # In one turn of the loop.


class Member(Protocol):
    """What `Connections` needs of one connection."""

    def evict(self) -> None:
        """Close it, to make room for another."""

    def parse_more(self) -> bool:
        """Parse one slice of what it has read. True if it wants another turn."""


class Connections:
    """The open connections of one worker. `limits` gives those of the config in use."""

    def __init__(self, limits: Callable[[], Limits]) -> None:
        self.limits = limits
        self.draining = False  # If so, no connection is kept for another request.
        # Those that wait for a request or for the rest of one, and since when; oldest first.
        self.waiting: OrderedDict[Member, float] = OrderedDict()
        self._admitted: set[Member] = set()
        self._parsing: OrderedDict[Member, None] = OrderedDict()
        self._next_turn: asyncio.Handle | None = None
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_by_files = int(files * _SHARE_OF_FILES) if files > 0 else 2**31

    @property
    def most(self) -> int:
        """How many may be served at a time."""
        return min(self.limits().connections, self._most_by_files)

    def admit(self, connection: Member, now: float) -> bool:
        """Give it a place if there is one, or if an idle or slow connection can give up its own."""
        while len(self._admitted) >= self.most:
            oldest, since = next(iter(self.waiting.items()), (None, now))
            if oldest is None or now - since < _PATIENCE:
                return False
            self.discard(oldest)
            oldest.evict()
        self._admitted.add(connection)
        return True

    def discard(self, connection: Member) -> None:
        """Free the place of a connection that has closed."""
        self._admitted.discard(connection)
        self.waiting.pop(connection, None)

    def parse_in_turns(self, connection: Member) -> None:
        """Have a large read parsed in slices, which all connections take in turn."""
        self._parsing[connection] = None
        if self._next_turn is None:
            self._parse()

    def _parse(self) -> None:
        if not self._parsing:
            self._next_turn = None
            return
        self._next_turn = asyncio.get_running_loop().call_soon(self._parse)
        deadline = time.monotonic() + _PARSING_TIME
        while self._parsing and time.monotonic() < deadline:
            connection, _ = self._parsing.popitem(last=False)
            if connection.parse_more():
                self._parsing[connection] = None


MAX_HEAD = 64 * 2**10
_MAX_HEADERS = 500
# Larger reads are parsed in slices: they can hold thousands of tiny chunks or requests.
_SLICE = 32 * 2**10
# Past the bound on connections, a tenth more get this long to send a request and hear why not.
_SURPLUS_TIME = 2.0
# Longer than the 60 s of common proxies, so that they close first and never reuse a closing socket.
_KEEP_ALIVE = 75.0
_ASGI = {"version": "3.0", "spec_version": "2.3"}
_NEVER = float("inf")
_FRAMING_HEADERS = frozenset({b"expect", b"transfer-encoding"})
_TOO_MANY_HEADERS = 431, f"The request has more than {_MAX_HEADERS} headers."
_HEAD_TOO_LARGE = 431, f"The request's headers are larger than {MAX_HEAD} bytes."


class _Refusal(Exception):
    """Stops the parser from one of its callbacks. It holds a status and a message."""


class HttpConnection(asyncio.Protocol):
    """One client's socket. It parses requests, and has them answered one after another.

    asyncio calls its `Protocol` methods, and httptools most of those named `on_`.
    """

    def __init__(
        self,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
        *,
        connections: Connections,
    ) -> None:
        self.backpressure: Backpressure = None
        self._app = config.loaded_app
        self._server = server_state
        self._connections = connections
        self._loop = _loop or asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: Headers = []
        self._expects = self._in_head = self._head_is_timed = self._closing = False
        self._undigested = 0  # Bytes since the parser last reached a body or a message's end.
        self._arriving: ClientExchange | None = None
        self._exchanges: deque[ClientExchange] = deque()  # The first one is being answered.
        self._unsent = 0
        self._unparsed = memoryview(b"")  # The socket is not read while there is any.
        self._paused = self._admitted = False
        self._hosts = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """Take a place among the worker's connections, if there is one."""
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(cast(Any, self))
        self._client = _address(transport.get_extra_info("peername"))
        self._local = _address(transport.get_extra_info("sockname"))
        self._admitted = self._connections.admit(self, self._loop.time())
        self._await_request()
        self._check_deadline()
        if not self._admitted and len(self._server.connections) > 1.1 * self._connections.most + 50:
            self._refuse(503, self._too_many())

    def connection_lost(self, exc: Exception | None) -> None:
        """Tell the requests under way that their client has gone."""
        self._server.connections.discard(cast(Any, self))
        self._connections.discard(self)
        self._timer.cancel()
        self._unparsed = memoryview(b"")
        for exchange in self._exchanges:
            exchange.on_leave()
        self._exchanges.clear()
        self._arriving = None
        self.resume_writing()
        del self._parser  # It refers back to this.

    def data_received(self, data: bytes) -> None:
        """Parse a small read at once, and a large one in turns with other connections."""
        if len(data) <= _SLICE and not self._unparsed:
            self._parse(data)
            return
        self._unparsed = memoryview(bytes(self._unparsed) + data)
        self._connections.parse_in_turns(self)
        if self._unparsed and not self.transport.is_closing():
            self.transport.pause_reading()

    def parse_more(self) -> bool:
        """Parse one slice of a large read. True if more is left."""
        if self._paused or self.transport.is_closing():
            return False
        piece, rest = self._unparsed[:_SLICE], self._unparsed[_SLICE:]
        self._unparsed = rest or memoryview(b"")
        self._parse(bytes(piece))
        if not (self._unparsed or self._paused or self.transport.is_closing()):
            self.transport.resume_reading()
        return bool(self._unparsed)

    def pause_reading(self) -> None:
        """Take no more from the client, until `resume_reading`."""
        self._paused = True
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        """Go on with what was left unparsed, and then with the socket."""
        self._paused = False
        if self._unparsed:
            self._loop.call_soon(self._connections.parse_in_turns, self)
        elif not self.transport.is_closing():
            self.transport.resume_reading()

    def evict(self) -> None:
        """Close, to make room for another connection."""
        if self._in_head or self._arriving:
            self._refuse(503, self._too_many())
        self.transport.abort()

    def _parse(self, data: bytes) -> None:
        while data:
            self._undigested += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as error:
                cause = error.__context__ or error
                if isinstance(cause, _Refusal):
                    self._refuse(*cause.args)
                else:
                    self._refuse(400, f"The request is not valid HTTP/1.1: {cause}")
                return
        if self._in_head and not self._head_is_timed:  # Most heads come in one read.
            self._head_is_timed = True
            self._deadline = self._loop.time() + self._request_time()
        if self._in_head and len(self._headers) > _MAX_HEADERS:
            self._refuse(*_TOO_MANY_HEADERS)
        elif self._undigested > MAX_HEAD:
            self._refuse(*_HEAD_TOO_LARGE)

    def pause_writing(self) -> None:
        """Note that the client is behind in reading."""
        self.backpressure = self._loop.create_future()

    def resume_writing(self) -> None:
        """Note that the client has caught up."""
        backpressure, self.backpressure = self.backpressure, None
        if backpressure is not None and not backpressure.done():
            backpressure.set_result(None)
        if self._exchanges:
            self._answer_next()

    def shutdown(self) -> None:
        """Called by uvicorn: finish what has begun, and take no more."""
        self._closing = True
        if self._exchanges:
            self._exchanges[-1].keep_alive = False
        elif not self._in_head:
            self.transport.close()

    def on_message_begin(self) -> None:
        """Begin a request. One that is pipelined behind another has no time limit of its own."""
        self._url, self._headers, self._expects, self._in_head = b"", [], False, True
        self._hosts = 0
        self._head_is_timed = bool(self._exchanges)

    def on_url(self, url: bytes) -> None:
        """Take a piece of the request's target."""
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        """Take one header. Trailers are ignored."""
        if self._in_head:
            name = name.lower()
            self._headers.append((name, value.rstrip(b" \t")))
            if name == b"host":
                self._hosts += 1
            elif name in _FRAMING_HEADERS:
                self._note_framing(*self._headers[-1])

    def _note_framing(self, name: bytes, value: bytes) -> None:
        if name == b"expect":
            self._expects = value.lower() == b"100-continue"
        elif value.lower() != b"chunked":
            raise _Refusal(501, "The only Transfer-Encoding that is supported is chunked.")

    def on_headers_complete(self) -> None:
        """Check the head, and start answering unless an earlier request comes first."""
        if len(self._headers) > _MAX_HEADERS:
            raise _Refusal(*_TOO_MANY_HEADERS)
        if self._undigested > MAX_HEAD and len(self._head()) > MAX_HEAD:
            raise _Refusal(*_HEAD_TOO_LARGE)
        self._undigested, self._in_head = 0, False
        parser = self._parser
        if parser.should_upgrade():
            return
        url, version = httptools.parse_url(self._url), parser.get_http_version()
        if version != "1.1":
            if version != "1.0":
                raise _Refusal(505, f"The gateway speaks HTTP/1.1 and 1.0, not {version}.")
            self._expects = False  # HTTP/1.0 has no interim responses.
        # Proxies may disagree on which of two hosts counts.
        if self._hosts != 1 and (self._hosts or version == "1.1"):
            raise _Refusal(400, f"The request must have one Host header, not {self._hosts}.")
        raw_path = url.path or b"/"
        path = raw_path.decode("latin-1")
        scope: dict[str, Any] = {
            "type": "http",
            "asgi": _ASGI,
            "http_version": version,
            "server": self._local,
            "client": self._client,
            "scheme": "http",
            "method": parser.get_method().decode(),
            "root_path": "",
            "path": unquote(path) if "%" in path else path,
            "raw_path": raw_path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        if not self._admitted:
            self._admitted = self._connections.admit(self, self._loop.time())
        closing = self._closing or self._connections.draining or not self._admitted
        keep_alive = version == "1.1" and parser.should_keep_alive() and not closing
        self._arriving = scope[WRITER] = exchange = ClientExchange(
            self, scope, keep_alive, self._expects
        )
        self._exchanges.append(exchange)
        self._deadline = _NEVER
        if len(self._exchanges) > 1 or self.backpressure is not None:
            self.pause_reading()
        else:
            self._run(exchange)

    def on_body(self, data: bytes) -> None:
        """Pass on a piece of the body."""
        self._undigested = 0
        if self._arriving:
            self._arriving.on_body(data)

    def on_message_complete(self) -> None:
        """Note that the whole request has arrived."""
        self._undigested = 0
        exchange, self._arriving = self._arriving, None
        if exchange is None:
            return
        self._connections.waiting.pop(self, None)
        exchange.on_complete()
        if exchange.answered:
            self._move_on(exchange)

    def common_headers(self) -> Headers:
        """The headers of every response, such as `date`."""
        return self._server.default_headers

    def on_response_end(self, exchange: ClientExchange) -> None:
        """Go on to the next request, once the rest of this one has arrived."""
        if self.transport.is_closing():
            return
        self._exchanges.popleft()
        if exchange.received or exchange.awaits_continue:
            self._move_on(exchange)
        else:
            # Closing on an unread body would reset the connection, and lose the response.
            self._deadline = self._loop.time() + self._request_time()

    def _move_on(self, exchange: ClientExchange) -> None:
        self._await_request()
        if not exchange.keep_alive:
            self.transport.close()
        elif self._exchanges:
            self._answer_next()

    def _await_request(self) -> None:
        now = self._loop.time()
        self._deadline = now + (_KEEP_ALIVE if self._admitted else _SURPLUS_TIME)
        # A response that is still on its way out must not be cut.
        if self._admitted and not (self._exchanges or self.transport.get_write_buffer_size()):
            self._connections.waiting[self] = now

    def _request_time(self) -> float:
        return self._connections.limits().request_time if self._admitted else _SURPLUS_TIME

    def _too_many(self) -> str:
        most = self._connections.most
        return f"The gateway has its limit of {most} connections (limits.connections). Try again."

    async def _turn_away(self, scope: Scope, _receive: Receive, _send: Send) -> None:
        _respond_with_error(scope[WRITER], 503, self._too_many())

    def _answer_next(self) -> None:
        """A pipelined request waits its turn, and for the client to read the last response."""
        exchange = self._exchanges[0]
        if exchange.task is None and self.backpressure is None and not self.transport.is_closing():
            self._deadline = _NEVER
            if len(self._exchanges) == 1:
                self.resume_reading()
            self._run(exchange)

    def _run(self, exchange: ClientExchange) -> None:
        running = self._server.tasks
        # Probes and metrics are short, and must work when the gateway is full.
        is_served = self._admitted or exchange.scope["method"] in ("GET", "HEAD")
        app = self._app if is_served else self._turn_away
        exchange.task = self._loop.create_task(exchange.run(app, running))
        running.add(exchange.task)

    def _decline_upgrade(self, rest: bytes) -> bytes:
        """Java's client offers HTTP/2 with every request, and the parser then skips the body.

        Returns what to parse next: the same request without the offer.
        """
        if self._parser.get_method() == b"CONNECT":
            self._refuse(405, "The gateway is not a forward proxy.")
            return b""
        self._headers = [header for header in self._headers if header[0] != b"upgrade"]
        head = self._head()
        self._parser = httptools.HttpRequestParser(self)
        return head + rest

    def _head(self) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        headers = b"".join(b"%b: %b\r\n" % header for header in self._headers)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, headers)

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if self._exchanges and self._exchanges[0].received:
            # The requests before the bad one still get their answers.
            while not self._exchanges[-1].received:
                self._exchanges.pop()
            self._exchanges[-1].keep_alive = False
            self.pause_reading()
            return
        if not (self._arriving and self._arriving.answered):
            refusal = ClientExchange(self, {"method": ""}, keep_alive=False, expects=False)
            self._exchanges.appendleft(refusal)
            _respond_with_error(refusal, status, message)
        self.transport.close()

    def _check_deadline(self) -> None:
        """One timer serves every deadline: none is ever set nearer than its next tick."""
        now = self._loop.time()
        if now >= self._deadline:
            unsent, self._unsent = self._unsent, self.transport.get_write_buffer_size()
            if not (self._admitted or self._unsent):
                self._refuse(503, self._too_many())
            elif not self._unsent and self._in_head:
                self._refuse(408, "The request's headers took too long (limits.request_time).")
            elif not self._unsent or unsent == self._unsent:
                self.transport.abort()
            self._deadline = now + _KEEP_ALIVE
        pause = min(self._deadline - now, self._request_time(), _KEEP_ALIVE)
        self._timer = self._loop.call_later(pause, self._check_deadline)


def _respond_with_error(exchange: ClientExchange, status: int, message: str) -> None:
    """In OpenAI's shape, since no route has told which API the client speaks."""
    headers = [(b"content-type", b"application/json")]
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    if status == 503:
        headers.append((b"retry-after", b"1"))
        error |= {"type": "server_error", "code": "overloaded"}
    exchange.respond(status, headers, orjson.dumps({"error": error}))


def _address(address: object) -> tuple[str, int] | None:
    return (address[0], address[1]) if isinstance(address, tuple) else None
