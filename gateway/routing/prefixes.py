"""What makes a request belong with a replica: its conversation, and the prefixes cached there.

A prompt is cut into blocks of bytes, and each block is hashed together with all before it, as an
engine's own prefix cache does. So two prompts share hashes for as long as they share text.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice
from typing import Generic, TypeVar
from zlib import crc32

from gateway.core.large_json import dump
from gateway.core.parameters import Json, Prompt
from gateway.core.requests import TextRequest

T = TypeVar("T")

_MAX_HASHED = 2**20
_SMALL = 4096  # No body of fewer bytes comes near that, whatever media it holds.
# An image or a sound counts as this much text, whatever the size of its file.
_MEDIUM_SIZE = 4096
_MEDIUM_SAMPLE = 1024
# A prefix that this many replicas hold, such as a system prompt, is taken to be on all.
_MAX_HOLDERS = 12
_BLOCKS_PER_REPLICA = 8192
_MAX_BLOCKS = 2**17


def _block_ends() -> Iterator[int]:
    """Short blocks at first, so that short chats have some. Longer ones keep the cost down."""
    end = 0
    while end < _MAX_HASHED:
        end += max(64, min(end // 2, 2048), end // 32)
        yield end


_ENDS = tuple(_block_ends())
_BLOCKS = tuple(map(slice, (0, *_ENDS), _ENDS))


@dataclass(slots=True)
class Fingerprint:
    """A prompt's size in bytes, and the hash of each of its whole blocks."""

    size: int
    hashes: list[int]


