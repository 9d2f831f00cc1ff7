"""Requests to turn text into token ids, and back."""

from dataclasses import dataclass

from gateway.core.parameters import Json


@dataclass(slots=True)
class Tokenizing:
    subject: str | Json  # A prompt, or the fields of a chat request.
    add_special_tokens: bool | None = None  # None: as for generating from it.
    with_strings: bool = False


@dataclass(slots=True)
class Tokenized:
    ids: list[int]
    strings: list[str] | None = None
