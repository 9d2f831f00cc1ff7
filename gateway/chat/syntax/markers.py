"""Patterns that can tell a mismatch from a match that has not all arrived.

Every pattern has a greatest length, so waiting for one holds back a bounded amount of text.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.tool_format import PLACEHOLDER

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
