"""How a replica's bytes are cut into documents: server-sent events, or one whole body."""

from collections.abc import Callable

from gateway.core.backend import Backend, EncodedRequest
from gateway.core.errors import ReplicaError
from gateway.core.events import Backpressure, Event, Extra, Usage
from gateway.core.sse import EventReader

_NO_OUTPUT = frozenset({Extra, Usage})


class AnswerReader:
    """Reads a text answer with its backend's decoder, and gives `take` each batch of events."""

    __slots__ = (
        "_backend",
        "_body",
        "_decode",
        "_events",
        "_max_event",
        "_status",
        "_stream",
        "_take",
        "decoder",
        "producing",
    )

    def __init__(
        self,
        backend: Backend,
        encoded: EncodedRequest,
        max_event: int,
        take: Callable[[list[Event]], Backpressure],
    ) -> None:
        self.decoder = encoded.decoder
        self.producing = False
        self._backend = backend
        self._decode = encoded.decoder.decode
        self._stream = encoded.stream
        self._max_event = max_event
        self._take = take
        self._events: EventReader | None = None
        self._body: list[bytes] = []

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status
        if self._stream and status == 200:
            content_type = headers.get(b"content-type", b"")
            if b"application/json" not in content_type and b"html" not in content_type:
                self._events = EventReader(self._max_event)

    def on_body(self, data: bytes) -> Backpressure:
        if self._events is None:
            self._body.append(data)
            return None
        events: list[Event] = []
        try:
            for document in self._events.feed(data):
                events += self._decode(document)
        except Exception:
            # What came before an error counts, as it would have in a read of its own.
            self._deliver(events)
            raise
        return self._take(events) if self.producing and events else self._deliver(events)

    def on_end(self) -> None:
        self._deliver(self._last_events() + self.decoder.finish())

    def _last_events(self) -> list[Event]:
        if self._events is not None:
            unfinished = self._events.unfinished
            return self._decode(unfinished) if unfinished else []
        body = b"".join(self._body)
        if self._status != 200:
            raise self._backend.failure(self._status, body)
        if body.startswith(b"data:"):
            # Events, under a content type that says otherwise.
            documents = EventReader(self._max_event).feed(body + b"\n\n")
            return [event for document in documents for event in self._decode(document)]
        if not body:
            raise ReplicaError("The replica's answer is empty.")
        return self._decode(body)

    def _deliver(self, events: list[Event]) -> Backpressure:
        if not events:
            return None
        self.producing = self.producing or not _NO_OUTPUT.issuperset(map(type, events))
        return self._take(events)
