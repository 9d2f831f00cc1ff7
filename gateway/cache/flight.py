"""One generation under way, and the clients who listen to it."""

import asyncio
from collections.abc import Awaitable, Callable

from gateway.cache.entry import Recording
from gateway.cache.listener import Subscriber
from gateway.cache.store import Lookup
from gateway.core.errors import GatewayError, Unavailable
from gateway.core.events import Backpressure, Event, Extra, Finish, Sink
from gateway.core.record import Record

Produce = Callable[[Record, Sink], Awaitable[None]]

_MAX_LAG = 8 * 2**20  # How far a client may fall behind the fastest, in stored bytes.
_IDENTITY = ("id", "created")
_CUT_SHORT = ("abort", "error")


class Damaged(GatewayError):
    """Streaming broke the answer, and this follower could have it whole."""


class SharedGeneration:
    """It has a task of its own, so that it outlives the request that started it.

    The fastest listener sets the pace, and the last to leave cancels it. `settle` is called once,
    when nobody may join any more: with the entry, if there is one to store.
    """

    __slots__ = (
        "_finished",
        "_front_dropped",
        "_leader",
        "_listeners",
        "_max_lag",
        "_pause",
        "_record",
        "_recording",
        "_settle",
        "_spoiled",
        "_task",
        "lookup",
    )

    def __init__(
        self,
        lookup: Lookup,
        record: Record,
        max_entry: int,
        settle: Callable[["SharedGeneration", bytes | None], None],
    ) -> None:
        self.lookup = lookup
        self._record = record
        self._front_dropped = record.dropped
        self._settle = settle
        self._recording: Recording | None = Recording(max_entry)
        self._max_lag = max_entry + _MAX_LAG
        self._finished = self._spoiled = False
        self._leader: Subscriber | None = None
        self._listeners: tuple[Subscriber, ...] = ()
        self._pause: Backpressure = None
        self._task: asyncio.Task[None] | None = None

    async def lead(self, sink: Sink, produce: Produce) -> None:
        leader = self._leader = Subscriber(self._record, sink, self._max_lag)
        self._listeners = (leader,)
        self._task = asyncio.get_running_loop().create_task(self._generate(produce))
        try:
            await leader.listen(self._resume)
        finally:
            self._leader = None
            self._remove(leader)
        if leader.error is not None:
            raise leader.error

    async def follow(self, record: Record, sink: Sink) -> Subscriber:
        """Listen from the first event to the last. The listener tells how it ended."""
        assert self._recording is not None

        def copy_headers() -> None:
            record.backend, record.fallback = self._record.backend, self._record.fallback
            record.note_dropped(self._dropped())

        live = record.stream and self._record.stream
        missed = self._recording.copy(self._max_lag)
        follower = Subscriber(record, sink, self._max_lag, live, missed, copy_headers)
        self._listeners += (follower,)
        record.leader = self._record
        try:
            self._dismiss_unsuited()
            self._resume()
            await follower.listen(self._resume)
        finally:
            record.leader, record.waiting = None, self._record.waiting
            self._remove(follower)
        return follower

    @property
    def stream(self) -> bool:
        return self._record.stream

    def write(self, events: list[Event]) -> Backpressure:
        shared = events
        for event in events:
            if type(event) is Finish:
                self._finished = True
                self._spoiled |= event.reason in _CUT_SHORT
            elif type(event) is Extra and event.place == "envelope":
                shared = _without_identity(events)
        if self._recording is not None:
            self._recording.add(shared)
            if self._recording.lost:
                self._close(None)
        if self._record.unstorable:
            self._dismiss_unsuited()
        welcome = False
        for listener in self._listeners:
            welcome |= listener.offer(events if listener is self._leader else shared)
            if listener.ended:
                self._remove(listener)
        if welcome or not self._listeners:
            return None
        if self._pause is None or self._pause.done():
            self._pause = asyncio.get_running_loop().create_future()
            self.lookup.stalled = True
        return self._pause

    async def _generate(self, produce: Produce) -> None:
        error: BaseException | None = Unavailable("The generation was cancelled.")
        entry = None
        try:
            await produce(self._record, self)
            storable = self._finished and not self._spoiled and self._record.unstorable is None
            if storable and self._recording is not None:
                entry = self._recording.to_entry(self._dropped())
            error = None
        except Exception as failure:
            error = failure
        finally:
            self._task = None
            self._close(entry)
            self._dismiss_unsuited()
            listeners, self._listeners = self._listeners, ()
            for listener in listeners:
                listener.end(error)

    def _dismiss_unsuited(self) -> None:
        if self._record.unstorable != "damaged":
            return
        self._close(None)
        for listener in self._listeners:
            if listener is self._leader or listener.served:
                continue
            if not listener.record.stream:
                listener.end(Damaged("Streaming broke characters in the answer."))
            if listener.ended:
                self._remove(listener)

    def _dropped(self) -> list[str]:
        """Without those of the leader's front, which another client may not have sent."""
        fronts = set(self._front_dropped)
        return [name for name in self._record.dropped if name not in fronts]

    def _resume(self) -> None:
        self.lookup.stalled = False
        if self._pause is not None and not self._pause.done():
            self._pause.set_result(None)

    def _remove(self, listener: Subscriber) -> None:
        if listener not in self._listeners:
            return
        self._listeners = tuple(other for other in self._listeners if other is not listener)
        if not self._listeners and self._task is not None:
            self._close(None)
            self._task.cancel()

    def _close(self, entry: bytes | None) -> None:
        if self._recording is not None:
            self._recording = None
            self._settle(self, entry)


def _without_identity(events: list[Event]) -> list[Event]:
    """Each answer gets its own id and time from its front."""
    kept: list[Event] = []
    for event in events:
        if type(event) is not Extra or event.place != "envelope":
            kept.append(event)
        elif fields := {key: value for key, value in event.fields.items() if key not in _IDENTITY}:
            kept.append(Extra(event.choice, event.api, "envelope", fields))
    return kept
