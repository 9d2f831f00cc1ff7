"""Where and how to connect: an endpoint made ready for the wire, its TLS, and idle connections."""

import asyncio
import re
import ssl
from functools import cached_property
from time import monotonic
from typing import Generic, Protocol, TypeVar
from urllib.parse import quote, urlsplit

from gateway.config.schema import TlsConfig
from gateway.config.values import HEADER_NAME, HEADER_VALUE, RESERVED_HEADERS
from gateway.core.errors import InvalidRequest, ReplicaUnreachable
from gateway.core.http import Body, Endpoint, HttpRequest, Pieces

_SAFE = "/%:@!$&'()*+,;="
_METHOD_AND_PATH = re.compile(r'[A-Z]+ (?:/[!"$-~]*)?')

# Together under the 5 s after which uvicorn and llama.cpp close an idle connection themselves.
_IDLE_TIME = 3.0
_SWEEP_INTERVAL = 1.0


class Target:
    """An endpoint's host, port and fixed headers, parsed and checked once."""

    __slots__ = (
        "_beginning",
        "_block",
        "_last_kind",
        "_prefix",
        "_query",
        "_taken",
        "endpoint",
        "headers",
        "host",
        "port",
        "tls",
    )

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        try:
            url = urlsplit(endpoint.url)
            self.tls = url.scheme == "https"
            self.host = (url.hostname or "").encode("idna").decode()
            self.port = url.port or (443 if self.tls else 80)
            self._prefix = quote(url.path, safe=_SAFE)
            self._query = quote(endpoint.query, safe=f"{_SAFE}?")
        except ValueError:
            raise ReplicaUnreachable("The replica's URL is not valid.") from None
        self.headers = {
            "host": bracketed(self.host) + (f":{url.port}" if url.port else ""),
            "user-agent": "inference-gateway",
            "accept-encoding": "identity",
        }
        for name, value in endpoint.headers:
            if name.lower() not in RESERVED_HEADERS:
                self.headers[name.lower()] = _checked(name, value)
        self._last_kind: tuple[str, str, str, bool] | None = None
        self._taken = RESERVED_HEADERS.union(self.headers)
        self._block = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())

    def own_headers(self, request: HttpRequest) -> list[tuple[str, str]]:
        """The headers that the request adds. Refuses whatever could break out of its line."""
        if not _METHOD_AND_PATH.fullmatch(f"{request.method} {request.path}"):
            raise InvalidRequest("The path for the replica holds characters that HTTP forbids.")
        headers = []
        if request.body or request.method != "GET":
            headers.append(("content-type", _checked("content-type", request.content_type)))
            headers.append(("content-length", str(len(request.body))))
        for name, value in request.headers:
            if name.lower() not in self._taken:
                headers.append((name, _checked(name, value)))
        return headers

    def path(self, request: HttpRequest) -> str:
        """The request's path, between the endpoint's own path and its query."""
        path = self._prefix + request.path or "/"
        return f"{path}{'&' if '?' in path else '?'}{self._query}" if self._query else path

    def encode(self, request: HttpRequest) -> Body:
        """The request as HTTP/1.1."""
        # Nearly all requests to a replica begin alike, so the last beginning is kept.
        kind = request.method, request.path, request.content_type, not request.body
        if kind != self._last_kind:
            bare = HttpRequest(request.method, request.path, request.body, request.content_type)
            # The length, if there is one, is the last of these, and is written anew each time.
            lines = [f"{name}: {value}\r\n" for name, value in self.own_headers(bare)[:-1]]
            self._beginning = "".join(
                (f"{request.method} {self.path(request)} HTTP/1.1\r\n", self._block, *lines)
            )
            self._last_kind = kind
        head = self._beginning
        if request.body or request.method != "GET":
            head += f"content-length: {len(request.body)}\r\n"
        for name, value in request.headers:
            if name.lower() not in self._taken:
                head += f"{name}: {_checked(name, value)}\r\n"
        if isinstance(request.body, Pieces):
            return Pieces([head.encode("latin-1"), b"\r\n", *request.body.pieces])
        return b"%b\r\n%b" % (head.encode("latin-1"), request.body)


def bracketed(host: str) -> str:
    """The host as a URL writes it: an IPv6 address goes in brackets."""
    return f"[{host}]" if ":" in host else host


def _checked(name: str, value: str) -> str:
    if not HEADER_NAME.fullmatch(name):
        raise InvalidRequest("The name of a header holds characters that HTTP forbids.")
    if not HEADER_VALUE.fullmatch(value):
        raise InvalidRequest(f"The header {name} holds characters that HTTP forbids.")
    return value.strip(" \t")


class Tls:
    """Whom to trust over TLS, and the client certificate to present."""

    def __init__(self, config: TlsConfig) -> None:
        self._config = config

    @cached_property
    def context(self) -> ssl.SSLContext:
        """The TLS context. It is built on first use: the system's certificates are slow to read."""
        config, context = self._config, ssl.create_default_context()
        context.set_alpn_protocols(["http/1.1"])
        if config.ca_file:
            try:
                context.load_verify_locations(config.ca_file)
            except OSError:
                raise ReplicaUnreachable("No certificate can be read from tls.ca_file.") from None
        if config.cert_file:
            try:
                context.load_cert_chain(config.cert_file, config.key_file, password="")
            except OSError:
                raise ReplicaUnreachable(
                    "No certificate with its key can be read from tls.cert_file and tls.key_file."
                ) from None
        return context


class Closable(Protocol):
    """A connection of either transport."""

    def close(self) -> None:
        """Close it without waiting."""


C = TypeVar("C", bound=Closable)


class ConnectionPool(Generic[C]):
    """Idle connections, and each endpoint's `Target`.

    One timer serves all of it, and stops when there is nothing left to forget.
    """

    def __init__(self) -> None:
        self._targets: dict[Endpoint, Target] = {}
        # For each endpoint, its connections and since when they have been idle, oldest first.
        self._idle: dict[Endpoint, dict[C, float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def target(self, endpoint: Endpoint) -> Target:
        """The endpoint's `Target`, made on first use."""
        target = self._targets.get(endpoint)
        if target is None:
            target = Target(endpoint)
            if not self._closed:
                self._targets[endpoint] = target
                self._sweep_later()
        return target

    def take(self, endpoint: Endpoint) -> C | None:
        """An idle connection: the one used last, so that those left from a burst can expire."""
        idle = self._idle.get(endpoint)
        return idle.popitem()[0] if idle else None

    def put(self, endpoint: Endpoint, connection: C) -> None:
        """Keep a connection for a later request."""
        if self._closed:
            connection.close()
        elif endpoint in self._idle:
            self._idle[endpoint][connection] = monotonic()
        else:
            self._idle[endpoint] = {connection: monotonic()}
            self._sweep_later()

    def discard(self, endpoint: Endpoint, connection: C) -> None:
        """Forget an idle connection that has closed."""
        if idle := self._idle.get(endpoint):
            idle.pop(connection, None)

    def close(self) -> None:
        """Close the idle connections, and keep no more."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self._forget(idle_before=float("inf"))

    def _sweep_later(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SWEEP_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self._forget(idle_before=monotonic() - _IDLE_TIME)
        if self._idle:
            self._sweep_later()

    def _forget(self, idle_before: float) -> None:
        for idle in self._idle.values():
            for connection in [each for each, since in idle.items() if since < idle_before]:
                del idle[connection]
                connection.close()
        self._idle = {endpoint: idle for endpoint, idle in self._idle.items() if idle}
        self._targets = {key: target for key, target in self._targets.items() if key in self._idle}
