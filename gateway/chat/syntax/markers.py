"""Patterns that can tell a mismatch from a match that has not all arrived.

Every pattern has a greatest length, so waiting for one holds back a bounded amount of text.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.tool_format import PLACEHOLDER

_SPACE = r"\s{0,256}"
_WORD = r"[\w.:/-]{1,128}"
_PIECE = re.compile(rf"{PLACEHOLDER.pattern}|(\s+)|.", re.DOTALL)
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
    return Pattern(tuple(map(re.escape, text)), closed=True)


def loose(text: str) -> Pattern:
    """Whitespace in `text` stands for any or none, and placeholders are captured."""
    atoms = []
    captured = set()
    closed = True
    for piece in _PIECE.finditer(text):
        field, space = piece.groups()
        closed = not (field or space)
        if field:
            run = _key(text[piece.end() :]) if field == "key" else _WORD
            atoms.append(run if field in captured else f"(?P<{field}>{run})")
            captured.add(field)
        else:
            atoms.append(_SPACE if space else re.escape(piece[0]))
    return Pattern(tuple(atoms), closed)


def _key(following: str) -> str:
    """A key may have spaces and signs in it, but not the one that ends it."""
    ends = re.escape('<>"\n' + following.lstrip()[:1])
    return f"[^/{ends}][^{ends}]{{0,127}}"


class Found(NamedTuple):
    kind: str
    text: str
    fields: dict[str, str]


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
