"""Requests with arrival times: made up, or read from a trace in Mooncake's format."""

import gzip
import itertools
import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import orjson

BLOCK_TOKENS = 512
BYTES_A_TOKEN = 4
_BLOCK_BYTES = BLOCK_TOKENS * BYTES_A_TOKEN
_MAX_BLOCKS = 240

_fresh_blocks = itertools.count(10**9)


@dataclass(frozen=True)
class Request:
    """Equal numbers in `blocks` stand for equal text."""

    at: float
    blocks: tuple[int, ...]
    prompt_tokens: int
    output_tokens: int
    session: int = 0

    def body(self) -> bytes:
        """A streamed chat, with a message for each block."""
        texts = [(f"{n:x} "[::-1] + _prose(n % 61))[:_BLOCK_BYTES] for n in self.blocks]
        texts[-1] = texts[-1][: self.prompt_tokens * BYTES_A_TOKEN % _BLOCK_BYTES or None]
        texts += ["Go on."] * (1 - len(texts) % 2)
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": text} for text in texts]
        settings = {"stream": True, "max_tokens": self.output_tokens}
        return orjson.dumps({"model": "m", "messages": messages, **settings})


@cache
def _prose(seed: int) -> str:
    return "".join(random.Random(seed).choices("etaoinshrdlu  ", k=_BLOCK_BYTES))


def _fresh(count: float) -> tuple[int, ...]:
    return tuple(itertools.islice(_fresh_blocks, max(round(count), 1)))


def batch_request() -> Request:
    """4,096 tokens that nobody has cached, for an answer of 200."""
    return Request(0, _fresh(8), 8 * BLOCK_TOKENS, 200)


def synthetic(seconds: float, seed: int = 0) -> list[Request]:
    """Chats, agents, and questions about documents, at about half of what eight replicas can do.

    Sessions begin in small bursts. Lengths are log-normal, so a few prompts are very long.
    """
    chance = random.Random(seed)
    preambles = [_fresh(size) for size in (1, 1, 2, 4, 8)]
    library = [_fresh(chance.lognormvariate(3.2, 0.8)) for _ in range(2000)]
    # Turns; new blocks in the first and in each later one; output tokens; seconds between turns.
    kinds = {
        "chat": (5, 2, 1.5, 350, 25),
        "agent": (10, 16, 4, 120, 3),
        "document": (3, 1, 1, 200, 20),
    }
    requests, began = [], -60.0  # So that some sessions are under way from the start.
    while (began := began + chance.expovariate(0.6)) < seconds:
        for kind in chance.choices(list(kinds), (4, 1, 5), k=chance.randint(1, 5)):
            turns, first, later, output, pause = kinds[kind]
            blocks, at = chance.choice(preambles), began + chance.uniform(0, 0.5)
            session = chance.getrandbits(32)
            if kind == "document":
                blocks += library[int(len(library) * chance.random() ** 2)]
            for turn in range(chance.randint(1, turns)):
                blocks += _fresh((later if turn else first) * chance.lognormvariate(0, 0.9))
                tokens = min(int(output * chance.lognormvariate(0, 0.7)) + 1, 2000)
                if 0 <= at < seconds and len(blocks) <= _MAX_BLOCKS:
                    size = len(blocks) * BLOCK_TOKENS
                    requests.append(Request(at, blocks, size, tokens, session))
                at += tokens / 30 + chance.expovariate(1 / pause)
    return sorted(requests, key=lambda request: request.at)


def read_trace(path: Path, seconds: float) -> list[Request]:
    """JSON lines with `timestamp` in ms, `hash_ids`, `input_length` and `output_length`."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        rows = sorted(map(json.loads, file), key=lambda row: row["timestamp"])
    requests = (
        Request(
            (row["timestamp"] - rows[0]["timestamp"]) / 1000,
            tuple(row["hash_ids"]),
            row["input_length"],
            max(row["output_length"], 1),
            row["hash_ids"][:2][-1],  # The first block is usually a system prompt.
        )
        for row in rows
    )
    return [request for request in requests if request.at < seconds]


def thin(requests: list[Request], share: float) -> list[Request]:
    """About that share of the requests, in whole sessions."""
    return [each for each in requests if random.Random(each.session).random() < share]
