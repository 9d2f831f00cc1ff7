"""Reads and writes large JSON in slices.

One call of a JSON library on 30 MB would stop every thread for up to seconds. Here the library
still does all the reading and writing of values, but never of more than a slice at a time.
"""

import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NoReturn

import orjson

from gateway.core.concurrency import checkpoint, is_heavy, is_off_loop
from gateway.core.errors import InvalidRequest
from gateway.core.http import Body, Pieces
from gateway.core.memory import footprint

Parse = Callable[[bytes], Any]

_SLICE = 64 * 2**10
_ITEMS_AT_ONCE = 4096
# Python copies an object or a string in one step, so their size bounds the longest stall.
_MAX_MEMBERS = 300_000
_MAX_WIDE_TEXT = 32 * 2**20

_TEXT = rb'[^"\\]*+(?:\\.[^"\\]*+)*+'
_NESTED = rb'(?:[^"\[\]{}]++|"%b")*+' % _TEXT
for _ in range(12):
    _NESTED = rb'(?:[^"\[\]{}]++|"%b"|[\[{]%b[\]}])*+' % (_TEXT, _NESTED)
_ITEM = rb'(?>(?:[^"\[\]{},]++|"%b"|[\[{]%b[\]}])*+(?=[,\]}]))' % (_TEXT, _NESTED)
# Whole items of an array, or members of an object. It finds their end, and does not check them.
_ITEMS = re.compile(rb"%b(?:,%b)*+" % (_ITEM, _ITEM), re.DOTALL)
# What each byte adds to the depth of nesting. As a signed byte, 255 is -1.
_DEPTH_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_PART_OF_TEXT = re.compile(_TEXT, re.DOTALL)
# What may be the rest of a `\u` escape, of a surrogate pair, or of a character in UTF-8.
_REST_OF_CHARACTER = re.compile(rb"(?i)[0-9a-f]{0,4}(?:\\ud[c-f][0-9a-f]{2})?[\x80-\xbf]{0,3}")
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SCALAR = re.compile(rb"[^ \t\r\n,\]}]*+")
_SCALARS = frozenset({int, float, bool, type(None)})
_CONTAINERS = (dict, list)
_STARTS_LIKE_JSON = re.compile(r"\s{0,64}[\[{]|\s{64}")


@dataclass(frozen=True, slots=True)
class Bounds:
    """The most that one document may hold. The names are those of `limits.json_*`."""

    depth: int = 200
    containers: int = sys.maxsize
    values: int = sys.maxsize

    def too_deep(self) -> InvalidRequest:
        """The error for a document that nests deeper."""
        return TooDeep(
            f"The request's JSON nests deeper than {self.depth} levels (limits.json_depth)."
        )


class TooDeep(InvalidRequest):
    """The document passes `limits.json_depth`."""


class TooManyValues(InvalidRequest):
    """The document passes `limits.json_values`. `partial` is as much of it as was read."""

    partial: Any = None


class SliceError(orjson.JSONDecodeError):
    """Invalid JSON, found in a slice, where its line and column are not known."""

    def __init__(self, message: str, near: int, doc: str = "", pos: int = 0) -> None:
        super().__init__(message, doc, pos)
        self.place = f"near byte {near}"
        self.args = (f"{message}: {self.place}",)


def load_in_slices(data: bytes, parse: Parse, bounds: Bounds, slices: list[object]) -> Any:
    """What `parse(data)` would give. Raises `InvalidRequest` as soon as it passes a bound.

    What is parsed of each slice is also added to `slices`.
    """
    return _Reader(data, parse, bounds, slices).read()


def load_nested(text: str, parse: Callable[[Any], Any] = orjson.loads) -> Any:
    """Parse JSON that a request holds in a string, such as a tool call's arguments."""
    if len(text) <= _SLICE:
        checkpoint()
        return parse(text)
    return load_in_slices(text.encode(errors="surrogatepass"), parse, Bounds(), [])


