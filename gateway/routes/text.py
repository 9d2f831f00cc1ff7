"""The routes that generate text, in every front's API."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.cache import CacheControl
from gateway.config.schema import Limits
from gateway.core.events import Backpressure, Event, Finish, Sink, Usage, collect
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts import Encoder, Front, chat, completions, messages
from gateway.pipeline.text import TextOperation
from gateway.routes.models import for_one_model, implied_name
from gateway.routes.route import STREAM_HEADERS, HttpCall, Route, with_and_without_v1

_EVENT_STREAM = b"text/event-stream; charset=utf-8"


async def _generate(front: Front, call: HttpCall) -> None:
    request, encoder = await call.decoded(front.decode)
    request.size = call.size
    await generate(call, request, encoder)


async def generate(
    call: HttpCall,
    request: TextRequest,
    encoder: Encoder,
    before_ending: Callable[[bytes], Awaitable[bytes]] | None = None,
    operation: Callable[[TextRequest, Limits, Sink, CacheControl], TextOperation] = TextOperation,
) -> None:
    """Answer a request. `before_ending` gets the answer's last bytes, and may replace them."""
    call.log.stream, call.log.dropped = request.stream, request.dropped
    sink = StreamedAnswer(call, encoder) if request.stream else WholeAnswer(call, encoder)
    try:
        await call.serve(operation(request, call.runtime.config.limits, sink, call.cache_control))
        if before_ending is None:
            return sink.finish()
        ending = sink.encoded()
    finally:
        sink.close()  # No heartbeat may come between the last events.
    return sink.finish(await before_ending(ending))


class WholeAnswer:
    """A sink that collects the events, and responds once."""

    __slots__ = ("_call", "_encoder", "_events")

    def __init__(self, call: HttpCall, encoder: Encoder) -> None:
        self._call = call
        self._encoder = encoder
        self._events: list[Event] = []

    def write(self, events: list[Event]) -> Backpressure:
        self._events += events
        return None

    def finish(self, encoded: bytes | None = None) -> None:
        self._call.respond(encoded or self.encoded())

    def encoded(self) -> bytes:
        """The body of the response."""
        reply, log = collect(self._events), self._call.log
        log.usage = reply.usage
        for event in self._events:
            if type(event) is Finish:
                log.finish_reason = event.reason
        return self._encoder.whole(reply)

    def close(self) -> None:
        self._events = []


class StreamedAnswer:
    """A sink that writes server-sent events.

    Nothing is sent before the first events or heartbeat, so errors until then are statuses.
    """

    __slots__ = ("_call", "_encoder", "_interval", "_last_write", "_log", "_timer")

    def __init__(self, call: HttpCall, encoder: Encoder) -> None:
        self._call = call
        self._log = call.log
        self._encoder = encoder
        self._interval = call.runtime.config.server.heartbeat
        self._last_write = call.log.started
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._on_timer)

    def write(self, events: list[Event]) -> Backpressure:
        log = self._log
        if not log.first_token:
            log.first_token = time.monotonic()
        for event in events:
            if type(event) is Finish:
                log.finish_reason = event.reason
            elif type(event) is Usage:
                log.usage = event
        data = self._encoder.feed(events)
        return self._send(data) if data else None

    def encoded(self) -> bytes:
        """The stream's last events."""
        return self._encoder.finish()

    def finish(self, encoded: bytes | None = None) -> None:
        self._start()
        self._call.writer.end(encoded or self.encoded())

    def close(self) -> None:
        self._timer.cancel()

    def _start(self) -> None:
        if not self._call.streaming:
            self._call.start_stream(_EVENT_STREAM, STREAM_HEADERS, self._encoder.fail)

    def _send(self, data: bytes) -> Backpressure:
        call = self._call
        if not call.streaming:
            self._start()
        self._last_write = time.monotonic()
        return call.writer.write(data)

    def _on_timer(self) -> None:
        pause = self._last_write + self._interval - time.monotonic()
        if pause <= 0:
            pause = self._interval
            # Until a replica has it, it may still end as a 429, which a client can act on.
            if self._call.streaming or self._log.is_placed:
                self._send(self._encoder.heartbeat())
            else:
                pause = min(pause, 1.0)
        self._timer = asyncio.get_running_loop().call_later(pause, self._on_timer)


async def _complete_in_path(call: HttpCall) -> None:
    def decode(body: Json) -> tuple[TextRequest, Encoder]:
        return completions.FRONT.decode(body | {"model": implied_name(call, body.get("model"))})

    await _generate(Front(decode, completions.FRONT.error_body), call)


def _route(name: str, path: str, front: Front) -> Route:
    handler = partial(_generate, front)
    return Route(name, with_and_without_v1(path), handler, error_body=front.error_body)


ROUTES = (
    _route("chat", "/chat/completions", chat.FRONT),
    _route("completions", "/completions", completions.FRONT),
    Route("completions", for_one_model("/completions"), _complete_in_path),
    _route("messages", "/messages", messages.FRONT),
)