def fingerprint(request: TextRequest, adapter: str | None = None) -> Fingerprint:
    """The same in every process. Prompts that no cache would share get different hashes."""
    fields = request.fields
    if request.kind == "chat":
        pieces = _chat_pieces(request.messages)
        text = _encode("\n".join(pieces) if 0 < request.size < _SMALL else _start_of(pieces))
        size = len(text) if len(text) < _MAX_HASHED else max(len(text), request.size)
        if tools := fields.get("tools"):
            listed = bytes(dump(tools))
            text, size = listed[:_MAX_HASHED] + text, size + len(listed)
    else:
        prompts = request.prompts or [""]
        first = prompts[0][:_MAX_HASHED]
        text = _encode(first) if isinstance(first, str) else _token_bytes(first[: _MAX_HASHED // 4])
        size = sum(len(p) * (1 if isinstance(p, str) else 4) for p in prompts)
        size += len(text) - len(first) if isinstance(first, str) else 0
    salt = fields.get("cache_salt")
    digest = crc32(_encode(f"{adapter} {salt}")) if adapter or salt else 0
    blocks = _BLOCKS[: bisect_right(_ENDS, len(text))]
    return Fingerprint(size, [digest := crc32(text[block], digest) for block in blocks])


def _start_of(pieces: Iterator[str]) -> str:
    """A conversation, up to where hashing ends. The rest could be gigabytes, with its media."""
    kept: list[str] = []
    room = _MAX_HASHED
    for piece in pieces:
        kept.append(piece[:room])
        if (room := room - len(piece) - 1) < 0:
            break
    return "\n".join(kept)


def _chat_pieces(messages: list[Json]) -> Iterator[str]:
    for message in messages:
        if isinstance(content := message.get("content"), str):
            yield f"{message['role']}\n{content[:_MAX_HASHED]}"
        else:
            yield message["role"]
            yield from map(_part_text, content or ())
        if calls := message.get("tool_calls"):
            yield bytes(dump(calls))[:_MAX_HASHED].decode("latin-1")


def _part_text(part: Json) -> str:
    text = substance(part)
    if part["type"] == "text" or not text:
        return text
    digest = crc32(_encode(text[:_MEDIUM_SAMPLE] + text[-_MEDIUM_SAMPLE:]), len(text))
    return f"{digest:08x}" * (_MEDIUM_SIZE // 8)


def substance(part: Json) -> str:
    """A part's text or medium, without the cache markers that clients move on every turn."""
    value = part.get(part["type"])
    if isinstance(value, dict):
        value = value.get("url") or value.get("data") or value.get("file_data")
    return value if isinstance(value, str) else ""


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _token_bytes(ids: list[int]) -> bytes:
    """Four bytes a token, which is about what text takes."""
    try:
        return array("I", ids).tobytes()
    except OverflowError:
        return bytes(4 * len(ids))  # The replica will refuse these ids.


class PrefixIndex(Generic[T]):
    """For each block, the replicas that were sent it, each with a stamp that tells how lately.

    Memory is bounded by two generations: when the young one is full, the old one is dropped.
    Blocks with the same history share one dict of holders, which is never changed.
    """

    def __init__(self) -> None:
        self._young: dict[int, dict[T, float]] = {}
        self._old: dict[int, dict[T, float]] = {}
        self._limit = _BLOCKS_PER_REPLICA

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def resize(self, replicas: int) -> None:
        """Set its capacity for a pool of this size."""
        self._limit = min(_BLOCKS_PER_REPLICA * max(replicas, 1), _MAX_BLOCKS)

    def find(self, hashes: list[int]) -> tuple[int, list[tuple[int, dict[T, float]]]]:
        """The bytes that all replicas hold; and longer prefixes with their holders, in order."""
        common, last = 0, None
        runs: list[tuple[int, dict[T, float]]] = []
        young, old = self._young.get, self._old.get
        for end, digest in zip(_ENDS, hashes, strict=False):
            holders = young(digest) or old(digest)
            if holders is None:
                break
            if len(holders) >= _MAX_HOLDERS:
                common = end
            elif holders is last:
                runs[-1] = end, holders
            else:
                runs.append((end, last := holders))
        return common, runs

    def add(self, hashes: list[int], holder: T, stamp: float) -> None:
        """Record that `holder` was sent these blocks."""
        if len(self._young) >= self._limit:
            self._old, self._young = self._young, {}
        young, old = self._young, self._old
        before, after = None, {holder: stamp}
        for digest in hashes:
            holders = young.get(digest) or old.get(digest)
            if holders is not before:
                before = holders
                if holders is None:
                    after = {holder: stamp}
                else:
                    after = holders if len(holders) >= _MAX_HOLDERS else holders | {holder: stamp}
            young[digest] = after


# How prompts that a client has rendered itself usually open the model's turn.
_ANSWER_MARKERS = (
    ">assistant",
    "<|assistant|>",
    "<｜Assistant｜>",
    "<start_of_turn>model",
    "[/INST]",
    "\nAssistant:",
    "ASSISTANT:",
    "### Response:",
)
_MARKER_RANGE = 32_768
# What stands for a prompt without such a marker.
_OPENING_CHARACTERS = 1024
_OPENING_TOKENS = 256
# A long text is told apart by its length and this much of each end, which bounds the cost.
_SAMPLE = 1024
_MAX_PARTS = 256


def affinity_key(request: TextRequest) -> bytes:
    """A hash of the conversation's opening, which is the same on every turn."""
    fields = request.fields
    hints = (fields.get("cache_salt"), fields.get("prompt_cache_key"))
    pieces = [request.model, *map(_sample, filter(None, hints))]
    if request.kind == "chat":
        pieces += map(_sample, islice(_chat_opening(request.messages), _MAX_PARTS))
    elif prompts := request.prompts:
        pieces.append(_sample(_prompt_opening(prompts[0])))
    text = "\0".join(filter(None, pieces))
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _chat_opening(messages: list[Json]) -> Iterator[str]:
    asked = False
    for message in messages:
        if message["role"] == "user":
            asked = True
        elif asked:
            return
        content = message.get("content") or ""
        if isinstance(content, str):
            yield content
        else:
            yield from map(substance, content)


def _prompt_opening(prompt: Prompt) -> str:
    if not isinstance(prompt, str):
        return str(prompt[:_OPENING_TOKENS])
    end = _MARKER_RANGE
    for marker in _ANSWER_MARKERS:
        if (found := prompt.find(marker, 0, end)) > 0:
            end = found
    return prompt[: end if end < _MARKER_RANGE else _OPENING_CHARACTERS]


def _sample(text: str) -> str:
    if len(text) <= 2 * _SAMPLE:
        return text
    return f"{text[:_SAMPLE]}{len(text)}{text[-_SAMPLE:]}"
