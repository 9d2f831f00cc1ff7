"""Keeps turn markers that are typed in user and tool messages from being read as markers."""

from typing import Any

from gateway.chat.tokenizer import Tokenizer
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json

_ZERO_WIDTH_SPACE = "\u200b"


class MarkerGuard:
    def __init__(self, markers: frozenset[str], reject: bool, tokenizer: Tokenizer | None) -> None:
        self._reject = reject
        self._markers = sorted(markers, key=lambda marker: (-len(marker), marker))
        self._initials = tuple({marker[0] for marker in markers})
        self._reach = max(map(len, markers), default=1) - 1
        self._wedge = _ZERO_WIDTH_SPACE
        if tokenizer and any(
            tokenizer.token_id(marker) in tokenizer.encode(self._broken(marker))
            for marker in markers
        ):
            # This tokenizer removes invisible characters before it looks for its tokens.
            self._wedge = "\\"

    def apply(self, messages: list[Json]) -> None:
        """`messages` are normalised copies, and are changed in place."""
        # Templates may trim neighbouring texts and print them with nothing in between.
        before = ""
        for index, message in enumerate(messages):
            if message["role"] not in ("user", "tool", "function", "ipython", "observation"):
                before = ""
                continue
            content = message["content"]
            if isinstance(content, str):
                message["content"], before = self._following(before, content, index)
            else:
                for part in content:
                    if "text" in part:
                        part["text"], before = self._following(before, part["text"], index)
            if len(message) > 2:
                for key in message.keys() - {"role", "content"}:
                    message[key] = self._nested(message[key], index)

    def _following(self, before: str, text: str, index: int) -> tuple[str, str]:
        """Returns the safe text, and the end that the next text must not complete a marker of."""
        text = self._escaped(text, index)
        if before:
            seam = before + text.lstrip()[: self._reach]
            for marker in self._markers:
                if marker in seam:
                    self._refuse_if_asked(marker, index)
                    text = self._wedge + text
                    break
        return text, (before + text.strip()[-self._reach :])[-self._reach :]

    def _escaped(self, text: str, index: int) -> str:
        for initial in self._initials:
            if initial in text:
                break
        else:
            return text
        for marker in self._markers:
            # Once is not enough for a marker that overlaps itself.
            while marker in text:
                self._refuse_if_asked(marker, index)
                text = text.replace(marker, self._broken(marker))
        return text

    def _nested(self, value: Any, index: int) -> Any:
        if isinstance(value, str):
            return self._escaped(value, index)
        if isinstance(value, list):
            return [self._nested(item, index) for item in value]
        if isinstance(value, dict):
            return {self._nested(k, index): self._nested(v, index) for k, v in value.items()}
        return value

    def _broken(self, marker: str) -> str:
        return marker[0] + self._wedge + marker[1:]

    def _refuse_if_asked(self, marker: str, index: int) -> None:
        if self._reject:
            raise InvalidRequest(
                f"messages[{index}] contains {marker}, which this model uses as a control token "
                "(control_tokens: reject).",
                param=f"messages[{index}]",
            )
