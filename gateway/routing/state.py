"""What routing knows of one model, whatever the config says."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from gateway.routing.agreement import Agreement
from gateway.routing.budget import RetryBudget
from gateway.routing.discovery import Host
from gateway.routing.queue import Queue
from gateway.routing.replica import Replica
from gateway.routing.stats import LatencyAverage, ReplicaStats

if TYPE_CHECKING:
    from gateway.routing.pool import Pool


class PoolState:
    """A model's queue, retry budget and replica state. Every config's `Pool` works on the same."""

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.name = name
        self.clock = clock
        self.queue = Queue(name, clock)
        self.agreement = Agreement(name)
        self.budget = RetryBudget()
        self.latency = LatencyAverage()
        self.pools: list[Pool] = []  # Those that run: two during a reload, the older one first.
        # An entry lasts as long as a pool lists it, or a request is in flight there.
        self.stats: WeakValueDictionary[str, ReplicaStats] = WeakValueDictionary()
        self.hosts: WeakValueDictionary[str, Host] = WeakValueDictionary()

    def replicas(self) -> dict[str, Replica]:
        """The replicas in service, by name."""
        return {replica.name: replica for pool in self.pools for replica in pool.replicas}
