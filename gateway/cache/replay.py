"""Gives events that are all at hand to a client, as a live stream would."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace

from gateway.core.events import (
    Arguments,
    Backpressure,
    Event,
    Finish,
    Logprobs,
    Reasoning,
    Sink,
    Text,
)
from gateway.core.parameters import Json

# Many clients refuse a line of more than 64 kB, and a front may write a whole batch as one.
_PIECE = 512  # Characters.
_TOKENS = 4  # Of log-probabilities, which take up to 2 kB a token.
_BATCH = 16  # Events; one of log-probabilities counts once for each token.


async def replay(events: list[Event], sink: Sink) -> Backpressure:
    """Write in small batches at the reader's pace. Returns the backpressure of the last."""
    batch: list[Event] = []
    weight = 0
    for event in _pieces(events):
        if weight >= _BATCH:
            await cleared(sink.write(batch))
            batch, weight = [], 0
        batch.append(event)
        weight += len(event.tokens) if type(event) is Logprobs else 1
    return sink.write(batch) if batch else None


async def cleared(backpressure: Backpressure) -> None:
    """Wait for the reader, or at least let other requests have a turn."""
    if backpressure is None:
        await asyncio.sleep(0)
    else:
        await asyncio.wait([backpressure])  # Awaiting it directly would cancel it along with us.


def _pieces(events: list[Event]) -> Iterator[Event]:
    # A long run of log-probabilities is dealt out among the pieces of the text that follows.
    held: defaultdict[int, deque[list[Json]]] = defaultdict(deque)
    for event in events:
        if type(event) is Text or type(event) is Reasoning or type(event) is Arguments:
            if len(event.text) > _PIECE or held.get(event.choice):
                yield from _cut(event, held[event.choice])
            else:
                yield event
        elif type(event) is Logprobs and (len(event.tokens) > _TOKENS or held.get(event.choice)):
            starts = range(0, len(event.tokens), _TOKENS)
            held[event.choice].extend(event.tokens[start : start + _TOKENS] for start in starts)
        else:
            if type(event) is Finish and event.choice in held:
                yield from (Logprobs(event.choice, tokens) for tokens in held.pop(event.choice))
            yield event
    for choice, groups in held.items():
        yield from (Logprobs(choice, tokens) for tokens in groups)


def _cut(event: Text | Reasoning | Arguments, logprobs: deque[list[Json]]) -> Iterator[Event]:
    start = 0
    while start < len(event.text):
        size = _PIECE
        if logprobs:
            tokens = logprobs.popleft()
            yield Logprobs(event.choice, tokens)
            size = min(size, sum(len(token.get("token") or "") for token in tokens)) or 1
        yield replace(event, text=event.text[start : start + size])
        start += size
