"""One client's request as a route sees it, and the ASGI application that runs a route for it."""

import asyncio
import logging
import math
import random
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Literal, TypeVar
from urllib.parse import parse_qsl, quote

import orjson
from starlette.types import Receive, Scope, Send

from gateway.access import Caller
from gateway.cache import USE_CACHE, CacheControl
from gateway.core.access_log import AccessLog
from gateway.core.concurrency import is_heavy, off_loop_if_heavy
from gateway.core.errors import GatewayError, InvalidRequest, Unauthorized, Unavailable, WrongMethod
from gateway.core.large_json import count_values, dump
from gateway.core.memory import HEAVY, Footprint, footprint, heavy
from gateway.core.parameters import Json
from gateway.fronts import messages, openai
from gateway.fronts.validation import decode_object
from gateway.pipeline.lifecycle import Lifecycle, Operation
from gateway.server.body import ClientLeft, declared_size, decompress, receive_body, too_large
from gateway.server.writer import WRITER, AsgiWriter, Headers, ResponseWriter
from gateway.service import Service

T = TypeVar("T")

JSON = b"application/json"
# These keep proxies in front from buffering or compressing a stream.
STREAM_HEADERS = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]

_OPTIONAL_HEADERS = frozenset(
    {b"x-request-id", b"traceparent", b"cache-control", b"anthropic-version"}
)
_REQUEST_ID = re.compile(rb"[ -~]{1,256}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}[!-~]{0,200}")
# Proxies refuse responses with large headers, and clients choose the names of dropped fields.
_MAX_DROPPED_BYTES = 2000
# A body of fewer bytes cannot be heavy, and takes less memory than its connection.
_SMALL = 4096


