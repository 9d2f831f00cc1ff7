"""Asks replicas for their own load figures, which show traffic that bypasses the gateway."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from gateway.core.capabilities import Capabilities, Prober
from gateway.core.engines import EngineMetrics
from gateway.core.errors import GatewayError
from gateway.routing.adaptive import Adaptive
from gateway.routing.replica import Replica

_AT_ONCE = 16
_ROUNDS_IN_A_JOB = 8
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# A metrics page is work for the replica too, which should spend at most this share of time on it.
_MAX_EFFORT = 0.02
_LINGER = 20.0


class ReportingProber(Prober, Protocol):
    """A prober that also reads its replica's metrics."""

    async def read_metrics(self, capabilities: Capabilities) -> EngineMetrics | None:
        """None if the replica has none. Raises `GatewayError`."""


class ReportPoller:
    """Polls a few replicas at a time, in turn, and only while the pool has requests."""

    def __init__(
        self,
        adaptive: Adaptive,
        replicas: Callable[[], Sequence[Replica]],
        read: Callable[[Replica], Awaitable[EngineMetrics | None]],
        processes: Callable[[], int],
    ) -> None:
        self._adaptive = adaptive
        self._replicas = replicas
        self._read = read
        self._processes = processes
        self._turns = itertools.count()
        self._wanted = False
        self._task: asyncio.Task[None] | None = None

    def want(self, *, once: bool = False) -> None:
        """Call for every request, and `once` when the pool starts."""
        self._wanted |= not once
        if self._task is None:
            self._task = asyncio.create_task(self._keep_polling())

    async def close(self) -> None:
        """Stop polling."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _poll(self) -> float:
        """One round. Returns the time that the quickest replica took."""
        replicas = self._replicas()
        chosen = [replicas[next(self._turns) % len(replicas)] for _ in replicas[:_AT_ONCE]]
        asked = [self._ask(replica) for replica in chosen if replica.health.healthy]
        return min(await asyncio.gather(*asked), default=0.0)

    async def _keep_polling(self) -> None:
        idle = _LINGER
        while True:
            took = await self._poll()
            if self._wanted:
                idle, self._wanted = 0.0, False
            elif idle >= _LINGER:
                break
            pause = max(self._adaptive.duration / _ROUNDS_IN_A_JOB, took / _MAX_EFFORT)
            pause = min(max(pause * self._processes(), _SHORTEST_PAUSE, idle / 2), _LONGEST_PAUSE)
            await asyncio.sleep(pause)
            idle += pause
        self._task = None

    async def _ask(self, replica: Replica) -> float:
        time = asyncio.get_running_loop().time
        began, load = time(), self._adaptive.loads.get(replica.name)
        if load is None:
            return 0.0
        # Whatever was there at any moment of the exchange may be in the figures.
        jobs, pending, placed = load.jobs, load.pending, load.placed
        try:
            metrics = await self._read(replica) or EngineMetrics()
        except GatewayError:
            metrics = EngineMetrics()  # Its health is the monitor's business.
        since = load.placed - placed
        self._adaptive.hear(load, metrics, jobs + since, pending + since)
        return time() - began
