"""The stored form of an answer, version 1. Later releases must still read it.

The Redis key is `<prefix>cache:<12 hex digits for the model>:<64 hex digits>`. Its value is the
string `v1:<CRC-32 of the payload, 8 hex digits>:<payload>`. An entry that is cut, damaged, of
another Redis type or of an unknown version is a miss, and is replaced.

While an answer is being generated, the key holds `lease:<token>`. An answer is written only over
the value that its request first saw, which is how a clear voids the answers under way.

The payload for one input of a pooling request is that input's result. For a text answer it is the
JSON `{"dropped": [names], "events": [rows]}`, with these rows:

    ["t", choice, text]                               text
    ["r", choice, text]                               reasoning
    ["c", choice, call, id, name]                     the start of a tool call
    ["a", choice, call, text]                         a piece of its arguments
    ["l", choice, tokens]                             log-probabilities, as in OpenAI's chat API
    ["f", choice, reason, matched stop]               the finish
    ["u", prompt tokens, completion tokens, details]  usage
    ["x", choice, api, place, fields]                 fields that the gateway does not know
"""

import zlib
from collections.abc import Callable
from typing import Any

import orjson

from gateway.core.events import (
    Arguments,
    CallStart,
    Event,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Usage,
)

_HEADER = b"v1:%08x:"
_HEADER_SIZE = len(_HEADER % 0)
_EVENTS: dict[str, Callable[..., Event]] = {
    "t": Text,
    "r": Reasoning,
    "c": CallStart,
    "a": Arguments,
    "l": Logprobs,
    "f": Finish,
    "u": Usage,
    "x": Extra,
}
# Events are packed this many at a time: few enough to keep an open stream small, and enough to
# make packing cheap for each token.
_RUN = 32


def seal(payload: bytes) -> bytes:
    """An entry: the payload, after a header with the format and the payload's checksum."""
    return _HEADER % zlib.crc32(payload) + payload


def unseal(entry: bytes) -> bytes | None:
    """None if the entry is damaged, or of another version."""
    payload = entry[_HEADER_SIZE:]
    return payload if entry[:_HEADER_SIZE] == _HEADER % zlib.crc32(payload) else None


def read_answer(entry: bytes) -> tuple[list[Event], list[str]] | None:
    """The events and the names of the dropped fields; None if this is not a sound answer."""
    try:
        answer = orjson.loads(unseal(entry) or b"")
        events = _unpack(answer["events"])
        return (events, answer["dropped"]) if events else None
    except (ValueError, TypeError, LookupError):
        return None


class Recording:
    """Events held compactly, up to a size. Past it, all are let go and `lost` is set."""

    __slots__ = ("_limit", "_packed", "_recent", "lost")

    def __init__(self, limit: int) -> None:
        self.lost = False
        self._limit = limit
        self._packed = bytearray()  # Rows of JSON, each followed by a comma.
        self._recent: list[Event] = []

    def add(self, events: list[Event]) -> None:
        self._recent += events
        if len(self._recent) >= _RUN:
            self._pack_recent()

    def copy(self, limit: int) -> "Recording":
        copy = Recording(limit)
        copy._packed += self._packed
        copy._recent += self._recent
        return copy

    def take(self) -> list[Event]:
        """All that was added since the last call."""
        events, self._recent = self._recent, []
        if self._packed:
            events = _unpack(orjson.loads(b"[%b]" % self._rows())) + events
            self._packed.clear()
        return events

    def to_entry(self, dropped: list[str]) -> bytes | None:
        self._pack_recent()
        if self.lost:
            return None
        try:
            names = orjson.dumps(dropped)
        except TypeError:
            return None
        entry = seal(b'{"dropped":%b,"events":[%b]}' % (names, self._rows()))
        return entry if len(entry) <= self._limit else None

    def _rows(self) -> bytes:
        return bytes(self._packed)[:-1]

    def _pack_recent(self) -> None:
        events, self._recent = self._recent, []
        if self.lost or not events:
            return
        try:
            self._packed += orjson.dumps(_pack(events))[1:-1] + b","
        except TypeError:  # A value that JSON cannot carry.
            self.lost = True
        if self.lost or len(self._packed) > self._limit:
            self.lost = True
            self._packed.clear()


def _pack(events: list[Event]) -> list[list[Any]]:
    """One row an event, but one for a run of pieces of the same text."""
    rows: list[list[Any]] = []
    text_of = None  # The choice whose text the last row holds.
    for event in events:
        if type(event) is Text:
            if event.choice == text_of:
                rows[-1][2] += event.text
            else:
                text_of = event.choice
                rows.append(["t", text_of, event.text])
            continue
        text_of = None
        piece: list[Any]
        if type(event) is Reasoning:
            piece = ["r", event.choice]
        elif type(event) is Arguments:
            piece = ["a", event.choice, event.call]
        else:
            rows.append(_row(event))
            continue
        if rows and rows[-1][:-1] == piece:
            rows[-1][-1] += event.text
        else:
            piece.append(event.text)
            rows.append(piece)
    return rows


def _row(event: Event) -> list[Any]:
    if type(event) is Finish:
        return ["f", event.choice, event.reason, event.matched]
    if type(event) is Usage:
        return ["u", event.prompt_tokens, event.completion_tokens, event.details]
    if type(event) is Extra:
        return ["x", event.choice, event.api, event.place, event.fields]
    if type(event) is Logprobs:
        return ["l", event.choice, event.tokens]
    if type(event) is CallStart:
        return ["c", event.choice, event.call, event.id, event.name]
    raise TypeError(f"{type(event).__name__} has no stored form")


def _unpack(rows: list[list[Any]]) -> list[Event]:
    return [_EVENTS[row[0]](*row[1:]) for row in rows]
