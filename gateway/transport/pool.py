"""What is kept between requests: idle connections, and each endpoint's `Target`."""

import asyncio
from time import monotonic
from typing import Generic, Protocol, TypeVar

from gateway.core.http import Endpoint
from gateway.transport.target import Target

# Together under the 5 s after which uvicorn and llama.cpp close an idle connection themselves.
_IDLE_TIME = 3.0
_SWEEP_INTERVAL = 1.0


class Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


class ConnectionPool(Generic[C]):
    """One timer serves all of it, and stops when there is nothing left to forget."""

    def __init__(self) -> None:
        self._targets: dict[Endpoint, Target] = {}
        # For each endpoint, its connections and since when they have been idle, oldest first.
        self._idle: dict[Endpoint, dict[C, float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def target(self, endpoint: Endpoint) -> Target:
        target = self._targets.get(endpoint)
        if target is None:
            target = Target(endpoint)
            if not self._closed:
                self._targets[endpoint] = target
                self._sweep_later()
        return target

    def take(self, endpoint: Endpoint) -> C | None:
        """The connection that was used last, so that those left from a burst can expire."""
        idle = self._idle.get(endpoint)
        return idle.popitem()[0] if idle else None

    def put(self, endpoint: Endpoint, connection: C) -> None:
        if self._closed:
            connection.close()
        elif endpoint in self._idle:
            self._idle[endpoint][connection] = monotonic()
        else:
            self._idle[endpoint] = {connection: monotonic()}
            self._sweep_later()

    def discard(self, endpoint: Endpoint, connection: C) -> None:
        if idle := self._idle.get(endpoint):
            idle.pop(connection, None)

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self._forget(idle_before=float("inf"))

    def _sweep_later(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_SWEEP_INTERVAL, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self._forget(idle_before=monotonic() - _IDLE_TIME)
        if self._idle:
            self._sweep_later()

    def _forget(self, idle_before: float) -> None:
        for idle in self._idle.values():
            for connection in [each for each, since in idle.items() if since < idle_before]:
                del idle[connection]
                connection.close()
        self._idle = {endpoint: idle for endpoint, idle in self._idle.items() if idle}
        self._targets = {key: target for key, target in self._targets.items() if key in self._idle}
