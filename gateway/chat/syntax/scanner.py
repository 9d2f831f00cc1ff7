"""A place in a text that is still arriving.

Each generator here pauses until more text could no longer change its result. So a reader that
looks at the text only through them gives the same result wherever the text was cut.
"""

import io
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from gateway.chat.syntax.markers import Found, Markers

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
