"""Mistakes in the settings, and how they are reported to the person who edits the file."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

KeyPath = tuple[str | int, ...]

_MAPPING = "expected a mapping: indented lines of `name: value`"
_EXPECTED = {
    "bool": "expected true or false",
    "dict": _MAPPING,
    "model": _MAPPING,
    "finite": "expected a finite number",
    "float": "expected a number",
    "int": "expected a whole number",
    "list": "expected a list, such as [a, b] or lines that start with `- `",
    "missing": "this setting is required",
    "path": "expected the path of a file",
    "string": "expected text",
}
_BOUNDS = {
    "greater_than": "expected more than {gt:g}",
    "greater_than_equal": "expected at least {ge:g}",
    "less_than": "expected less than {lt:g}",
    "less_than_equal": "expected at most {le:g}",
    "too_short": "expected at least {min_length} item",
    "string_too_short": "expected text that is not empty",
}


@dataclass(frozen=True, slots=True)
class Fault:
    """One mistake, and where it is. The message never quotes a value that could be a secret."""

    path: KeyPath
    message: str
    line: int | None = None


class ConfigError(Exception):
    """Every fault of one config. Its text is the whole report, a fault to a line."""

    def __init__(
        self, faults: Iterable[Fault], source: Path | None = None, files: Iterable[Path] = ()
    ) -> None:
        self.faults = list(faults)
        self.source = source
        # The other files that the config names: changing one of them may be the mend.
        self.files = list(files)
        super().__init__(self.faults, self.source, self.files)

    def __str__(self) -> str:
        return "\n".join(self._describe(fault) for fault in self.faults)

    def _describe(self, fault: Fault) -> str:
        place = ":".join(str(part) for part in (self.source, fault.line) if part)
        return ": ".join(part for part in (place, dotted(fault.path), fault.message) if part)


def dotted(path: KeyPath) -> str:
    """A key path as text, such as `models.smol.backends[0].url`."""
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part if part.isprintable() else repr(part)}"
        for part in path
    )
    return "".join(parts).removeprefix(".")


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The known name that `word` is most likely a slip for, if any is near."""
    spellings = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word[:200].lower(), spellings, n=1, cutoff=cutoff)
    return spellings[found[0]] if found else None


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """Advice to end a message with, or nothing if no known name is near."""
    name = closest(word, known, cutoff)
    return f"; did you mean `{name}`?" if name else ""


def explain(error: ValidationError, data: object, within: KeyPath = ()) -> Iterator[Fault]:
    """Pydantic's errors in `data` as faults, one for each setting."""
    messages: dict[KeyPath, list[str]] = {}
    for details in error.errors(include_url=False):
        messages.setdefault(_path(details, data), []).append(_message(details))
    # Each member of a union has its own complaint. The one that got furthest is the one meant.
    outer = {path[:length] for path in messages for length in range(len(path))}
    for path, alternatives in messages.items():
        if path not in outer:
            first, *others = dict.fromkeys(alternatives)
            message = ", or ".join([first, *(other.removeprefix("expected ") for other in others)])
            yield Fault(within + path, message)


def _path(details: ErrorDetails, data: Any) -> KeyPath:
    """The error's location, less the steps that are not in the file, such as a union's member."""
    path = []
    for step in details["loc"]:
        in_list = isinstance(data, list) and isinstance(step, int)
        if in_list or (isinstance(data, dict) and step in data):
            data = data[step]
            path.append(step)
    return (*path, details["loc"][-1]) if details["type"] == "missing" else tuple(path)


def _message(details: ErrorDetails) -> str:
    kind, context = details["type"], details.get("ctx", {})
    if kind in _BOUNDS:
        return _BOUNDS[kind].format(**context)
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        advice = did_you_mean(str(details["input"]), choices, cutoff=0.6)
        return "expected " + str(context["expected"]).replace("'", "") + advice
    if kind == "value_error":
        return str(context["error"])
    if kind == "string_pattern_mismatch":
        return f"expected text that matches {context['pattern']}"
    return _EXPECTED.get(kind.partition("_")[0], details["msg"])
