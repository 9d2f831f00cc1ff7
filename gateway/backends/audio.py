"""What the gateway reads of a replica's transcript or speech."""

from typing import Protocol

import orjson

from gateway.backends.documents import WRONG_SHAPE, integer
from gateway.core.errors import ReplicaError
from gateway.core.events import Backpressure, Usage
from gateway.core.http import HttpResponse

EVENTS = b"text/event-stream"
_WHOLE = (b"application/json", b"text/plain")
_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_TOKEN_NAMES = (("input_tokens", "output_tokens"), ("prompt_tokens", "completion_tokens"))


class AudioSink(Protocol):
    """Where the answer goes. It takes one `whole`; or a `start`, any `write`s, and an `end`."""

    def whole(self, headers: dict[bytes, bytes], body: bytes) -> None: ...

    def start(self, headers: dict[bytes, bytes]) -> None: ...

    def write(self, data: bytes) -> Backpressure: ...

    def end(self, data: bytes) -> None: ...


class AudioReader(HttpResponse):
    """Passes on sound and events as they come.

    An error or a whole transcript is kept to the end, so that another replica can be tried.
    """

    def __init__(self, sink: AudioSink, max_answer: int, max_event: int) -> None:
        super().__init__(max_answer)
        self.producing = False  # Whether the sink has had anything.
        self.size = 0  # Of the text in the answer.
        self.usage: Usage | None = None
        self._sink = sink
        self._max_event = max_event

    def on_body(self, data: bytes) -> Backpressure:
        super().on_body(data)
        content_type = self.headers.get(b"content-type", b"")
        if self.status != 200 or content_type.startswith(_WHOLE):
            return None
        if content_type.startswith(EVENTS):
            data = self._events()
        else:
            self.body.clear()
        if not data:
            return None
        if not self.producing:
            self.producing = True
            self._sink.start(self.headers)
        self.size += len(data)
        return self._sink.write(data)

    def on_end(self) -> None:
        pass

    def finish(self) -> None:
        """Give the sink the rest of an answer with status 200."""
        self.size += len(self.body)
        if self.producing:
            self._sink.end(bytes(self.body))
        else:
            self.usage = _reported_usage(self.body)
            self._sink.whole(self.headers, bytes(self.body))

    def _events(self) -> bytes:
        """Only whole ones are passed on, so that an error event can follow any of them."""
        events = _whole_events(self.body)
        if len(self.body) > self._max_event:
            raise ReplicaError(
                f"An event is larger than {self._max_event} bytes (limits.max_event)."
            )
        for line in events.splitlines() if b'"usage"' in events else ():
            self.usage = _reported_usage(line.removeprefix(b"data:")) or self.usage
        return events


def _reported_usage(document: bytes | bytearray) -> Usage | None:
    """The tokens in a JSON answer or event. Many servers report seconds, or nothing."""
    if b'"usage"' not in document:
        return None
    for taken, given in _TOKEN_NAMES:
        try:
            usage = orjson.loads(document)["usage"]
            return Usage(integer(usage[taken]), integer(usage.get(given) or 0))
        except WRONG_SHAPE:
            continue
    return None


def _whole_events(received: bytearray) -> bytes:
    """Take the server-sent events that are complete out of `received`."""
    ends = (received.rfind(gap) + len(gap) for gap in _BLANK_LINES if gap in received)
    end = max(ends, default=0)
    events = bytes(received[:end])
    del received[:end]
    return events
