"""Mistakes in the settings, and how they are reported."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Fault:
    """The message never quotes a value that could be a secret."""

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
    """Such as `models.smol.backends[0].url`."""
    parts = (
        f"[{part}]" if isinstance(part, int) else f".{part if part.isprintable() else repr(part)}"
        for part in path
    )
    return "".join(parts).removeprefix(".")


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    spellings = {name.lower(): name for name in known}
    found = difflib.get_close_matches(word[:200].lower(), spellings, n=1, cutoff=cutoff)
    return spellings[found[0]] if found else None


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """The end of a message, or nothing if no name is near."""
    name = closest(word, known, cutoff)
    return f"; did you mean `{name}`?" if name else ""