class HttpCall:
    """A request's headers and body, and the way to respond to it."""

    __slots__ = (
        "_error_event",
        "_receive",
        "cache_control",
        "caller",
        "footprint",
        "headers",
        "log",
        "runtime",
        "scope",
        "service",
        "size",
        "speaks_anthropic",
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
        self.footprint: Footprint | None = None  # From when its reading begins.
        self.streaming = False
        self._receive = receive
        self._error_event: Callable[[GatewayError], bytes] | None = None
        self.log = AccessLog(f"{random.getrandbits(64):016x}", route, time.monotonic())
        self.cache_control = USE_CACHE
        self.speaks_anthropic = False
        if not _OPTIONAL_HEADERS.isdisjoint(self.headers):
            self._read_optional_headers()

    def _read_optional_headers(self) -> None:
        log, headers = self.log, self.headers
        log.id = _checked(headers.get(b"x-request-id"), _REQUEST_ID) or log.id
        log.traceparent = _checked(headers.get(b"traceparent"), _TRACEPARENT)
        self.cache_control = CacheControl.parse(headers.get(b"cache-control"))
        self.speaks_anthropic = b"anthropic-version" in headers

    def path_parameter(self, name: str, default: str = "") -> str:
        value: str = self.scope["path_params"].get(name, default)
        return value

    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1"), keep_blank_values=True))

    async def body(self) -> bytes:
        """The body, inflated. From here on, a client that leaves cancels the request's task."""
        runtime, caller = self.runtime, self.caller
        config, encoding = runtime.config, self.headers.get(b"content-encoding")
        if caller.limited and self.log.route != "admin":
            declared = declared_size(self.headers)
            await caller.check(ask_all=bool(encoding) or declared is None or declared > HEAVY // 4)
        key = caller.name if len(config.keys) > 1 else ""
        self.footprint = held = Footprint(runtime.state.memory, config.limits.bytes_in_flight, key)
        footprint.set(held)
        if is_heavy():
            heavy.set(False)  # A task inherits it from the request before it on the connection.
        body, most = self.writer.whole_body(), config.server.max_body
        if (len(body) if body is not None else declared_size(self.headers) or 0) > most:
            raise too_large(most)
        if body is None:
            body = await receive_body(self._receive, held, most, config.limits.request_time)
        elif len(body) >= _SMALL:
            await held.add_bytes(len(body))
        self.writer.cancel_on_leave()
        if encoding:
            body = await decompress(body, encoding, held, most)
        self.size = len(body)
        return body

    async def json(self, diagnose: Callable[[Json], object] | None = None) -> Json:
        """The body as a JSON object. See `decode_object` for `diagnose`."""
        limits = self.runtime.config.limits
        return await self.parsed(lambda body: decode_object(body, limits, lambda it: it, diagnose))

    def decoded(self, decode: Callable[[Json], T]) -> Awaitable[T]:
        """What `decode` makes of the body's JSON."""
        return self.parsed(partial(decode_object, limits=self.runtime.config.limits, decode=decode))

    async def parsed(self, parse: Callable[[bytes], T]) -> T:
        """What `parse` makes of a body that holds JSON. For a heavy one, it runs off the loop."""
        body, limits = await self.body(), self.runtime.config.limits
        if len(body) < _SMALL or not self.footprint:
            return parse(body)
        if not is_heavy():
            await self.footprint.budget.take_turn(len(body) // 4)
        values = await off_loop_if_heavy(partial(count_values, body))
        await self.footprint.add_values(min(values, limits.json_values))
        if not is_heavy():
            await self.footprint.budget.take_turn(self.footprint.weight)
        return await off_loop_if_heavy(partial(parse, body))

    def model_name(self, given: object) -> str:
        """The name of the model. vLLM's clients leave it out, which will do where there is one."""
        if given is None and len(self.runtime.models) == 1:
            return next(iter(self.runtime.models))
        if not isinstance(given, str):
            problem = "is required" if given is None else "must be a string"
            raise InvalidRequest(f"'model' {problem}.", param="model")
        return given

    def serve(self, operation: Operation) -> Awaitable[None]:
        """Take the request through the pipeline."""
        return Lifecycle(self.runtime, operation, self.log).run(self.caller)

    def respond(
        self,
        body: bytes,
        status: int = 200,
        content_type: bytes = JSON,
        extra: Headers | None = None,
    ) -> None:
        self.log.status = status
        self.writer.respond(status, self._response_headers(content_type, extra), body)

    def respond_json(self, value: object, status: int = 200) -> None:
        self.respond(orjson.dumps(value), status)

    async def respond_large_json(self, value: object) -> None:
        """For an answer that grows with the request. It is written as the client reads it."""
        body = await off_loop_if_heavy(partial(dump, value))
        if isinstance(body, bytes):
            return self.respond(body)
        self.start_stream(JSON, [(b"content-length", b"%d" % len(body))], None)
        for portion in body.portions():
            backpressure = self.writer.write(portion)
            await (asyncio.wait([backpressure]) if backpressure else asyncio.sleep(0))
        return self.writer.end()

    def start_stream(
        self,
        content_type: bytes,
        extra: Headers | None,
        error_event: Callable[[GatewayError], bytes] | None,
    ) -> None:
        """Go on with `writer`. A failure from now on is an `error_event`, or a cut connection."""
        self.streaming, self._error_event, self.log.status = True, error_event, 200
        self.writer.start(200, self._response_headers(content_type, extra))

    def fail(self, error: GatewayError, error_body: Callable[[GatewayError], Json]) -> None:
        self.log.error = error
        if self._error_event:
            self.writer.end(self._error_event(error))
        elif self.streaming:
            self.writer.cut()
        else:
            self.respond(orjson.dumps(error_body(error)), error.status, JSON, _advice(error))

    def _response_headers(self, content_type: bytes, extra: Headers | None) -> Headers:
        log, generation = self.log, self.log.generation
        headers = [(b"content-type", content_type), (b"x-request-id", log.id.encode())]
        if self.speaks_anthropic:
            headers.append((b"request-id", log.id.encode()))
        if log.model:
            headers.append((b"x-gateway-cache", log.cache.encode()))
        if generation and generation.backend:
            headers.append((b"x-gateway-backend", _own_name(generation.backend)))
        if generation and generation.fallback:
            headers.append((b"x-gateway-fallback", _own_name(generation.fallback)))
        if dropped := log.all_dropped:
            headers.append((b"x-gateway-dropped", _field_names(dropped)))
        return headers + extra if extra else headers


def _checked(value: bytes | None, pattern: re.Pattern[bytes]) -> str | None:
    return value.decode().strip() if value and pattern.fullmatch(value) else None


def _advice(error: GatewayError) -> Headers:
    if isinstance(error, Unauthorized):
        return [(b"www-authenticate", b"Bearer")]
    if isinstance(error, WrongMethod):
        return [(b"allow", ", ".join(error.allowed).encode())]
    if error.retry_after is not None or error.status in (429, 503):
        return [(b"retry-after", b"%d" % max(math.ceil(error.retry_after or 0), 1))]
    return []


@lru_cache(maxsize=1024)
def _own_name(name: str) -> bytes:
    return quote(name, safe="/:@[]()#= ").strip().encode()


def _field_names(names: tuple[str, ...]) -> bytes:
    listed = ", ".join(
        quote(name[:100], safe="[]") or '""' for name in names[:_MAX_DROPPED_BYTES]
    ).encode()
    if len(listed) <= _MAX_DROPPED_BYTES:
        return listed
    return listed[:_MAX_DROPPED_BYTES].rpartition(b", ")[0] + b", ..."


logger = logging.getLogger(__name__)

# Routes that belong to no one API.
_SHARED = ("models", "unknown")
POST, GET = ("POST",), ("GET", "HEAD")
CLIENT_LEFT = 499


@dataclass(frozen=True, slots=True)
class Route:
    """Some paths, and what serves them."""

    name: str  # In logs, metrics and spans.
    paths: tuple[str, ...]  # In Starlette's notation.
    handler: Callable[[HttpCall], Awaitable[None]]
    methods: tuple[str, ...] = POST  # Any, if empty.
    error_body: Callable[[GatewayError], Json] = openai.error_body
    needs: Literal["nothing", "key", "admin"] = "key"
    observed: bool = True


def with_and_without_v1(path: str) -> tuple[str, str]:
    """Both forms of a path, since base URLs are written with and without `/v1`."""
    return f"/v1{path}", path


class RouteApp:
    """A route as an ASGI application."""

    def __init__(self, route: Route, service: Service) -> None:
        self._route = route
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, service = self._route, self._service
        writer = scope.get(WRITER) or AsgiWriter(receive, send)
        call = HttpCall(service, route.name, scope, receive, writer)
        log = call.log
        if route.observed:
            service.observer.started(log)
        try:
            self._let_in(call)
            await route.handler(call)
        except GatewayError as error:
            call.fail(_without_frames(error), self._error_shape(call))
        except ClientLeft:
            log.status = CLIENT_LEFT
        except asyncio.CancelledError:
            if not writer.left:
                call.fail(Unavailable("The gateway is shutting down."), route.error_body)
                raise
            log.status = CLIENT_LEFT
        except Exception:
            logger.exception("The request %s failed unexpectedly.", log.id)
            message = f"The gateway failed unexpectedly. Its log tells why, under {log.id}."
            call.fail(GatewayError(message), route.error_body)
        finally:
            if call.footprint:
                call.footprint.release()
            log.ended = time.monotonic()
            if route.observed:
                service.observer.finished(log)
            if type(writer) is AsgiWriter:
                await writer.close()

    def _error_shape(self, call: HttpCall) -> Callable[[GatewayError], Json]:
        if self._route.name in _SHARED and call.speaks_anthropic:
            return messages.FRONT.error_body
        return self._route.error_body

    def _let_in(self, call: HttpCall) -> None:
        route, access = self._route, call.runtime.access
        if route.needs != "nothing":
            call.caller = access.identify(call.headers)
            call.log.key = call.caller.name
        if route.needs == "admin":
            client = call.scope.get("client")
            access.require_admin(call.headers, client[0] if client else None)
        if route.methods and call.scope["method"] not in route.methods:
            raise WrongMethod(call.scope["method"], route.methods)


def _without_frames(error: GatewayError) -> GatewayError:
    """The access log keeps the error, and its frames would keep the whole request alive."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
