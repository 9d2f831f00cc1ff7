"""From a replica's bytes to JSON documents: server-sent events, or one whole body."""

import json
import re
from collections.abc import Callable
from typing import Any

import orjson

from gateway.core.backend import Backend, EncodedRequest
from gateway.core.errors import ReplicaError
from gateway.core.events import LOWEST_LOGPROB, Backpressure, Event, Extra, Text, Usage
from gateway.core.parameters import Json
from gateway.core.redaction import shorten
from gateway.core.sse import EventReader

# What reading a document of the wrong shape raises.
WRONG_SHAPE = (LookupError, TypeError, AttributeError, ValueError)

_CONSTANTS = {"-Infinity": LOWEST_LOGPROB, "Infinity": -LOWEST_LOGPROB, "NaN": None}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_TEXT = re.compile(rb'[{,] ?"(?:content|text)": ?("[^"\\]*+(?:\\.[^"\\]*+)*+")')
_PROBE = "\0probe"
# Chunks read in full before the next pattern is taken, for servers whose chunks are never alike.
_PAUSE = 16


def parse(document: bytes) -> Json:
    """A JSON object. Infinities are clamped, NaN is null, and broken UTF-8 is U+FFFD."""
    try:
        parsed = orjson.loads(document)
    except orjson.JSONDecodeError:
        text = json.dumps(parse_leniently(document), ensure_ascii=False)
        parsed = parse_leniently(_LONE_SURROGATE.sub("\ufffd", text).encode())
    if type(parsed) is not dict:
        raise wrong_shape(document)
    return parsed


def parse_leniently(document: bytes) -> Any:
    """Bytes that are not UTF-8 become lone surrogates, from which they can be recovered."""
    try:
        text = document.decode("utf-8-sig", "surrogateescape")
        return json.loads(text, parse_constant=_CONSTANTS.get, strict=False)
    except (ValueError, RecursionError):
        raise ReplicaError("The replica sent invalid JSON", quoting=excerpt(document)) from None


def wrong_shape(document: bytes) -> ReplicaError:
    """The error for JSON that is not what the API promises."""
    return ReplicaError("The replica's answer has an unexpected shape", quoting=excerpt(document))


def excerpt(body: bytes) -> str:
    """The start of a body, as one short line for a message."""
    text = shorten(body[:2000].decode(errors="replace"), 1500)
    if text.lstrip().startswith("<"):
        text = re.sub(r"<[^>]*>", " ", text)
    return repr(shorten(" ".join(text.split()), 200))


def string(value: object) -> str:
    """The value, which must be a string."""
    if type(value) is not str:
        raise TypeError(value)
    return value


def integer(value: object) -> int:
    """The value, which must be a count."""
    if type(value) is not int or not 0 <= value < 2**53:
        raise TypeError(value)
    return value


class ChunkFastPath:
    """Reads a stream's chunk without parsing it, if only its text differs from an earlier one's.

    It keeps the bytes before and after the text of a chunk that held nothing but text.
    """

    __slots__ = ("_after", "_before", "_choice", "_span", "_wait")

    def __init__(self) -> None:
        self._before = self._after = b"\0"  # In no JSON.
        self._span = slice(0)
        self._choice = self._wait = 0

    def read(self, document: bytes) -> list[Event] | None:
        """None unless the chunk fits, with one string in the gap."""
        if not (document.startswith(self._before) and document.endswith(self._after)):
            return None
        try:
            text = orjson.loads(document[self._span])
        except orjson.JSONDecodeError:
            return None
        return [Text(self._choice, text)] if type(text) is str and text else None

    def cut(self, document: bytes, text: Text, parse: Callable[[bytes], list[Event]]) -> None:
        """Take the pattern of `document`, of which `parse` has made `text` and nothing else."""
        self._wait -= 1
        if self._wait > 0:
            return
        self._wait = _PAUSE
        found = _TEXT.search(document)
        if found is None or text.text == _PROBE:
            return
        start, end = found.span(1)
        before, after = document[:start], document[end:]
        # The key may also stand elsewhere, so see what the gap really holds.
        if parse(before + orjson.dumps(_PROBE) + after) == [Text(text.choice, _PROBE)]:
            self._before, self._after, self._choice = before, after, text.choice
            self._span = slice(start, -len(after))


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
