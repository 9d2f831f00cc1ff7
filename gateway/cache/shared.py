"""One generation under way, the clients who subscribe to it, and the replay of a finished one."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace

from gateway.cache.entry import Recording
from gateway.cache.store import Lookup
from gateway.core.errors import GatewayError, Unavailable
from gateway.core.events import (
    Arguments,
    Backpressure,
    Event,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Sink,
    Text,
)
from gateway.core.parameters import Json
from gateway.core.stats import GenerationStats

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


Produce = Callable[[GenerationStats, Sink], Awaitable[None]]

_MAX_LAG = 8 * 2**20  # How far a client may fall behind the fastest, in stored bytes.
_IDENTITY = ("id", "created")
_CUT_SHORT = ("abort", "error")


class Damaged(GatewayError):
    """Streaming broke the answer, and this follower could have it whole."""


class FellBehind(GatewayError):
    """A client lags so far behind the fastest that its part of the answer cannot be kept."""

    status = 503
    code = "reader_too_slow"


class Subscriber:
    """One client of a shared generation, reading at its own pace.

    It gets batches straight from the socket while it keeps up, and from its `lag` otherwise.
    One that is not `live` gets nothing until the answer is whole, so it can still start afresh.
    """

    __slots__ = (
        "_backpressure",
        "_lag",
        "_max_lag",
        "_sink",
        "_waiter",
        "ended",
        "error",
        "live",
        "served",
        "stream",
    )

    def __init__(
        self,
        stream: bool,
        sink: Sink,
        max_lag: int,
        live: bool = True,
        missed: Recording | None = None,
    ) -> None:
        self.stream = stream
        self.live = live
        self.served = False  # Whether its sink has had anything.
        self.ended = False
        self.error: BaseException | None = None
        self._sink = sink
        self._max_lag = max_lag
        self._lag = missed
        self._backpressure: Backpressure = None
        self._waiter: asyncio.Future[None] | None = None

    def write(self, events: list[Event]) -> Backpressure:
        self.served = True
        return self._sink.write(events)

    def offer(self, events: list[Event]) -> bool:
        """Take a batch, and return whether more would be welcome now."""
        if self._lag is None:
            self._backpressure = self._sink.write(events)
            self.served = True
            if self._backpressure is None:
                return True
            self._lag = Recording(self._max_lag)
            self._wake()
            return False
        self._lag.add(events)
        if self._lag.lost:
            self.end(FellBehind("The client read too slowly to keep up with a shared answer."))
        return not self.live

    def end(self, error: BaseException | None) -> None:
        self.ended = True
        self.error = error
        if error is not None and not self.served:
            self._lag = None
        self._wake()

    async def listen(self, on_ready: Callable[[], None]) -> None:
        """Return once it has had all that it will get. `on_ready` hears when it has caught up."""
        while True:
            if self._lag is not None and (self.live or self.ended):
                await self._catch_up(self._lag)
                on_ready()
            if self.ended:
                return
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    async def _catch_up(self, lag: Recording) -> None:
        while True:
            if self._backpressure is not None:
                await cleared(self._backpressure)
            events = [] if lag.lost else lag.take()
            if not events:
                break
            self._backpressure = await replay(events, self) if self.stream else self.write(events)
        self._lag = self._backpressure = None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class SharedGeneration:
    """One generation shared by identical requests (single-flight).

    It runs in its own task, so it survives the first client's disconnect. The fastest subscriber
    sets the pace, and the last to leave cancels it. `settle` is called once, when nobody may join
    any more: with the entry, if there is one to store.
    """

    __slots__ = (
        "_finished",
        "_leader",
        "_max_lag",
        "_pause",
        "_recording",
        "_settle",
        "_spoiled",
        "_subscribers",
        "_task",
        "lookup",
        "stats",
        "stream",
    )

    def __init__(
        self,
        lookup: Lookup,
        stats: GenerationStats,
        stream: bool,
        max_entry: int,
        settle: Callable[["SharedGeneration", bytes | None], None],
    ) -> None:
        self.lookup = lookup
        self.stats = stats
        self.stream = stream
        self._settle = settle
        self._recording: Recording | None = Recording(max_entry)
        self._max_lag = max_entry + _MAX_LAG
        self._finished = self._spoiled = False
        self._leader: Subscriber | None = None
        self._subscribers: tuple[Subscriber, ...] = ()
        self._pause: Backpressure = None
        self._task: asyncio.Task[None] | None = None

    async def lead(self, sink: Sink, produce: Produce) -> None:
        """Start the generation, and give `sink` all of it."""
        leader = self._leader = Subscriber(self.stream, sink, self._max_lag)
        self._subscribers = (leader,)
        self._task = asyncio.get_running_loop().create_task(self._generate(produce))
        try:
            await leader.listen(self._resume)
        finally:
            self._leader = None
            self._remove(leader)
        if leader.error is not None:
            raise leader.error

    async def follow(self, stream: bool, sink: Sink) -> Subscriber:
        """Listen from the first event to the last. The subscriber tells how it ended."""
        assert self._recording is not None
        missed = self._recording.copy(self._max_lag)
        follower = Subscriber(stream, sink, self._max_lag, stream and self.stream, missed)
        self._subscribers += (follower,)
        try:
            self._dismiss_unsuited()
            self._resume()
            await follower.listen(self._resume)
        finally:
            self._remove(follower)
        return follower

    def write(self, events: list[Event]) -> Backpressure:
        shared = events
        for event in events:
            if type(event) is Text:
                continue
            if type(event) is Finish:
                self._finished = True
                self._spoiled |= event.reason in _CUT_SHORT
            elif type(event) is Extra and event.place == "envelope":
                shared = _without_identity(shared, event)
        if self._recording is not None:
            self._recording.add(shared)
            if self._recording.lost:
                self._close(None)
        if self.stats.unstorable:
            self._dismiss_unsuited()
        welcome = False
        for subscriber in self._subscribers:
            welcome |= subscriber.offer(events if subscriber is self._leader else shared)
            if subscriber.ended:
                self._remove(subscriber)
        if welcome or not self._subscribers:
            return None
        if self._pause is None or self._pause.done():
            self._pause = asyncio.get_running_loop().create_future()
            self.lookup.stalled = True
        return self._pause

    async def _generate(self, produce: Produce) -> None:
        error: BaseException | None = None
        entry = None
        try:
            await produce(self.stats, self)
            storable = self._finished and not self._spoiled and self.stats.unstorable is None
            if storable and self._recording is not None:
                entry = self._recording.to_entry(list(self.stats.dropped))
        except Exception as failure:
            error = failure
        except asyncio.CancelledError:
            error = Unavailable("The generation was cancelled.")
            raise
        finally:
            self._task = None
            self._close(entry)
            if self.stats.unstorable:
                self._dismiss_unsuited()
            subscribers, self._subscribers = self._subscribers, ()
            for subscriber in subscribers:
                subscriber.end(error)

    def _dismiss_unsuited(self) -> None:
        if self.stats.unstorable != "damaged":
            return
        self._close(None)
        for subscriber in self._subscribers:
            if subscriber is self._leader or subscriber.served:
                continue
            if not subscriber.stream:
                subscriber.end(Damaged("Streaming broke characters in the answer."))
            if subscriber.ended:
                self._remove(subscriber)

    def _resume(self) -> None:
        self.lookup.stalled = False
        if self._pause is not None and not self._pause.done():
            self._pause.set_result(None)

    def _remove(self, subscriber: Subscriber) -> None:
        if subscriber not in self._subscribers:
            return
        self._subscribers = tuple(other for other in self._subscribers if other is not subscriber)
        if not self._subscribers and self._task is not None:
            self._close(None)
            self._task.cancel()

    def _close(self, entry: bytes | None) -> None:
        if self._recording is not None:
            self._recording = None
            self._settle(self, entry)


def _without_identity(events: list[Event], envelope: Extra) -> list[Event]:
    """The events less the envelope's id and time, which each answer gets from its own front."""
    kept, fields = events.copy(), envelope.fields.copy()
    for name in _IDENTITY:
        fields.pop(name, None)
    position = kept.index(envelope)
    kept[position : position + 1] = (
        [Extra(envelope.choice, envelope.api, "envelope", fields)] if fields else []
    )
    return kept
