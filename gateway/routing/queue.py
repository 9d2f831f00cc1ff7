"""Requests that wait for a place on a replica: by priority, and fairly between keys."""

import asyncio
import enum
import math
from bisect import insort
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gateway.core.errors import GatewayError, Outcome, RateLimited, Unavailable
from gateway.routing.adaptive import Plans

if TYPE_CHECKING:
    from gateway.routing.lease import Lease

_LEVELS = {"high": 1, "normal": 2, "low": 3}  # Retries have waited once already, and are 0.
# A priority that has been passed over this often gets the next place, so that it never starves.
_MAX_PASSED = 16
# A key's work is its prompts' bytes, plus this many for each second that it holds a place.
_BYTES_A_SECOND = 2000
_RECHECK = 0.25


class Wait(enum.Enum):
    """Why a request has no place yet. The values go into its refusal."""

    # These say nothing of other requests.
    UNSUITED = "Every replica of '{model}' that can take the request is busy"
    # These hold for the later requests of its key.
    KEY = "The key '{key}' is at its max_concurrency"
    OUTAGE = "No replica of '{model}' is up"
    # These hold for all requests of its `kind`.
    FULL = "Every replica of '{model}' is at max_concurrency"
    SATURATED = "Every replica of '{model}' is saturated"


@dataclass(slots=True, eq=False)
class Waiter:
    """One request in the queue."""

    attempt: "Callable[[Plans], Lease | Wait]"  # May raise, which ends the wait.
    key: str
    priority: str
    retry: bool
    kind: Hashable  # Requests of one kind find the same replicas full.
    size: int
    since: float
    rank: float  # Its order among its key's requests.
    timeout: float
    reason: Wait = Wait.SATURATED
    granted: "asyncio.Future[Lease]" = field(init=False)
    timer: asyncio.TimerHandle = field(init=False)


@dataclass(slots=True, eq=False)
class _Lane:
    """The waiters of one priority, key and kind, in the order of their ranks."""

    level: int
    key: str
    kind: Hashable
    waiters: list[Waiter] = field(default_factory=list)


