"""A small HTTP/1.1 server on loopback. All of them run in one background thread."""

import asyncio
import functools
import inspect
import json
import re
import threading
import traceback
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import unquote

import httptools

from tests.support.ports import free_port, release_port

# What handlers raised. A fixture fails the test that leaves anything here.
CRASHES = []


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="replicas", daemon=True).start()
    return loop


def _run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result(30)


@dataclass
class Response:
    """`body` is bytes, or anything that can be written as JSON."""

    status: int = 200
    body: object = b""
    content_type: str = "application/json"
    headers: dict | None = None


def encode(body):
    """Bytes that were decoded with `surrogateescape` come out as they were."""
    if isinstance(body, bytes):
        return body
    text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "surrogateescape")


class Request:
    """One request, and the means to answer it piece by piece."""

    def __init__(self, method, target, headers, body, connection):
        self.method, self.target, self.headers, self.body = method, target, headers, body
        self.path = target.partition("?")[0]
        self.connection = connection
        self.head_sent = False
        self.finished = False  # The replica has done all that it meant to.
        self.disconnected = False  # The other side closed the connection before that.

    @functools.cached_property
    def json(self):
        return json.loads(self.body)

    def __repr__(self):
        return f"<{self.method} {self.target} {self.body[:300]!r}>"

    def respond(self, response):
        self.finished = True
        body = encode(response.body)
        headers = {"content-length": len(body), **(response.headers or {})}
        self.connection.write(self._head(response.status, response.content_type, headers) + body)

    def begin(self, status=200, content_type="text/event-stream"):
        if not self.head_sent:
            headers = {"transfer-encoding": "chunked"}
            self.connection.write(self._head(status, content_type, headers))

    async def write(self, data):
        self.begin()
        self.connection.write(b"%x\r\n%b\r\n" % (len(data), data))
        await self.connection.writable.wait()

    async def event(self, document):
        await self.write(b"data: " + encode(document) + b"\n\n")

    def end(self):
        self.finished = True
        self.begin()
        self.connection.write(b"0\r\n\r\n")

    def cut(self):
        """Close the connection, without the end of the body."""
        self.finished = True
        self.connection.transport.close()

    def _head(self, status, content_type, headers):
        self.head_sent = True
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"content-type: {content_type}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self._server = server
        self._parser = httptools.HttpRequestParser(self)
        self._answering = {}
        self.writable = asyncio.Event()
        self.writable.set()

    def connection_made(self, transport):
        self.transport = transport
        self._server.connections.add(self)
        self._server.accepted += 1
        if not self._server.running:
            transport.abort()

    def connection_lost(self, _):
        self._server.connections.discard(self)
        for task, request in self._answering.items():
            request.disconnected = self._server.running and not request.finished
            task.cancel()

    def pause_writing(self):
        self.writable.clear()

    def resume_writing(self):
        self.writable.set()

    def write(self, data):
        if not self.transport.is_closing():
            self.transport.write(data)

    def data_received(self, data):
        if self._server.hangs_up:
            self.transport.close()
        else:
            self._parser.feed_data(data)

    def on_message_begin(self):
        self._target, self._headers, self._body = b"", {}, bytearray()

    def on_url(self, url):
        self._target += url

    def on_header(self, name, value):
        self._headers[name.decode().lower()] = value.decode("latin-1")

    def on_body(self, body):
        self._body += body

    def on_message_complete(self):
        method = self._parser.get_method().decode()
        request = Request(method, self._target.decode(), self._headers, bytes(self._body), self)
        task = asyncio.create_task(self._answer(request))
        self._answering[task] = request
        task.add_done_callback(self._answering.pop)

    async def _answer(self, request):
        try:
            if (response := await self._server.handle(request)) is not None:
                request.respond(response)
        except Exception:
            CRASHES.append(f"{request}\n{traceback.format_exc()}")
            self.transport.abort()
        request.finished = True


class Server:
    """`with Server() as server:` listens at `server.url`. Its port is fixed from the start."""

    def __init__(self, host="127.0.0.1", port=0):
        self.host = host
        self.running = False
        self.connections = set()
        self.accepted = 0
        self.hangs_up = False  # If so, it closes at any request, as a TCP proxy without its server.
        self._routes = []
        self.port = free_port(host, port)
        self.url = f"http://{host}:{self.port}"

    def route(self, method, pattern, handler):
        """Answer a path, in place of any earlier route that matches it.

        `handler(request, *groups)` may be async. It returns a `Response`, or JSON for a 200, or
        None if it has answered through the request.
        """
        self._routes.insert(0, (method, re.compile(pattern), handler))

    def not_found(self, request):
        return Response(404, {"detail": "Not Found"})

    async def handle(self, request):
        for method, pattern, handler in self._routes:
            if method == request.method and (match := pattern.fullmatch(request.path)):
                result = handler(request, *(unquote(group or "") for group in match.groups()))
                if inspect.isawaitable(result):
                    result = await result
                is_json = result is not None and not isinstance(result, Response)
                return Response(200, result) if is_json else result
        return self.not_found(request)

    def start(self):
        if not self.running:
            self.running = True
            self._listener = _run(
                _loop().create_server(lambda: _Connection(self), self.host, self.port, backlog=4096)
            )
        return self

    def stop(self):
        """As if killed: open connections drop, and new ones are refused."""
        if self.running:
            _run(self._stop())

    def restart(self):
        self.stop()
        self.start()

    async def _stop(self):
        self.running = False
        self._listener.close()
        for connection in list(self.connections):
            connection.transport.abort()
        await asyncio.sleep(0)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        release_port(self.port, self.host)
