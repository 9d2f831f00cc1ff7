"""Reads a value that is JSON, or nearly so, and writes it as JSON while it arrives.

Valid JSON is copied as it stands. Beyond it come the spellings with one plain meaning: Python's
quotes, constants and tuples, bare keys, trailing commas, and raw line breaks or stray backslashes
in strings. Nothing is ever added, so a value that is cut off or garbled stays invalid.
"""

import json
import re
from json.encoder import encode_basestring
from typing import NoReturn

from gateway.chat.syntax.scanner import Markers, Reading, Scanner, Write, exact

_CLOSERS = {"{": "}", "[": "]", "(": "]"}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORD = re.compile(r"[\w.$@+-]*")
_BARE_KEY = re.compile(r"""[^:,{}\[\]()"'<\n]*""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
# Half a surrogate pair is left out: it is no character, and most JSON readers refuse it.
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_JSON_ESCAPE = rf'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{{4}}|{_HIGH}{_LOW}'
_SURROGATE = re.compile(rf"{_HIGH}|{_LOW}|\\U0000[dD][89a-fA-F][0-9a-fA-F]{{2}}")
_ESCAPE = re.compile(rf"({_JSON_ESCAPE})|\\(?:x[0-9a-fA-F]{{2}}|U000[0-9a-fA-F]{{5}}|')")
_ESCAPE_LENGTHS = {"\\x": 4, "\\u": 6, "\\U": 10}
# What can be copied from a string, by its quote.
_COPYABLE = {
    quote: re.compile(rf'(?:[^{quote}"\\\x00-\x1f]+|{_JSON_ESCAPE})*') for quote in ('"', "'")
}


def escape(text: str) -> str:
    """`text` as it stands within a JSON string."""
    return encode_basestring(text)[1:-1]


def as_json(text: str) -> str | None:
    """The JSON for a text that is one whole literal."""
    scanner = Scanner()
    scanner.add(text.strip())
    scanner.ended = True
    pieces: list[str] = []
    try:
        next(Literals(scanner).read(pieces.append))
    except StopIteration as done:
        if done.value and scanner.drained:
            return "".join(pieces)
    return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


_STRICT = json.JSONDecoder(parse_constant=_refuse)


class Quote:
    """A marker on both sides of a string in which nothing is escaped."""

    def __init__(self, text: str) -> None:
        self.markers = Markers(quote=[exact(text)])
        self.unopened_end = Markers(quote=[exact(text)], brace=map(exact, "{}"))


class Literals:
    """Reads one value after another from a scanner. `quote` is the format's own, if any."""

    __slots__ = ("_may_be_whole", "_quote", "_scanner")

    def __init__(self, scanner: Scanner, quote: Quote | None = None) -> None:
        self._scanner = scanner
        self._quote = quote
        self._may_be_whole = True

    def collect(self) -> Reading[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.read(pieces.append)) else None

    def read(self, write: Write) -> Reading[bool]:
        """Returns whether the value was whole."""
        scanner = self._scanner
        if (yield from scanner.ahead()) in ("{", "[") and self._copy_whole(write):
            return True
        closers: list[str] = []
        while True:
            closer = _CLOSERS.get((yield from scanner.ahead()))
            if closer:
                scanner.skip(1)
                write("{" if closer == "}" else "[")
                closers.append(closer)
            elif not (yield from self._scalar(write)):
                return False
            if not (yield from self._to_next_value(write, closers, first=bool(closer))):
                return not closers

    def _copy_whole(self, write: Write) -> bool:
        """Copy valid JSON that has all arrived, as in an unstreamed answer, at the speed of C."""
        scanner = self._scanner
        if self._may_be_whole:
            try:
                _, end = _STRICT.raw_decode(scanner.text, scanner.position)
            except (ValueError, RecursionError):
                self._may_be_whole = False  # Each failure costs a pass over the whole text.
            else:
                self._may_be_whole = not _SURROGATE.search(scanner.text, scanner.position, end)
        if self._may_be_whole:
            write(scanner.skip(end - scanner.position))
        return self._may_be_whole

    def _to_next_value(self, write: Write, closers: list[str], first: bool) -> Reading[bool]:
        """Pass commas, closing brackets and a key. Returns whether a value is due."""
        scanner = self._scanner
        while closers:
            gap = yield from scanner.spaces()
            if not first and (yield from scanner.ahead()) == ",":
                gap += scanner.skip(1) + (yield from scanner.spaces())
            if (yield from scanner.ahead()).replace(")", "]") == closers[-1]:
                scanner.skip(1)
                write(gap.replace(",", "") + closers.pop())
                first = False
                continue
            write(gap)
            if not first and "," not in gap:
                return False
            return closers[-1] == "]" or (yield from self.key(write))
        return False

    def key(self, write: Write) -> Reading[bool]:
        """Read a key with its colon."""
        scanner = self._scanner
        if not (yield from self._starts_string()):
            word = (yield from scanner.run(_BARE_KEY)).rstrip()
            if not word:
                return False
            write(f'"{escape(word)}"')
        elif not (yield from self._string(write)):
            return False
        write((yield from scanner.spaces()))
        if (yield from scanner.ahead()) != ":":
            return False
        write(scanner.skip(1))
        write((yield from scanner.spaces()))
        return True

    def _scalar(self, write: Write) -> Reading[bool]:
        if (yield from self._starts_string()):
            return (yield from self._string(write))
        word = yield from self._scanner.run(_WORD)
        constant = _CONSTANTS.get(word.lower())
        is_valid = bool(constant or _NUMBER.fullmatch(word))
        if self._quote and not is_valid:
            return (yield from self._unopened_string(word, self._quote, write))
        write(constant or word)
        return is_valid

    def _unopened_string(self, start: str, quote: Quote, write: Write) -> Reading[bool]:
        """Read on from `start`, in a string that may have lost its first quote marker."""
        pieces = [start]
        end = yield from self._scanner.until(quote.unopened_end, pieces.append)
        text = "".join(pieces)
        if end is None or end.kind != "quote":
            write(text)
            return False
        self._scanner.skip(len(end.text))
        write(f'"{escape(text)}"')
        return True

    def _starts_string(self) -> Reading[bool]:
        if (yield from self._scanner.ahead()) in _COPYABLE:
            return True
        return bool(self._quote and (yield from self._scanner.peek(self._quote.markers)))

    def _string(self, write: Write) -> Reading[bool]:
        scanner = self._scanner
        quote = yield from scanner.ahead()
        if quote in _COPYABLE:
            if (yield from scanner.sees([quote * 3])):
                quote *= 3
            scanner.skip(len(quote))
            write('"')
            whole = yield from self._escaped_text(quote, write)
        elif self._quote and (yield from scanner.take(self._quote.markers)):
            write('"')
            yield from scanner.until(self._quote.markers, lambda text: write(escape(text)))
            whole = bool((yield from scanner.take(self._quote.markers)))
        else:
            return False
        if whole:
            write('"')
        return whole

    def _escaped_text(self, quote: str, write: Write) -> Reading[bool]:
        scanner = self._scanner
        copyable = _COPYABLE[quote[0]]
        while True:
            write(scanner.skip_arrived(copyable))
            if scanner.drained:
                if scanner.ended:
                    return False
                yield
            elif (yield from scanner.ahead()) == "\\":
                write((yield from self._escape_sequence()))
            elif (yield from scanner.sees([quote])):
                scanner.skip(len(quote))
                return True
            else:
                write(escape(scanner.skip(1)))

    def _escape_sequence(self) -> Reading[str]:
        scanner = self._scanner
        length = _ESCAPE_LENGTHS.get((yield from scanner.ahead(2)), 2)
        text = yield from scanner.ahead(length)
        if _SURROGATE.match(text):
            if pair := re.match(_HIGH + _LOW, (yield from scanner.ahead(2 * length))):
                return scanner.skip(pair.end())
            scanner.skip(length)
            return "\N{REPLACEMENT CHARACTER}"
        match = _ESCAPE.match(text)
        if match is None:
            return escape(scanner.skip(1))
        sequence = scanner.skip(match.end())
        return match[1] or escape(sequence.encode().decode("unicode_escape"))
