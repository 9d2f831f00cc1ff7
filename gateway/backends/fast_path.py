"""Spares a stream's chunks their parsing, where they differ from an earlier one only in text."""

import re
from collections.abc import Callable

import orjson

from gateway.core.events import Event, Text

_TEXT = re.compile(rb'[{,] ?"(?:content|text)": ?("[^"\\]*+(?:\\.[^"\\]*+)*+")')
_PROBE = "\0probe"
# Chunks read in full before the next stencil is cut, for servers whose chunks are never alike.
_PAUSE = 16


class ChunkFastPath:
    """The bytes before and after the text, in a chunk that holds nothing but text."""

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
        """`parse` has made `text`, and nothing else, of `document`."""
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
