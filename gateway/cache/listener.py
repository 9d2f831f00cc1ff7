"""One client of a generation, reading at its own pace."""

import asyncio
from collections.abc import Callable

from gateway.cache.entry import Recording
from gateway.cache.replay import cleared, replay
from gateway.core.errors import GatewayError
from gateway.core.events import Backpressure, Event, Sink
from gateway.core.record import Record


class FellBehind(GatewayError):
    status = 503
    code = "reader_too_slow"


class Subscriber:
    """Gets batches straight from the socket while it keeps up, and from its `lag` otherwise.

    One that is not `live` gets nothing until the answer is whole, so it can still start afresh.
    """

    __slots__ = (
        "_backlog",
        "_before_first",
        "_lag",
        "_max_lag",
        "_sink",
        "_waiter",
        "ended",
        "error",
        "live",
        "record",
        "served",
    )

    def __init__(
        self,
        record: Record,
        sink: Sink,
        max_lag: int,
        live: bool = True,
        missed: Recording | None = None,
        before_first: Callable[[], None] | None = None,
    ) -> None:
        self.record = record
        self.live = live
        self.served = False  # Whether its sink has had anything.
        self.ended = False
        self.error: BaseException | None = None
        self._sink = sink
        self._max_lag = max_lag
        self._lag = missed
        self._before_first = before_first
        self._backlog: Backpressure = None
        self._waiter: asyncio.Future[None] | None = None

    def write(self, events: list[Event]) -> Backpressure:
        if not self.served:
            self.served = True
            if self._before_first:
                self._before_first()
        return self._sink.write(events)

    def offer(self, events: list[Event]) -> bool:
        """Take a batch, and return whether more would be welcome now."""
        if self._lag is None:
            self._backlog = self._sink.write(events) if self.served else self.write(events)
            if self._backlog is None:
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
            if self._backlog is not None:
                await cleared(self._backlog)
            events = [] if lag.lost else lag.take()
            if not events:
                break
            self._backlog = await replay(events, self) if self.record.stream else self.write(events)
        self._lag = self._backlog = None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
