"""The two sinks that take an answer's events to the client."""

import asyncio
import time

from gateway.core.events import Backpressure, Event, Finish, Usage
from gateway.core.reply import collect
from gateway.fronts.base import Encoder
from gateway.routes.call import HttpCall

_EVENT_STREAM = b"text/event-stream; charset=utf-8"
# These keep proxies in front from buffering or compressing the stream.
STREAM_HEADERS = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]


class WholeAnswer:
    __slots__ = ("_call", "_encoder", "_events")

    def __init__(self, call: HttpCall, encoder: Encoder) -> None:
        self._call = call
        self._encoder = encoder
        self._events: list[Event] = []

    @property
    def pieces(self) -> int:
        return len(self._events)

    def write(self, events: list[Event]) -> Backpressure:
        self._events += events
        return None

    def finish(self) -> None:
        reply, record = collect(self._events), self._call.record
        record.usage = reply.usage
        for event in self._events:
            if type(event) is Finish:
                record.finish_reason = event.reason
        self._call.respond(self._encoder.whole(reply))

    def close(self) -> None:
        self._events = []


class StreamedAnswer:
    """Nothing is sent before the first events or heartbeat, so errors until then are statuses."""

    __slots__ = ("_call", "_encoder", "_interval", "_last_write", "_record", "_timer", "pieces")

    def __init__(self, call: HttpCall, encoder: Encoder) -> None:
        self.pieces = 0
        self._call = call
        self._record = call.record
        self._encoder = encoder
        self._interval = call.runtime.config.server.heartbeat
        self._last_write = call.record.started
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._on_timer)

    def write(self, events: list[Event]) -> Backpressure:
        record = self._record
        if not record.first_token:
            record.first_token = time.monotonic()
        for event in events:
            if type(event) is Finish:
                record.finish_reason = event.reason
            elif type(event) is Usage:
                record.usage = event
        self.pieces += len(events)
        data = self._encoder.feed(events)
        return self._send(data) if data else None

    def finish(self) -> None:
        self._start()
        self._call.writer.end(self._encoder.finish())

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
            # A queued request may still end as a 429, which a client can act on.
            if self._call.streaming or not self._record.queued_now:
                self._send(self._encoder.heartbeat())
            else:
                pause = min(pause, 1.0)
        self._timer = asyncio.get_running_loop().call_later(pause, self._on_timer)
