"""Matching in a text that is still arriving: patterns that can wait, and a place in that text.

Every pattern has a greatest length, so waiting for one holds back a bounded amount of text.

Each generator here pauses until more text could no longer change its result. So a reader that
looks at the text only through them gives the same result wherever the text was cut.
"""

import io
import re
from collections.abc import Callable, Collection, Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gateway.config.tool_formats import PLACEHOLDER

# One piece of markup in brackets of any kind, or between doubled signs. MiniMax's token belongs
# to the tag after it.
MARKER = re.compile(
    r"(?:\]<\]\w+\[>\[)?<+[^<>\n]+>+|\[\[[^\[\]\n]+\]\]|\[[^\[\]\s<{\"'][^\[\]\n(]*\]"
    r"|[«‹⟦⟨【〈《◁][^\n]{1,64}?[»›⟧⟩】〉》▷]"
    + "".join(rf"|[{s}]{{{n}}}[^\s{s}]{{1,64}}[{s}]{{{n}}}" for s in "@#%$" for n in (3, 2))
)
_SPACE = r"\s{0,256}"
_WORD = r"[\w.:/-]{1,128}"
_PIECE = re.compile(
    rf'(?P<equals>="?)?(?P<field>{PLACEHOLDER.pattern})(?(equals)"?)(?P<bracket>>)?'
    r"|(?P<space>\s+)|.",
    re.DOTALL,
)
# An attribute's quotes may be of either kind, escaped, or missing.
_BEFORE_ATTRIBUTE = (r" ?", "=", r"""[ \\"']{0,3}""")
_AFTER_ATTRIBUTE = r"""[\\"']{0,2}"""
_END_OF_TAG = (r"[ /]{0,3}", ">")
_AFTER_JSON_SIGN = re.compile(r'(?<="[:,])|(?<=\{)(?=")')
_GROUP_NAME = re.compile(r"\(\?P<\w+>")
_NOTHING = "(?!)"


@dataclass(frozen=True, slots=True)
class Pattern:
    """Regular expressions in a row. Each matches one character, or a run of them."""

    atoms: tuple[str, ...]
    # Whether the last atom is a single character, so that a match cannot grow.
    closed: bool

    def __add__(self, other: "Pattern") -> "Pattern":
        return Pattern(self.atoms + other.atoms, other.closed)


SPACE = Pattern((_SPACE,), closed=False)
END_OF_TEXT = Pattern((r"\Z",), closed=False)


def exact(text: str) -> Pattern:
    """A pattern that matches only `text` itself."""
    return Pattern(tuple(map(re.escape, text)), closed=True)


def loose(text: str) -> Pattern:
    """A pattern whose placeholders are captured.

    Whitespace in `text` stands for any or none, and may also stand between its markers and in JSON.
    """
    text = _AFTER_JSON_SIGN.sub(" ", MARKER.sub(r" \g<0> ", text)).strip()
    atoms: list[str] = []
    captured = set()
    closed = True
    for piece in _PIECE.finditer(text):
        closed = bool(piece["bracket"]) or not (piece["field"] or piece["space"])
        if not piece["field"]:
            atoms.append(_SPACE if piece["space"] else re.escape(piece[0]))
            continue
        field = piece["field"][1:-1]
        run = _key(text[piece.end("field") :]) if field == "key" else _WORD
        run = run if field in captured else f"(?P<{field}>{run})"
        captured.add(field)
        atoms += (*_BEFORE_ATTRIBUTE, run, _AFTER_ATTRIBUTE) if piece["equals"] else (run,)
        atoms += _END_OF_TAG if piece["bracket"] else ()
    return Pattern(tuple(atoms), closed)


def _key(following: str) -> str:
    """A key may have spaces and signs in it, but not the one that ends it."""
    ends = re.escape('<>"\n' + following.lstrip()[:1])
    return rf"[^/\s{ends}][^{ends}]{{0,127}}"


class Found(NamedTuple):
    """A marker in the text, with what its placeholders captured."""

    kind: str
    text: str
    fields: dict[str, str]

    @property
    def closes_itself(self) -> bool:
        """Whether it is a tag like `<call name="f"/>`."""
        return self.text.endswith("/>")

    def field(self, name: str) -> str:
        """A captured field, without the signs around it that its pattern cannot tell from it."""
        text = self.fields[name]
        if self.closes_itself:
            text = text.rstrip(" /")
        if f"'{text}" in self.text:
            text = text.rstrip().removesuffix("'")
        return text.rstrip().removesuffix("\\")


