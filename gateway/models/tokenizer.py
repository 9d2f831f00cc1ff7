"""A model's `tokenizer.json`. Safe to share between threads; encoding releases the GIL."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from gateway.core.concurrency import checkpoint
from gateway.core.errors import InvalidRequest, TooLarge

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer, Encoding, Truncation

# Looking ids up holds the GIL, so long lists are taken in slices that let other threads run.
_SLICE = 16_384
_MAX_IDS = 2_000_000  # The library lists a text's ids in one step, which stops every thread.
# The library needs some 30 times a text's size, and ends the process if it cannot have that.
_LONG_TEXT = 2**20
_MAX_BYTES = 8 * 2**20


@dataclass(frozen=True, slots=True)
class Encoded:
    """One input of an encoder model. `type_ids` tell a pair's two texts apart."""

    ids: list[int]
    type_ids: list[int]


def fingerprint(source: bytes) -> str:
    """Names a file's content, so that equal files can be recognised."""
    return hashlib.sha256(source).hexdigest()


class Tokenizer:
    """Turns text into token ids and back. It takes tens of MB, so models share it."""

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

    @cached_property
    def _any_word(self) -> list[int]:
        """Ids to decode before others, since SentencePiece strips the space that begins a text."""
        return self.encode("the")

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return _listable(self._encode(text, add_special_tokens)).ids

    def count(self, text: str, add_special_tokens: bool = False) -> int:
        """Exact for up to a million characters. A longer text may be a token off for each."""
        total, start = 0, 0
        while len(text) - start > _LONG_TEXT:
            end = start + _LONG_TEXT
            space = text.rfind(" ", end - _SLICE, end)
            end = space if space > start else end
            total, start = total + len(self._encode(text[start:end], False)), end
            checkpoint()
        return total + len(self._encode(text[start:], add_special_tokens))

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
        encodings = (_listable(self._encode(item, True, truncation)) for item in inputs)
        return [Encoded(encoding.ids, encoding.type_ids) for encoding in encodings]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        self.require_known(ids)
        return self._compiled.decode(ids, skip_special_tokens=skip_special_tokens)

    def detokenizer(self, *, skip_special_tokens: bool, continues: bool) -> "Detokenizer":
        """A decoder for one answer. Text that `continues` its prompt keeps a leading space."""
        return Detokenizer(self._compiled, self._any_word, skip_special_tokens, continues)

    def keeps_spaces(self) -> bool:
        """Whether a token that is decoded alone has the same text as after another."""
        size, decode = self._compiled.get_vocab_size(), self._compiled.decode
        some = [*self.encode("a b"), *range(0, size, size // 64 + 1)]
        texts = ((decode([n]), decode([n, n])) for n in some)
        return all(twice == 2 * once for once, twice in texts if "\ufffd" not in once)

    def token_strings(self, ids: Sequence[int]) -> list[str]:
        """Each token as the vocabulary spells it, such as `Ġthe`."""
        self.require_known(ids)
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
        bounded = partial(_within_bounds, is_truncated=truncation is not None)
        text = bounded(text) if isinstance(text, str) else (bounded(text[0]), bounded(text[1]))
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

    def require_known(self, ids: Sequence[int]) -> None:
        """Raises `InvalidRequest` for an unknown id, which the library would silently skip."""
        for part in _slices(ids):
            for token_id in set(part):
                if self.token(token_id) is None:
                    raise InvalidRequest(f"Token id {token_id} is not in the model's vocabulary.")


class Detokenizer:
    """Turns an answer's token ids into text as they arrive.

    A token decoded alone may lose its space or be half a character, so each is decoded after
    those before it, and held until its character is whole.
    """

    __slots__ = ("_began", "_compiled", "_context", "_held", "_skip", "_step")

    def __init__(
        self, compiled: "CompiledTokenizer", context: list[int], skip: bool, continues: bool
    ) -> None:
        self._compiled, self._context, self._skip = compiled, context, skip
        self._held: list[int] = []
        self._began = continues
        self._step = compiled.decode_stream(context if continues else None, skip).step

    def feed(self, token_id: int) -> str:
        try:
            text = self._step(token_id)
        except ValueError:
            # An invalid byte has changed how the bytes before it decode.
            self._held.append(token_id)
            self._step = self._compiled.decode_stream(self._context, self._skip).step
            return self.finish()
        if text is None:
            self._held.append(token_id)
            return ""
        self._held.clear()
        self._began = True
        return text

    def finish(self) -> str:
        """The text of the tokens still held. An unfinished character becomes U+FFFD."""
        held, self._held = self._held, []
        if not held:
            return ""
        decode, context = self._compiled.decode, self._context if self._began else []
        text = decode(context + held, skip_special_tokens=self._skip)
        return text.removeprefix(decode(context, skip_special_tokens=self._skip))


def _within_bounds(text: str, is_truncated: bool) -> str:
    """The text, or enough of it to truncate. Raises `TooLarge` if it is too long to tokenise."""
    if len(text) <= _LONG_TEXT:
        return text
    if is_truncated:
        return text[:_LONG_TEXT]
    if len(text) > _MAX_BYTES or len(text.encode(errors="surrogatepass")) > _MAX_BYTES:
        raise TooLarge(
            f"A text of over {_MAX_BYTES // 2**20} MB is too long to turn into token ids."
        )
    return text


def _slices(ids: Sequence[int]) -> Iterator[Sequence[int]]:
    for start in range(0, len(ids), _SLICE):
        checkpoint()
        yield ids[start : start + _SLICE]


def _listable(encoding: "Encoding") -> "Encoding":
    checkpoint()
    if len(encoding) > _MAX_IDS:
        raise InvalidRequest(f"The text has {len(encoding)} tokens, and the limit is {_MAX_IDS}.")
    return encoding
