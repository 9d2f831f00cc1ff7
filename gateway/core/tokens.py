"""Turning text into token ids and back: the requests for it, and what a backend may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.core.parameters import Json


@dataclass(slots=True)
class Tokenizing:
    """A request for the token ids of a prompt or a chat."""

    subject: str | Json  # A prompt, or the fields of a chat request.
    add_special_tokens: bool | None = None  # None: as for generating from it.
    with_strings: bool = False


@dataclass(slots=True)
class Tokenized:
    """Token ids, and their strings if those were asked for."""

    ids: list[int]
    strings: list[str] | None = None


class Detokenizer(Protocol):
    """Turns one answer's ids into text as they arrive. See `models/tokenizer.py`."""

    def feed(self, token_id: int) -> str: ...

    def finish(self) -> str: ...


class Tokenizer(Protocol):
    """The part of `models/tokenizer.py` that backends use."""

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]: ...

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str: ...

    def detokenizer(self, *, skip_special_tokens: bool, continues: bool) -> Detokenizer: ...

    def keeps_spaces(self) -> bool: ...

    def token_id(self, token: str) -> int | None: ...

    def require_known(self, ids: Sequence[int]) -> None: ...


class Vocabulary(Protocol):
    """What a model's own files say of its tokens, for a backend that works with ids."""

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def end_token_ids(self) -> tuple[int, ...]: ...
