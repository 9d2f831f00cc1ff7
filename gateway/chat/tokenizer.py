"""A model's `tokenizer.json`. Safe to share between threads; encoding releases the GIL."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.core.errors import InvalidRequest

if TYPE_CHECKING:
    from tokenizers import Encoding, Truncation

# Looking ids up holds the GIL, so long lists are taken in slices that let other threads run.
_SLICE = 16_384


@dataclass(frozen=True, slots=True)
class Encoded:
    ids: list[int]
    type_ids: list[int]


def fingerprint(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()


class Tokenizer:
    def __init__(self, source: bytes) -> None:
        """Raises `ValueError` unless `source` is the content of a `tokenizer.json`."""
        import tokenizers

        editable = tokenizers.Tokenizer.from_str(source.decode("utf-8-sig"))
        # Files often carry the settings they were trained with, which would falsify every count.
        editable.truncation = None
        editable.padding = None
        self._compiled = editable.compile()
        self.digest = fingerprint(source)
        # The tokens that are matched in text as a whole, and whether each is special.
        self.added_tokens: dict[str, bool] = {
            token.content: token.special for token in self._compiled.added_tokens.values()
        }

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._encode(text, add_special_tokens).ids

    def count(self, text: str, add_special_tokens: bool = False) -> int:
        return len(self._encode(text, add_special_tokens))

    def prefix(self) -> str:
        """The special tokens that are added before a text: a BOS, several tokens, or none."""
        plain, full = self.encode("a"), self.encode("a", add_special_tokens=True)
        count = full.index(plain[0]) if plain else 0
        return "".join(self.token(token_id) or "" for token_id in full[:count])

    def encode_inputs(
        self, inputs: list[str] | list[tuple[str, str]], max_length: int | None
    ) -> list[Encoded]:
        """Texts or pairs as an encoder model takes them, with its special tokens."""
        from tokenizers import Truncation

        truncation = None if max_length is None else Truncation(max_length)
        encodings = (self._encode(item, True, truncation) for item in inputs)
        return [Encoded(encoding.ids, encoding.type_ids) for encoding in encodings]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        self._require_known(ids)
        return self._compiled.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_strings(self, ids: Sequence[int]) -> list[str]:
        """Each token as the vocabulary spells it, such as `Ġthe`."""
        self._require_known(ids)
        return [token for part in _slices(ids) for token in self._compiled.decode_tokens(part)]

    def token_id(self, token: str) -> int | None:
        return self._compiled.token_to_id(token)

    def token(self, token_id: int) -> str | None:
        return self._compiled.id_to_token(token_id) if 0 <= token_id < 2**32 else None

    def _encode(
        self,
        text: str | tuple[str, str],
        add_special_tokens: bool,
        truncation: "Truncation | None" = None,
    ) -> "Encoding":
        try:
            return self._compiled.encode(
                text, add_special_tokens=add_special_tokens, truncation=truncation
            )
        except TypeError:
            raise InvalidRequest(
                "The text is not valid Unicode: it has a lone surrogate."
            ) from None
        except ValueError as error:
            raise InvalidRequest(f"The text cannot be tokenised: {error}") from None

    def _require_known(self, ids: Sequence[int]) -> None:
        # The library skips unknown ids without a word.
        for part in _slices(ids):
            for token_id in set(part):
                if self.token(token_id) is None:
                    raise InvalidRequest(f"Token id {token_id} is not in the model's vocabulary.")


def _slices(ids: Sequence[int]) -> Iterator[Sequence[int]]:
    return (ids[start : start + _SLICE] for start in range(0, len(ids), _SLICE))
