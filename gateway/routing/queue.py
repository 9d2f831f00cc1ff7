"""Requests that wait for a place on a replica."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from gateway.core.errors import Outcome, RateLimited
from gateway.routing.lease import Lease
from gateway.routing.stats import ReplicaStats


@dataclass(slots=True, eq=False)
class _Waiter:
    attempt: Callable[[], Lease | None]
    granted: asyncio.Future[Lease]
    since: float


class Queue:
    """First come, first served, except that retries have waited once already and go first.

    A place is handed over the moment it is free, so a newcomer finds only what no waiter can use.
    """

    def __init__(self, model: str, clock: Callable[[], float]) -> None:
        self._model = model
        self._clock = clock
        # Ordered sets.
        self._retries: dict[_Waiter, None] = {}
        self._newcomers: dict[_Waiter, None] = {}

    def __len__(self) -> int:
        return len(self._retries) + len(self._newcomers)

    async def wait(
        self, attempt: Callable[[], Lease | None], *, retry: bool, size: int, timeout: float
    ) -> Lease:
        """Wait until `attempt` gives a lease or raises."""
        if len(self) >= size:
            raise self._refusal("its queue is full")
        granted: asyncio.Future[Lease] = asyncio.get_running_loop().create_future()
        waiter = _Waiter(attempt, granted, self._clock())
        line = self._retries if retry else self._newcomers
        line[waiter] = None
        timer = granted.get_loop().call_later(timeout, self._expire, waiter, timeout)
        try:
            return await granted
        except asyncio.CancelledError:
            # The place may have been granted before the cancellation arrived.
            if not granted.cancelled() and granted.exception() is None:
                granted.result().release(Outcome.NEUTRAL)
            raise
        finally:
            timer.cancel()
            del line[waiter]

    def serve(self, freed: ReplicaStats | None = None) -> None:
        """Hand out the one place that a replica has `freed`, or else all that can be had."""
        for line in (self._retries, self._newcomers):
            for waiter in line:
                if waiter.granted.done():
                    continue
                try:
                    lease = waiter.attempt()
                except Exception as error:
                    waiter.granted.set_exception(error)
                    continue
                if lease is not None:
                    waiter.granted.set_result(lease)
                    if lease.replica.stats is freed:
                        return

    def _expire(self, waiter: _Waiter, timeout: float) -> None:
        if not waiter.granted.done():
            waiter.granted.set_exception(self._refusal(f"none came free within {timeout:g} s"))

    def _refusal(self, reason: str) -> RateLimited:
        oldest = next(iter(self._newcomers), None)
        waited = self._clock() - oldest.since if oldest else 0
        return RateLimited(
            f"Every replica of '{self._model}' is at max_concurrency, and {reason}.",
            retry_after=max(1, math.floor(waited)),
        )
