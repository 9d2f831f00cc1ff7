"""One client's request, as a route sees it."""

import math
import random
import re
import time
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import parse_qsl, quote

import orjson
from starlette.types import Receive, Scope

from gateway.access import Caller
from gateway.cache import CacheControl
from gateway.core.errors import GatewayError, Unauthorized, WrongMethod
from gateway.core.parameters import Json
from gateway.core.record import Record
from gateway.fronts.parsing import parse_object
from gateway.service import Service
from gateway.web.body import decompress, receive_body, too_large
from gateway.web.writer import Headers, ResponseWriter

JSON = b"application/json"

_REQUEST_ID = re.compile(rb"[ -~]{1,256}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}[!-~]{0,200}")
# Proxies refuse responses with large headers, and clients choose the names of dropped fields.
_MAX_DROPPED_BYTES = 2000


class HttpCall:
    __slots__ = (
        "_error_event",
        "_receive",
        "caller",
        "headers",
        "record",
        "runtime",
        "scope",
        "service",
        "size",
        "streaming",
        "writer",
    )

    caller: Caller

    def __init__(
        self, service: Service, route: str, scope: Scope, receive: Receive, writer: ResponseWriter
    ) -> None:
        self.service = service
        self.runtime = service.runtime  # The same throughout, whatever is reloaded meanwhile.
        self.scope = scope
        self.writer = writer
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.size = 0  # Of the body, once it is read.
        self.streaming = False
        self._receive = receive
        self._error_event: Callable[[GatewayError], bytes] | None = None
        request_id = _checked(self.headers.get(b"x-request-id"), _REQUEST_ID)
        self.record = Record(
            request_id or f"{random.getrandbits(64):016x}",
            route,
            time.monotonic(),
            _checked(self.headers.get(b"traceparent"), _TRACEPARENT),
        )

    @property
    def cache_control(self) -> CacheControl:
        return CacheControl.parse(self.headers.get(b"cache-control"))

    @property
    def speaks_anthropic(self) -> bool:
        return b"anthropic-version" in self.headers

    def path_parameter(self, name: str, default: str = "") -> str:
        value: str = self.scope["path_params"].get(name, default)
        return value

    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1"), keep_blank_values=True))

    async def body(self) -> bytes:
        """From here on, a client that leaves cancels the request's task."""
        config = self.runtime.config
        limit = config.server.max_body
        body = self.writer.whole_body()
        if body is None:
            body = await receive_body(
                self._receive, self.headers, limit, config.limits.request_time
            )
        elif len(body) > limit:
            raise too_large(limit)
        if encoding := self.headers.get(b"content-encoding"):
            body = await decompress(body, encoding, limit)
        self.size = len(body)
        self.writer.cancel_on_leave()
        return body

    async def json(self) -> Json:
        return parse_object(await self.body(), self.runtime.config.limits)

    def respond(
        self,
        body: bytes,
        status: int = 200,
        content_type: bytes = JSON,
        extra: Headers | None = None,
    ) -> None:
        self.record.status = status
        self.writer.respond(status, self._response_headers(content_type, extra), body)

    def respond_json(self, value: object, status: int = 200) -> None:
        self.respond(orjson.dumps(value), status)

    def start_stream(
        self,
        content_type: bytes,
        extra: Headers | None,
        error_event: Callable[[GatewayError], bytes] | None,
    ) -> None:
        """Go on with `writer`. A failure from now on is an `error_event`, or a cut connection."""
        self.streaming, self._error_event, self.record.status = True, error_event, 200
        self.writer.start(200, self._response_headers(content_type, extra))

    def fail(self, error: GatewayError, error_body: Callable[[GatewayError], Json]) -> None:
        self.record.error = error
        if self._error_event:
            self.writer.end(self._error_event(error))
        elif self.streaming:
            self.writer.cut()
        else:
            self.respond(orjson.dumps(error_body(error)), error.status, JSON, _advice(error))

    def _response_headers(self, content_type: bytes, extra: Headers | None) -> Headers:
        record = self.record
        headers = [(b"content-type", content_type), (b"x-request-id", record.id.encode())]
        if self.speaks_anthropic:
            headers.append((b"request-id", record.id.encode()))
        if record.model:
            headers.append((b"x-gateway-cache", record.cache.encode()))
        if record.backend:
            headers.append((b"x-gateway-backend", _own_name(record.backend)))
        if record.fallback:
            headers.append((b"x-gateway-fallback", _own_name(record.fallback)))
        if record.dropped:
            headers.append((b"x-gateway-dropped", _field_names(record.dropped)))
        return headers + extra if extra else headers


def _checked(value: bytes | None, pattern: re.Pattern[bytes]) -> str | None:
    return value.decode().strip() if value and pattern.fullmatch(value) else None


def _advice(error: GatewayError) -> Headers:
    if isinstance(error, Unauthorized):
        return [(b"www-authenticate", b"Bearer")]
    if isinstance(error, WrongMethod):
        return [(b"allow", ", ".join(error.allowed).encode())]
    if error.retry_after is not None or error.status == 429:
        return [(b"retry-after", b"%d" % max(math.ceil(error.retry_after or 0), 1))]
    return []


@lru_cache(maxsize=1024)
def _own_name(name: str) -> bytes:
    return quote(name, safe="/:@[]()#= ").strip().encode()


def _field_names(names: tuple[str, ...]) -> bytes:
    listed = ", ".join(quote(name[:100], safe="[]") or '""' for name in names).encode()
    if len(listed) <= _MAX_DROPPED_BYTES:
        return listed
    return listed[:_MAX_DROPPED_BYTES].rpartition(b", ")[0] + b", ..."