class Queue:
    """Gives each free place to the highest priority, and in it to the key that has had least work.

    This is start-time fair queueing. Work is counted only while somebody waits, so a key is not
    punished for using an idle pool, and cannot save up either.
    """

    def __init__(self, model: str, clock: Callable[[], float]) -> None:
        # How soon a place may come free without anybody's saying so.
        self.recheck_after: Callable[[], float] | None = None
        self.outage_began: float | None = None  # Set while requests wait for a replica to be up.
        self._model = model
        self._clock = clock
        self._lanes: dict[tuple[int, str, Hashable], _Lane] = {}
        self._waiting: Counter[str] = Counter()  # By key.
        self._length = 0
        self._work: dict[str, float] = {}
        self._front = [0.0] * 4  # For each level, the work of the key that was last served.
        self._passed = [0] * 4
        self._moved_at = self._outage_at = -math.inf
        self._recheck: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return self._length

    @property
    def in_outage(self) -> bool:
        """Whether its requests wait because no replica is up."""
        return self.outage_began is not None

    def by_priority(self) -> dict[str, int]:
        """How many requests of each priority wait."""
        counts = dict.fromkeys(_LEVELS, 0)
        for lane in self._lanes.values():
            counts[lane.waiters[0].priority] += len(lane.waiters)
        return counts

    async def wait(self, waiter: Waiter, size: int) -> "Lease":
        """Wait until `attempt` gives a lease or raises. Each key may have `size` waiting."""
        loop = asyncio.get_running_loop()
        waiter.granted = loop.create_future()
        granted = waiter.granted
        left = waiter.since + waiter.timeout - self._clock()
        waiter.timer = loop.call_later(left, self._expire, waiter)
        lane = self._enter(waiter)
        try:
            self.serve()
            if not granted.done() and self._waiting[waiter.key] > size:
                raise self._refusal(waiter, "its queue is full")
            return await granted
        except asyncio.CancelledError:
            # The place may have been granted before the cancellation arrived.
            if not granted.cancelled() and granted.exception() is None:
                granted.result().release(Outcome.NEUTRAL)
            raise
        finally:
            waiter.timer.cancel()
            if waiter in lane.waiters:
                self._leave(lane, waiter)

    def serve(self) -> None:
        """Hand out all the places that can be had."""
        if not self._length:
            return
        plans: Plans = {}
        is_out = False
        lanes = dict.fromkeys(self._lanes.values(), 0)  # How many of its waiters were skipped.
        while lanes:
            lane = min(lanes, key=self._turn) if len(lanes) > 1 else next(iter(lanes))
            if lanes[lane] >= len(lane.waiters):
                del lanes[lane]
                continue
            reason = self._offer(lane, lane.waiters[lanes[lane]], plans)
            if reason is Wait.UNSUITED:
                lanes[lane] += 1
            elif reason in (Wait.FULL, Wait.SATURATED):
                lanes = {other: at for other, at in lanes.items() if other.kind != lane.kind}
            elif reason is not None:
                is_out |= reason is Wait.OUTAGE
                del lanes[lane]
        # Only now: a request that may fall back leaves the queue while the outage goes on.
        self._note_outage(is_out)
        if self._length and self._recheck is None:
            pause = self.recheck_after() if self.recheck_after else _RECHECK
            self._recheck = asyncio.get_running_loop().call_later(pause, self._serve_again)

    def charge(self, key: str, seconds: float) -> None:
        """Count the time for which a key's request held its place."""
        if key in self._work:
            self._work[key] += seconds * _BYTES_A_SECOND

    def _serve_again(self) -> None:
        self._recheck = None
        self.serve()

    def _turn(self, lane: _Lane) -> tuple[int, float, float]:
        level = -1 if self._passed[lane.level] >= _MAX_PASSED else lane.level
        rank = lane.waiters[0].rank if lane.waiters else 0
        return level, self._work.get(lane.key, 0) if lane.level else 0, rank

    def _offer(self, lane: _Lane, waiter: Waiter, plans: Plans) -> Wait | None:
        """Why the waiter goes on waiting, or None if it has left."""
        if not waiter.granted.done():
            try:
                outcome = waiter.attempt(plans)
            except Exception as error:
                waiter.granted.set_exception(error)
            else:
                if isinstance(outcome, Wait):
                    waiter.reason = outcome
                    return outcome
                waiter.granted.set_result(outcome)
                self._count_grant(lane, waiter)
        self._leave(lane, waiter)
        return None

    def _note_outage(self, is_out: bool) -> None:
        if not is_out:
            self.outage_began = None
            return
        self._outage_at = self._clock()
        if self.outage_began is None:
            self.outage_began = self._outage_at

    def _count_grant(self, lane: _Lane, waiter: Waiter) -> None:
        self._moved_at = self._clock()
        self._front[lane.level] = self._work[lane.key]
        self._work[lane.key] += waiter.size + 1
        waiting = {other.level for other in self._lanes.values()}
        for level in range(lane.level + 1, len(self._passed)):
            self._passed[level] = self._passed[level] + 1 if level in waiting else 0
        self._passed[lane.level] = 0

    def _enter(self, waiter: Waiter) -> _Lane:
        level, key = _LEVELS[waiter.priority], waiter.key
        if not self._waiting[key]:
            self._work[key] = max(self._work.get(key, 0), self._front[level])
        name = (0 if waiter.retry else level, key, waiter.kind)
        lane = self._lanes.get(name) or self._lanes.setdefault(name, _Lane(*name))
        if lane.waiters:
            waiter.reason = lane.waiters[0].reason
        insort(lane.waiters, waiter, key=lambda each: each.rank)
        self._waiting[key] += 1
        self._length += 1
        return lane

    def _leave(self, lane: _Lane, waiter: Waiter) -> None:
        lane.waiters.remove(waiter)
        self._waiting[lane.key] -= 1
        self._length -= 1
        if not lane.waiters:
            del self._lanes[lane.level, lane.key, lane.kind]
        if not self._length:
            self.outage_began = None
            self._waiting.clear()
            self._work.clear()
            self._front, self._passed = [0.0] * 4, [0] * 4

    def _expire(self, waiter: Waiter) -> None:
        """The timeout does not run during an outage, nor for low priority while the queue moves."""
        if waiter.granted.done():
            return
        now = self._clock()
        start = now if self.in_outage else self._outage_at
        if waiter.priority == "low":
            start = max(start, self._moved_at)
        if (left := start + waiter.timeout - now) > 0:
            waiter.timer = asyncio.get_running_loop().call_later(left, self._expire, waiter)
        else:
            what = f"no place came free within {waiter.timeout:g} s"
            waiter.granted.set_exception(self._refusal(waiter, what))

    def _refusal(self, waiter: Waiter, what: str) -> GatewayError:
        own = (lane for lane in self._lanes.values() if lane.key == waiter.key)
        waited = self._clock() - min(lane.waiters[0].since for lane in own)
        cause = waiter.reason.value.format(model=self._model, key=waiter.key)
        refusal = Unavailable if waiter.reason is Wait.OUTAGE else RateLimited
        return refusal(f"{cause}, and {what}.", retry_after=max(1, math.floor(waited)))
