"""Harms the servers, each at its own random times, and mends them again."""

import random
import threading
import time
from collections import Counter
from dataclasses import dataclass
from math import inf

# After a cure, a gateway may take this many seconds to notice it.
_RECOVERY = 5
_PAUSE = (2, 14)
_DEATH = (0, 3)
# Both shorter and longer than it takes to find a replica frozen.
_FREEZE = (0.1, 16)


@dataclass
class Fault:
    target: str  # A model, or `redis`.
    kind: str
    began: float
    ended: float = inf


class Chaos:
    """Two replicas of three may be out at once, so a request always has somewhere to go.

    If `ruthless`, nothing is spared.
    """

    def __init__(self, site, seed, ruthless=False):
        self.faults = []
        self._site, self._seed = site, seed
        self._done = threading.Event()
        self._lock = threading.Lock()
        self._ruthless = ruthless
        self._hurt = set()

    def touched(self, model, began, ended):
        """Whether a replica of the model was dead or frozen at some moment of that time."""
        return any(f.target == model and f.began <= ended and began <= f.ended for f in self.faults)

    def summary(self):
        return Counter((f.target == "redis", f.kind) for f in self.faults)

    def run(self, threads):
        """Returns the futures of its threads."""
        pools = self._site.pools | {"redis": [self._site.redis]}
        return [
            threads.submit(self._clear_the_cache),
            *(
                threads.submit(self._torment, name, pool, number)
                for name, pool in pools.items()
                for number in range(len(pool))
            ),
        ]

    def stop(self):
        self._done.set()

    def _torment(self, name, pool, number):
        chance, server = random.Random(f"{self._seed} {name} {number}"), pool[number]
        while not self._done.wait(chance.uniform(*_PAUSE)):
            kind = chance.choice(["kill", "kill", "freeze"])
            duration = chance.uniform(*(_DEATH if kind == "kill" else _FREEZE))
            if not self._may_hurt(server, pool):
                continue
            self.faults.append(fault := Fault(name, kind, time.monotonic()))
            harm, cure = (
                (server.kill, server.start) if kind == "kill" else (server.freeze, server.thaw)
            )
            harm()
            self._done.wait(duration)
            cure()
            fault.ended = time.monotonic()
            self._done.wait(_RECOVERY)
            self._hurt.remove(server)

    def _may_hurt(self, server, pool):
        with self._lock:
            others = set(pool) - {server}
            if others and others <= self._hurt and not self._ruthless:
                return False
            self._hurt.add(server)
            return True

    def _clear_the_cache(self):
        chance = random.Random(f"{self._seed} clear")
        while not self._done.wait(chance.uniform(*_PAUSE)):
            response = chance.choice(self._site.gateways).http.delete("/admin/cache")
            assert response.status_code in (200, 503), response.text