class _Nesting:
    """The depth after each byte of one slice, which must begin outside a string.

    It finds the ends of items that are too deep for `_ITEMS`. Each level of a document can ask it
    without another scan of the same bytes.
    """

    def __init__(self, data: bytes, start: int, depth: int) -> None:
        self._start, self.end = start, start + _SLICE
        parts = data[start : self.end].replace(b"\\\\", b"__").replace(b'\\"', b"__").split(b'"')
        parts[1::2] = map(bytes, map(len, parts[1::2]))
        self._outside = b'"'.join(parts)  # With zeros for the text of strings.
        steps = memoryview(self._outside.translate(_DEPTH_STEPS)).cast("b")
        try:
            self._depths = bytes(accumulate(steps, initial=depth))[1:]
        except ValueError:  # Far too deep, or closed too often. The reader will come to that.
            self._depths = b""

    def end_of_items(self, at: int, depth: int) -> int:
        """The end of the last whole item after `at` in a container at `depth`, or else `at`."""
        start = at - self._start
        if (closer := self._depths.find(depth - 1, start)) >= 0:
            return self._start + closer
        end = len(self._depths)
        while (end := self._depths.rfind(depth, start, end)) >= 0:
            if (end := self._outside.rfind(b",", start, end + 1)) < 0:
                break
            if self._depths[end] == depth:
                return self._start + end
        return at


