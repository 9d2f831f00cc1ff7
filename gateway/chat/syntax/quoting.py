"""Tracks Markdown code in an answer, because a call that stands in code is only an example."""

import re

from gateway.chat.syntax.markers import Markers, Pattern, exact
from gateway.chat.syntax.scanner import Reading, Scanner, Write

DELIMITERS = (exact("`"), exact("~~~"))
_RUNS = {"`": re.compile("`*"), "~": re.compile("~*")}
_FENCE_LENGTH = 3
_LANGUAGE, _BLANKS = r"[\w+#.-]{1,32}", r"[ \t\r]{0,8}"
_AFTER_FENCE = Markers(
    line_end=[Pattern((_BLANKS, "\n"), closed=True)],
    language=[
        Pattern((_LANGUAGE,), closed=False),
        Pattern((_BLANKS, _LANGUAGE, _BLANKS, "\n"), closed=True),
    ],
)


class Code:
    """The code block or inline code that the text is in, if any."""

    __slots__ = ("_depth", "delimiter", "start")

    def __init__(self) -> None:
        self.delimiter = ""  # What opened the code. Empty outside of code.
        self.start = 0  # The position of the code's first character.
        self._depth = 0  # Of fences. Models put one in another, although Markdown does not.

    @property
    def is_block(self) -> bool:
        return self._depth > 0

    @property
    def is_inline(self) -> bool:
        return bool(self.delimiter) and not self._depth

    def leave(self) -> None:
        self.delimiter, self._depth = "", 0

    def read_delimiter(self, scanner: Scanner, write: Write, calls: Markers) -> Reading[None]:
        """Pass on the backticks or tildes that are next, and enter or leave code."""
        run = yield from scanner.run(_RUNS[(yield from scanner.ahead())])
        write(run)
        after = (yield from scanner.peek(_AFTER_FENCE)) if len(run) >= _FENCE_LENGTH else None
        if self.is_block:
            if not run.startswith(self.delimiter):
                return
            if after is None or after.kind != "language":
                self._depth -= 1
                self.delimiter = self.delimiter if self._depth else ""
                return
        elif run == self.delimiter:
            # After a stray backtick, what seems to end code may begin it.
            if not (yield from scanner.peek(calls)):
                self.leave()
            return
        elif self.delimiter and after is None:
            return
        self.delimiter = run
        if after:
            self._depth += 1
            write(scanner.skip(len(after.text)))
        write((yield from scanner.spaces()))
        self.start = scanner.consumed
