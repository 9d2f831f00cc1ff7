"""The same transport over httpx, which can go through the proxy that the environment names."""

import asyncio
import errno
import ssl
import urllib.request
from collections.abc import AsyncIterator, Coroutine
from operator import attrgetter
from typing import Any, cast

import httpx

from gateway.core.errors import GatewayError, ReplicaUnreachable
from gateway.core.http import Endpoint, Exchange, HttpRequest, Pieces, Receiver, ReplicaDeadline
from gateway.transport.exchange import (
    ReplicaExchange,
    closed_early,
    compressed,
    headers_too_large,
    not_http,
    unreachable,
)
from gateway.transport.native import add_header, is_compressed
from gateway.transport.target import ConnectionPool, Target, Tls, bracketed

_HTTPX_MAX_HEADERS = 100 * 2**10  # Fixed in httpcore.


class _Tasks:
    """Running tasks. They are kept here because the loop holds them only weakly."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return task


class _Line:
    """An httpx transport that is given one request at a time, and so holds one connection.

    Shared, its pool would scan every connection for every request, keep those of cancelled
    requests, and close idle ones only when the next request comes.
    """

    def __init__(self, context: ssl.SSLContext, proxy: httpx.Proxy | None, closing: _Tasks) -> None:
        self._http = httpx.AsyncHTTPTransport(verify=context, proxy=proxy)
        self._proxied = proxy is not None
        self._closing = closing
        self._socket: Any = None
        self.reused = False
        self.connected = False

    async def request(self, target: Target, request: HttpRequest) -> httpx.Response:
        endpoint = target.endpoint
        headers = [*target.headers.items(), *target.own_headers(request)]
        # A proxy looks the name up for itself.
        host = target.host if self._proxied else endpoint.address or target.host
        origin = f"{'https' if target.tls else 'http'}://{bracketed(host)}:{target.port}"
        extensions: dict[str, Any] = {"trace": self._trace}
        if not self._proxied:
            extensions["sni_hostname"] = target.host
        self.reused, self.connected = True, False
        outgoing = httpx.Request(
            request.method,
            origin + target.path(request),
            headers=[(name.encode(), value.encode("latin-1")) for name, value in headers],
            content=request.body if isinstance(request.body, bytes) else _streamed(request.body),
            extensions=extensions,
        )
        try:
            async with ReplicaDeadline(endpoint.connect_timeout) as self._deadline:
                return await self._http.handle_async_request(outgoing)
        except AttributeError as error:
            if self.connected or self._socket is None:
                raise
            # uvloop has no socket for a connection that was reset as it opened. anyio expects one.
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset") from error

    def close(self) -> None:
        self._closing.start(self._close())

    async def _close(self) -> None:
        await self._http.aclose()
        if self._socket is not None:
            # httpx leaves it open when it is cancelled during the TLS handshake.
            await self._socket.aclose()

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            self.reused = False
            self._socket = details["return_value"]
        elif event.endswith("send_request_headers.started"):
            self.connected = details["request"].method != b"CONNECT"
            if self.connected:
                self._deadline.lift()


class StockTransport:
    """The `Transport` over httpx. Each request runs in a task of its own."""

    def __init__(self, tls: Tls, max_headers: int) -> None:
        self._tls = tls
        self._max_headers = max_headers
        self._pool: ConnectionPool[_Line] = ConnectionPool()
        self._exchanges = _Tasks()
        self._closing = _Tasks()
        # Given no context, httpx would read its certificates even for plain HTTP.
        self._no_trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def send(self, endpoint: Endpoint, request: HttpRequest, receiver: Receiver) -> Exchange:
        """Start a request, through a proxy if the environment names one."""
        exchange = ReplicaExchange(receiver)
        exchange.hang_up = self._exchanges.start(self._run(endpoint, request, exchange)).cancel
        return exchange

    async def close(self) -> None:
        """Close the idle connections. Exchanges under way go on."""
        self._pool.close()
        await asyncio.gather(*self._closing.running)

    async def _run(
        self, endpoint: Endpoint, request: HttpRequest, exchange: ReplicaExchange
    ) -> None:
        try:
            target = self._pool.target(endpoint)
            line = self._pool.take(endpoint) or self._open(target)
            while not await self._attempt(line, target, request, exchange):
                exchange.resent = True
                line = self._open(target)
        except Exception as error:
            exchange.finish(error)
        else:
            exchange.finish()

    async def _attempt(
        self, line: _Line, target: Target, request: HttpRequest, exchange: ReplicaExchange
    ) -> bool:
        """False if the line was stale, which a new one never is."""
        response = None
        reusable = False
        try:
            response = await line.request(target, request)
            reusable = await self._deliver(response, exchange)
        except (httpx.TransportError, httpx.InvalidURL, OSError) as error:
            if not line.connected:
                raise _unreachable(error, target.endpoint) from None
            if response is None and line.reused and _is_disconnect(error):
                return False
            raise self._broken(error, response is not None) from None
        finally:
            if reusable:
                self._pool.put(target.endpoint, line)
            else:
                line.close()
        return True

    async def _deliver(self, response: httpx.Response, exchange: ReplicaExchange) -> bool:
        """Whether the response was read to its end, and nothing came after it."""
        # Names and values, their `: ` and line ends, and the status line and the blank one.
        size = sum(len(name) + len(value) + 4 for name, value in response.headers.raw)
        if size + len(response.reason_phrase) + 17 > self._max_headers:
            raise headers_too_large(self._max_headers)
        if response.status_code < 200:
            raise not_http()
        headers: dict[bytes, bytes] = {}
        for name, value in response.headers.raw:
            add_header(headers, name, value)
        if is_compressed(headers):
            raise compressed()
        exchange.deliver((response.status_code, headers), b"")
        async for data in cast(httpx.AsyncByteStream, response.stream):
            if backpressure := exchange.deliver(None, data):
                # Awaited directly, it would be cancelled with this task.
                await asyncio.wait([backpressure])
            if exchange.receiver is None:
                return False
        await response.aclose()
        return not _has_surplus(response)

    def _broken(self, error: Exception, answer_began: bool) -> GatewayError:
        if _is_disconnect(error):
            return closed_early(answer_began, error)
        if "buffer too long" in str(error):
            return headers_too_large(min(self._max_headers, _HTTPX_MAX_HEADERS))
        return compressed() if "Transfer-Encoding" in str(error) else not_http()

    def _open(self, target: Target) -> _Line:
        context = self._tls.context if target.tls else self._no_trust
        try:
            return _Line(context, self._proxy(target), self._closing)
        except (ValueError, ImportError, httpx.InvalidURL):
            raise ReplicaUnreachable(
                "HTTP_PROXY, HTTPS_PROXY or ALL_PROXY is not an http or https URL."
            ) from None

    def _proxy(self, target: Target) -> httpx.Proxy | None:
        proxies = urllib.request.getproxies()
        url = proxies.get("https" if target.tls else "http") or proxies.get("all")
        names = (target.host, f"{bracketed(target.host)}:{target.port}")
        if not url or any(urllib.request.proxy_bypass(name) for name in names):
            return None
        context = self._tls.context if url.startswith("https://") else None
        return httpx.Proxy(url if "://" in url else f"http://{url}", ssl_context=context)


async def _streamed(body: Pieces) -> AsyncIterator[bytes]:
    for portion in body.portions():
        yield portion


def _has_surplus(response: httpx.Response) -> bool:
    """httpx keeps the bytes or the close that follow an answer, for the next request to read.

    It has no public way to ask. Where its insides have changed, no connection is used twice.
    """
    try:
        parser = attrgetter("_httpcore_stream._stream._connection._h11_state")(response.stream)
    except AttributeError:
        return True
    surplus, closed = parser.trailing_data
    return bool(surplus or closed)


def _is_disconnect(error: Exception) -> bool:
    """httpx raises one class for a cut answer and for a malformed one."""
    if isinstance(error, httpx.RemoteProtocolError):
        return str(error).startswith(("Server disconnected", "peer "))
    return True


def _unreachable(error: Exception, endpoint: Endpoint) -> ReplicaUnreachable:
    if isinstance(error, httpx.ProxyError):
        return ReplicaUnreachable(f"The proxy would not connect to the replica: {error}.")
    return unreachable(error, endpoint.connect_timeout)