class _Reader:
    """Gives `parse` as many whole items as fit in a slice, and steps into an item that does not."""

    def __init__(self, data: bytes, parse: Parse, bounds: Bounds, slices: list[object]) -> None:
        self._data, self._parse, self._bounds = data, parse, bounds
        self._at = self._containers = self._values = 0
        self._nesting: _Nesting | None = None
        self._slices = slices
        self._field: str | None = None  # The top-level field that is being stepped through.

    def read(self) -> Any:
        root: list[Any] = []
        try:
            self._value(root.append, 0)
        except TooManyValues as error:
            error.partial = root[0] if root else None
            raise
        if self._peek():
            self._fail("unexpected content after document")
        return root[0]

    def _value(self, attach: Callable[[Any], None], depth: int) -> None:
        first = self._peek()
        if first in (b"[", b"{"):
            if depth >= self._bounds.depth:
                raise self._bounds.too_deep()
            container: Any = [] if first == b"[" else {}
            attach(container)
            self._count(1, 1)
            self._fill(container, depth + 1)
        else:
            value = self._string() if first == b'"' else self._scalar()
            attach(value)
            self._measure([value], depth)

    def _fill(self, container: Any, depth: int) -> None:
        opener, closer = (b"[", b"]") if type(container) is list else (b"{", b"}")
        self._at += 1
        after = b","
        if self._peek() == closer:
            self._at += 1
            return
        while after == b",":
            checkpoint()
            if (end := self._end_of_items(depth)) > self._at:
                items = self._parsed(opener + self._data[self._at : end] + closer)
                self._add_items(container, items, depth)
                self._at = end
            else:
                self._add_large_item(container, depth)
            after = self._peek()
            self._at += 1
        if after != closer:
            self._fail(f"expected ',' or {closer.decode()!r}")

    def _end_of_items(self, depth: int) -> int:
        """Where the whole items that fit in a slice end."""
        if self._nesting is None or self._at >= self._nesting.end:
            if found := _ITEMS.match(self._data, self._at, self._at + _SLICE):
                return found.end()
            self._nesting = _Nesting(self._data, self._at, depth)
        return self._nesting.end_of_items(self._at, depth)

    def _add_items(self, container: Any, items: Any, depth: int) -> None:
        if not items:
            self._fail("expected a value")
        self._slices.append(items)
        if type(container) is list:
            container += items
            self._measure(items, depth)
        else:
            container.update(items)
            self._measure(list(items.values()), depth)
            if len(container) > _MAX_MEMBERS:
                raise InvalidRequest(f"An object in the request has over {_MAX_MEMBERS} members.")

    def _add_large_item(self, container: Any, depth: int) -> None:
        if type(container) is list:
            self._value(container.append, depth)
            return
        if self._peek() != b'"':
            self._fail("expected a name in quotes")
        name = self._string()
        if self._peek() != b":":
            self._fail("expected ':'")
        self._at += 1
        if depth == 1:
            self._field = name[:100]
        self._value(lambda value: container.update({name: value}), depth)

    def _string(self) -> str:
        data, parts = self._data, []
        self._at += 1
        while not data.startswith(b'"', self._at):
            checkpoint()
            start, limit = self._at, min(self._at + _SLICE, len(data))
            end = limit if (quote := data.find(b'"', start, limit)) < 0 else quote
            if data.find(b"\\", start, end) >= 0:
                end = _end_of(_PART_OF_TEXT, data, start, limit)
            end = _end_of(_REST_OF_CHARACTER, data, end, len(data))
            if end == start:
                self._fail("unexpected end of data")
            parts.append(self._parsed(b'"%b"' % data[start:end]))
            self._at = end
        self._at += 1
        return join_in_steps(parts)

    def _scalar(self) -> Any:
        end = _end_of(_SCALAR, self._data, self._at, self._at + _SLICE)
        value = self._parsed(self._data[self._at : end])
        self._at = end
        return value

    def _peek(self) -> bytes:
        """Skip white space, and return the next byte; none at the end."""
        while (end := _end_of(_SPACE, self._data, self._at, self._at + _SLICE)) > self._at:
            checkpoint()
            self._at = end
        return self._data[self._at : self._at + 1]

    def _parsed(self, text: bytes) -> Any:
        try:
            return self._parse(text)
        except orjson.JSONDecodeError as error:
            raise SliceError(error.msg, self._at + error.pos, error.doc, error.pos) from None

    def _measure(self, level: list[Any], depth: int) -> None:
        while level:
            containers, values = 0, len(level)
            inner: list[Any] = []
            for item in level if not _SCALARS.issuperset(map(type, level)) else ():
                if type(item) is str:
                    # It may be parsed in its turn, as a tool call's arguments are.
                    values += count_values(item) if _STARTS_LIKE_JSON.match(item) else 0
                elif type(item) not in _SCALARS:
                    containers += 1
                    inner += item.values() if type(item) is dict else item
            if containers and depth >= self._bounds.depth:
                raise self._bounds.too_deep()
            self._count(containers, values)
            level, depth = inner, depth + 1

    def _count(self, containers: int, values: int) -> None:
        self._containers += containers
        self._values += values
        if self._containers > (most := self._bounds.containers):
            raise InvalidRequest(
                f"The request's JSON has more than {most} objects and arrays "
                "(limits.json_containers)."
            )
        if self._values > (most := self._bounds.values):
            where = f", and {self._field!r} passes that" if self._field else ""
            raise TooManyValues(
                f"The request's JSON may have {most} values (limits.json_values){where}.",
                param=self._field,
            )

    def _fail(self, message: str) -> NoReturn:
        ended = self._at >= len(self._data)
        raise SliceError("unexpected end of data" if ended else message, self._at)


def _end_of(pattern: re.Pattern[bytes], data: bytes, start: int, limit: int) -> int:
    found = pattern.match(data, start, limit)
    return found.end() if found else start


def keep_in_slices(value: Any) -> None:
    """Have the current request's footprint hold all parts of `value`, to free them in steps."""
    slices, level = [], [value]
    while level:
        inner: list[Any] = []
        for start in range(0, len(level), _ITEMS_AT_ONCE):
            checkpoint()
            slices.append(part := level[start : start + _ITEMS_AT_ONCE])
            for item in part:
                if type(item) is dict:
                    inner += [each for each in item.values() if type(each) in _CONTAINERS]
                elif type(item) is list:
                    inner += item
        level = inner
    if current := footprint.get():
        current.slices += reversed(slices)  # The last are freed first: they hold the others.


