"""Tracks Markdown code in an answer, because a call that stands in code is only an example."""

import re

_MAX_UNREAD = 256  # Pieces.
_SIGN = re.compile(
    r"(?P<fence>`{3,}|~{3,})(?:(?P<language>[\w+#.-]+|[ \t]+[\w+#.-]+(?=\s*?\n))|(?=[ \t\r]*\n))"
    r"|`+|\n"
)


class Code:
    """The code block or inline code that the content so far ends in, if any.

    Most answers never need to know, so content is only collected, and read when a call begins.
    """

    __slots__ = ("_depth", "_unread", "delimiter", "is_empty", "record")

    def __init__(self) -> None:
        self._unread: list[str] = []
        self.record = self._unread.append  # Takes each piece of content.
        self.delimiter = ""  # What opened the code. Empty outside of code.
        self.is_empty = False  # Whether the code has only just begun.
        self._depth = 0  # Of fences. Models put one in another, although Markdown does not.

    @property
    def is_block(self) -> bool:
        return self._depth > 0

    def leave(self) -> None:
        self._unread.clear()
        self.delimiter, self._depth = "", 0

    def encloses(self, call: str) -> bool:
        """Whether a call that comes next, and begins with `call`, stands in code."""
        text = "".join(self._unread) + ("\n" if call.startswith("\n") else "")
        self._unread.clear()
        self._read(text)
        if text.endswith("`") and not self.delimiter:
            self.delimiter = "`"  # After a stray backtick, what seems to end code may begin it.
        return bool(self.delimiter)

    def compact(self) -> None:
        """Read the lines that are whole, so that a long answer is not kept in memory."""
        if len(self._unread) > _MAX_UNREAD and "\n" in self._unread[-1]:
            lines, newline, rest = "".join(self._unread).rpartition("\n")
            self._unread[:] = [rest]
            self._read(lines + newline)

    def _read(self, text: str) -> None:
        if not (self.delimiter or "`" in text or "~" in text):
            return
        # Inline code ends with its line, so of lines without a fence only the last one matters.
        earlier = text.rstrip().rpartition("\n")[0].rstrip()
        if earlier and not (earlier.endswith("`") or "```" in earlier or "~~~" in earlier):
            text = "…" + text[len(earlier) :]
        position = 0
        for sign in _SIGN.finditer(text):
            self.is_empty = self.is_empty and not text[position : sign.start()].strip()
            position = sign.end()
            if sign[0] != "\n":
                self._take(sign["fence"] or sign[0], bool(sign["fence"]), bool(sign["language"]))
            elif not (self._depth or self.is_empty):
                self.delimiter = ""
        self.is_empty = self.is_empty and not text[position:].strip()

    def _take(self, run: str, is_fence: bool, names_language: bool) -> None:
        """Enter or leave code at a `run` of backticks or tildes."""
        self.is_empty = False
        if self._depth and not run.startswith(self.delimiter):
            return
        if self._depth and not names_language:
            self._depth -= 1
            self.delimiter = self.delimiter if self._depth else ""
        elif not self._depth and run == self.delimiter:
            self.delimiter = ""
        elif is_fence or not self.delimiter:
            self._depth += is_fence
            self.delimiter, self.is_empty = run, True
