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
_OUTAGE = 15  # Longer than a request waits for a replica.
# Both shorter and longer than it takes to find a replica frozen, or hung.
_DURATIONS = {"kill": _DEATH, "freeze": (0.1, 16), "hang": (0.1, 22)}
_WAYS = {
    "kill": ("kill", "start"),
    # All at once: a request under which three die in turn is rightly taken for the cause.
    "restart": ("crash", "restart"),
    "freeze": ("freeze", "thaw"),
    "hang": ("hang", "unhang"),
}
_RESTARTED = ("vllm", "llama")
_PAUSE_BETWEEN_RESTARTS = (10, 50)


@dataclass
class Fault:
    target: str  # A model, or `redis`.
    kind: str
    began: float
    ended: float = inf

    def __str__(self):
        whom = "a pool" if self.kind == "restart" else "a replica"
        return f"{self.kind} {'Redis' if self.target == 'redis' else whom}"


class Chaos:
    """One replica of a pool is spared, so that a request always has somewhere to go.

    The exception is a restart of the whole pool, which is shorter than a request waits for one.
    With `outage`, the first restart comes at once, and takes longer than that.
    """

    def __init__(self, site, seed, outage=False):
        self.faults = []
        self.reloads = 0
        self._site, self._seed = site, seed
        self.done = threading.Event()
        self._lock = threading.Lock()
        self._outage = outage
        self._hurt = set()
        self._restarting = set()

    def touched(self, model, began, ended):
        """Whether a replica of the model was harmed at some moment of that time."""
        return any(f.target == model and f.began <= ended and began <= f.ended for f in self.faults)

    def summary(self):
        return Counter(map(str, self.faults)) + Counter({"reload a gateway": self.reloads})

    def run(self, threads):
        """Returns the futures of its threads."""
        pools = self._site.pools | {"redis": [self._site.redis]}
        return [
            threads.submit(self._clear_the_cache),
            threads.submit(self._reload),
            *(threads.submit(self._restart, name, pools[name]) for name in _RESTARTED),
            *(
                threads.submit(self._torment, name, pool, number)
                for name, pool in pools.items()
                for number in range(len(pool))
            ),
        ]

    def stop(self):
        self.done.set()

    def _torment(self, name, pool, number):
        chance, server = random.Random(f"{self._seed} {name} {number}"), pool[number]
        while not self.done.wait(chance.uniform(*_PAUSE)):
            kind = chance.choice(
                ["kill", "kill", "freeze", "freeze" if name == "redis" else "hang"]
            )
            duration = chance.uniform(*_DURATIONS[kind])
            if self._may_hurt(name, server, pool):
                self._harm(Fault(name, kind, time.monotonic()), [server], duration)
                self._hurt.remove(server)

    def _restart(self, name, pool):
        chance = random.Random(f"{self._seed} {name} restart")
        if self._outage:
            self._take_down(name, pool, _OUTAGE)
        while not self.done.wait(chance.uniform(*_PAUSE_BETWEEN_RESTARTS)):
            self._take_down(name, pool, chance.uniform(*_DEATH))

    def _take_down(self, name, pool, duration):
        with self._lock:
            self._restarting.add(name)
        while self._hurt.intersection(pool):
            time.sleep(0.1)
        self._harm(Fault(name, "restart", time.monotonic()), pool, duration)
        self._restarting.remove(name)

    def _harm(self, fault, servers, duration):
        harm, cure = _WAYS[fault.kind]
        self.faults.append(fault)
        for server in servers:
            getattr(server, harm)()
        self.done.wait(duration)
        for server in servers:
            getattr(server, cure)()
        fault.ended = time.monotonic()
        self.done.wait(_RECOVERY)

    def _may_hurt(self, name, server, pool):
        with self._lock:
            if name in self._restarting:
                return False
            others = set(pool) - {server}
            if others and others <= self._hurt:
                return False
            self._hurt.add(server)
            return True

    def _reload(self):
        chance = random.Random(f"{self._seed} reload")
        while not self.done.wait(chance.uniform(*_PAUSE)):
            gateway = chance.choice(self._site.gateways)
            edit = {"limits": {"tools": chance.randint(1000, 2000)}}  # It changes no answer.
            gateway.write_config(gateway.config | edit)
            self.reloads += 1

    def _clear_the_cache(self):
        chance = random.Random(f"{self._seed} clear")
        while not self.done.wait(chance.uniform(*_PAUSE)):
            response = chance.choice(self._site.gateways).http.delete("/admin/cache")
            assert response.status_code in (200, 503), response.text