def join_in_steps(parts: list[str]) -> str:
    """Like `"".join`, which for 30 MB of fresh memory would be one step of over 30 ms.

    Raises `InvalidRequest` if one wide character would make the text take several times that.
    """
    width = max(map(_character_size, _slices_of(parts)), default=1)
    if width > 1 and width * sum(map(len, parts)) > _MAX_WIDE_TEXT:
        raise InvalidRequest(
            f"A text is too long: it would take over {_MAX_WIDE_TEXT} bytes of memory, "
            f"at {width} for each character."
        )
    text = ""
    for piece in _slices_of(parts):
        text += piece  # CPython extends a local string in place.
    return text


def _slices_of(parts: list[str]) -> Iterator[str]:
    for part in parts:
        for start in range(0, len(part), _SLICE):
            checkpoint()
            yield part[start : start + _SLICE]


def _character_size(text: str) -> int:
    """The bytes that Python takes for each character: the widest one decides for all."""
    if text.isascii():
        return 1
    if len(text.encode("utf-16-le", "surrogatepass")) > 2 * len(text):
        return 4
    return 1 if len(text.encode("latin-1", "ignore")) == len(text) else 2


def count_values(text: Any) -> int:
    """At least as many values as this JSON, a `str` or `bytes`, holds within its outermost one."""
    marks = ",[{" if type(text) is str else b",[{"
    count = 0
    for start in range(0, len(text), 16 * _SLICE):
        checkpoint()
        end = start + 16 * _SLICE
        # Finding is many times quicker than counting, and base64 has none of them.
        count += sum(text.count(m, start, end) for m in marks if text.find(m, start, end) >= 0)
    return count


def dump(value: object) -> Body:
    """What `orjson.dumps` gives: in pieces, if this is a heavy request's work off the loop."""
    if not (is_heavy() and is_off_loop()):
        return orjson.dumps(value)
    current = footprint.get()
    writer = _Writer(current.shared_pieces if current else None)
    writer.write(value, outermost=True)
    writer.flush()
    return Pieces(writer.pieces)


def digest(value: object, prefix: bytes = b"") -> bytes:
    """The SHA-256 hash of `prefix` and the value's JSON."""
    hashed, body = hashlib.sha256(prefix), dump(value)
    for piece in (body,) if isinstance(body, bytes) else body.pieces:
        hashed.update(piece)
    return hashed.digest()


class _Writer:
    """Writes JSON in pieces of about a slice. Of equal pieces, it keeps the one in `shared`."""

    def __init__(self, shared: dict[bytes, bytes] | None) -> None:
        self.pieces: list[bytes | memoryview] = []
        self._shared = shared
        self._buffer = bytearray()

    def write(self, value: Any, outermost: bool = False) -> None:
        buffer, kind = self._buffer, type(value)
        if kind is dict and value:
            for position, (name, member) in enumerate(value.items()):
                if outermost:
                    self.flush()  # So that a field is cut in the same places in every body.
                buffer += b"," if position else b"{"
                self.write(name)
                buffer += b":"
                self.write(member)
            buffer += b"}"
        elif (kind is list or kind is tuple) and value:
            for start in range(0, len(value), _ITEMS_AT_ONCE):
                buffer += b"," if start else b"["
                self._write_items(value[start : start + _ITEMS_AT_ONCE])
            buffer += b"]"
        elif kind is str and len(value) > _SLICE:
            buffer += b'"'
            for start in range(0, len(value), _SLICE):
                buffer += orjson.dumps(value[start : start + _SLICE])[1:-1]
                self.flush()
            buffer += b'"'
        else:
            buffer += orjson.dumps(value)
        if len(buffer) >= _SLICE // 4:
            self.flush()

    def flush(self) -> None:
        if self._buffer:
            piece = bytes(self._buffer)
            self._buffer.clear()
            shared = self._shared
            self.pieces.append(piece if shared is None else shared.setdefault(piece, piece))
        checkpoint()

    def _write_items(self, items: Any) -> None:
        if _SCALARS.issuperset(map(type, items)):
            self._buffer += orjson.dumps(items)[1:-1]
            self.flush()
            return
        for position, item in enumerate(items):
            if position:
                self._buffer += b","
            self.write(item)
