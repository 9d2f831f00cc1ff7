"""What routing keeps of one model across reloads: its replicas, queue and retry budget."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from gateway.config.models import RetryConfig
from gateway.routing.agreement import Agreement
from gateway.routing.discovery import Host
from gateway.routing.monitor import ProbeBudget
from gateway.routing.peers import Ledger, Peers
from gateway.routing.places import PlaceRegistry
from gateway.routing.queue import Queue
from gateway.routing.replica import Replica
from gateway.routing.stats import AnswerHistory, ReplicaStats
from gateway.shared.redis import RedisLink

if TYPE_CHECKING:
    from gateway.routing.pool import Pool

_WINDOW = 10  # Seconds, of the retry budget.
_FREED_REMEMBERED = 4


@dataclass(slots=True)
class _Second:
    """The counts of one second of a `RetryBudget`."""

    end: float
    requests: int = 0
    retries: int = 0


class RetryBudget:
    """Bounds a pool's retries to a share of its recent requests, so that load cannot multiply."""

    def __init__(self) -> None:
        self._seconds = deque([_Second(float("-inf"))], maxlen=_WINDOW)

    def count_request(self, now: float) -> None:
        """Count a first attempt."""
        self._current(now).requests += 1

    def spend(self, config: RetryConfig, now: float) -> bool:
        """Count a retry, if the budget allows one."""
        current = self._current(now)
        recent = [second for second in self._seconds if second.end > now - _WINDOW]
        allowed = config.floor + config.budget * sum(second.requests for second in recent)
        if sum(second.retries for second in recent) + 1 > allowed:
            return False
        current.retries += 1
        return True

    def _current(self, now: float) -> _Second:
        if now >= self._seconds[-1].end:
            self._seconds.append(_Second(now + 1))
        return self._seconds[-1]


class Fleet:
    """What all of a process's pools share with one another, and through Redis with its peers."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.peers = Peers(clock)
        self.places = PlaceRegistry()
        self.probe_budget = ProbeBudget()

    def connect(self, redis: RedisLink, *, adaptive: bool) -> None:
        """Call when a config takes effect. Load is shared only if one of its models is adaptive."""
        self.places.redis = redis if redis.configured else None
        self.peers.connect(self.places.redis if adaptive else None)


class PoolState:
    """A model's queue, retry budget and replica state. Every config's `Pool` works on the same."""

    def __init__(
        self, name: str, fleet: Fleet | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.name = name
        self.clock = clock
        self.queue = Queue(name, clock)
        self.agreement = Agreement(name)
        self.fleet = fleet or Fleet(clock)
        self.ledger = Ledger(name, self.fleet.peers, self.queue.serve)
        # Where room was last made. A large, full pool looks there first.
        self.freed: deque[Replica] = deque(maxlen=_FREED_REMEMBERED)
        self.budget = RetryBudget()
        self.history = AnswerHistory()
        self.pools: list[Pool] = []  # Those that run: two during a reload, the older one first.
        # An entry lasts as long as a pool lists it, or a request is in flight there.
        self.stats: WeakValueDictionary[str, ReplicaStats] = WeakValueDictionary()
        self.hosts: WeakValueDictionary[str, Host] = WeakValueDictionary()

    def replicas(self) -> dict[str, Replica]:
        """The replicas in service, by name."""
        return {replica.name: replica for pool in self.pools for replica in pool.replicas}