class Markers:
    """Patterns by kind. Where several match at one place, the first wins."""

    __slots__ = ("_whole", "beginning", "unfinished")

    def __init__(self, **kinds: Iterable[Pattern]) -> None:
        listed = [(kind, each) for kind, patterns in kinds.items() for each in patterns]
        self._whole = [(kind, re.compile("".join(each.atoms))) for kind, each in listed]
        # Finds a whole marker, or the start of one that the text ends in.
        self.beginning = _either(_up_to_the_end(each.atoms) for _, each in listed)
        # Matches in full where more text could change what `match` finds.
        self.unfinished = _either(
            _up_to_the_end(each.atoms[:-1] if each.closed else each.atoms) for _, each in listed
        )

    def match(self, text: str, position: int) -> Found | None:
        for kind, regex in self._whole:
            if match := regex.match(text, position):
                return Found(kind, match[0], match.groupdict())
        return None


def _up_to_the_end(atoms: tuple[str, ...]) -> str:
    if not atoms:
        return _NOTHING
    return atoms[0] + "".join(rf"(?:{atom}|\Z)" for atom in atoms[1:])


def _either(regexes: Iterable[str]) -> re.Pattern[str]:
    return re.compile(_GROUP_NAME.sub("(?:", "|".join(dict.fromkeys(regexes))) or _NOTHING)


T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], None]

_SPACES = re.compile(r"[ \t\r\n]*")


class Scanner:
    """The text that has arrived and is not yet consumed."""

    __slots__ = ("_dropped", "_record", "_record_from", "cut_short", "ended", "position", "text")

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False
        self.cut_short = False  # Whether something other than the model ended the text.
        self._dropped = 0
        self._record: io.StringIO | None = None
        self._record_from = 0

    def add(self, text: str) -> None:
        if self._record is not None:
            self._record.write(self.text[self._record_from : self.position])
            self._record_from = 0
        self._dropped += self.position
        self.text = self.text[self.position :] + text
        self.position = 0

    @property
    def drained(self) -> bool:
        return self.position == len(self.text)

    @property
    def consumed(self) -> int:
        return self._dropped + self.position

    def start_recording(self) -> None:
        self._record = io.StringIO(newline="")
        self._record_from = self.position

    def stop_recording(self) -> str:
        """Returns all that was consumed since `start_recording`."""
        record, self._record = self._record, None
        assert record is not None
        return record.getvalue() + self.text[self._record_from : self.position]

    def put_back(self, text: str) -> None:
        self._dropped += self.position - len(text)
        self.text = text + self.text[self.position :]
        self.position = 0

    def skip(self, count: int) -> str:
        """Consume characters that are known to have arrived."""
        skipped = self.text[self.position : self.position + count]
        self.position += len(skipped)
        return skipped

    def skip_arrived(self, regex: re.Pattern[str]) -> str:
        """Consume what `regex` matches of the text so far."""
        match = regex.match(self.text, self.position)
        if match is None:
            return ""
        self.position = match.end()
        return match[0]

    def ahead(self, count: int = 1) -> Reading[str]:
        """The next characters, unconsumed; fewer at the end."""
        while len(self.text) - self.position < count and not self.ended:
            yield
        return self.text[self.position : self.position + count]

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consume a run of one class of characters."""
        pieces = [self.skip_arrived(characters)]
        while self.drained and not self.ended:
            yield
            pieces.append(self.skip_arrived(characters))
        return "".join(pieces)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def sees(self, words: Collection[str]) -> Reading[bool]:
        """Whether one of `words` is next."""
        while not any(self.text.startswith(word, self.position) for word in words):
            rest = self.text[self.position : self.position + max(map(len, words))]
            if self.ended or not any(word.startswith(rest) for word in words):
                return False
            yield
        return True

    def peek(self, markers: Markers, beyond: int = 0) -> Reading[Found | None]:
        """The marker that is next, or `beyond` characters further on, unconsumed."""
        while not self.ended and (
            self.position + beyond == len(self.text)
            or markers.unfinished.fullmatch(self.text, self.position + beyond)
        ):
            yield
        return markers.match(self.text, self.position + beyond)

    def take(self, markers: Markers) -> Reading[Found | None]:
        found = yield from self.peek(markers)
        if found:
            self.position += len(found.text)
        return found

    def until(self, markers: Markers, write: Write) -> Reading[Found | None]:
        """Write out the text before the next marker, which is left unconsumed; None at the end."""
        while True:
            match = markers.beginning.search(self.text, self.position)
            stop = match.start() if match else len(self.text)
            if stop > self.position:
                write(self.text[self.position : stop])
                self.position = stop
            if match:
                if found := (yield from self.peek(markers)):
                    return found
                write(self.skip(1))
            elif self.ended:
                return None
            else:
                yield
