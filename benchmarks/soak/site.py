"""The servers of a soak, and how to tell that they are at rest."""

import contextlib
import time

import psutil

from tests.support.fleet import HERMES, is_at_rest, status
from tests.support.process import Gateway, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import TritonVllm, Vllm
from tests.support.replicas.process import ReplicaProcess
from tests.support.tokenizer import write_tokenizer

# For each model: the kind and number of its replicas, and its settings. The rest are defaults.
MODELS = {
    "triton": (TritonVllm, 3, {"balance": "least_busy", "max_concurrency": 4}),
    "vllm": (Vllm, 3, {"balance": "prefix"}),
    "lone": (Vllm, 1, {"api": "completions", "fallback": ["triton"]}),
}
_INSTANCES = (("native", 2), ("httpx", 1))  # Transport and workers.
_TIME_TO_REST = 30


class Site(contextlib.ExitStack):
    def start(self, folder, impostor=False):
        """With `impostor`, one replica writes another model's answers."""
        self.redis = self.enter_context(RedisServer())
        self.pools, models = {}, {}
        tokenizer = write_tokenizer(folder / "tokenizer", template=HERMES)
        for name, (kind, count, settings) in MODELS.items():
            tellers = ["impostor" if impostor and number == 2 else name for number in range(count)]
            self.pools[name] = [self.enter_context(ReplicaProcess(kind, t)) for t in tellers]
            backends = [replica.url for replica in self.pools[name]]
            models[name] = {"backends": backends, "tokenizer": tokenizer, **settings}
        config = {"redis": {"url": self.redis.url}, "models": models}
        self.gateways = []
        for transport, workers in _INSTANCES:
            own = config | {"transport": transport, "server": {"workers": workers}}
            gateway = self.enter_context(Gateway(folder / transport, own))
            wait_for(lambda g=gateway, count=workers: status(g)["workers"] == count)
            self.gateways.append(gateway)
        self._processes = [p for gateway in self.gateways for p in _family(gateway)]

    def megabytes(self):
        return sum(process.memory_info().rss for process in self._processes) / 2**20

    def descriptors(self):
        """The fewest over a while, since probes open and close connections."""
        counts = []
        for _ in range(20):
            counts.append(sum(process.num_fds() for process in self._processes))
            time.sleep(0.1)
        return min(counts)

    def unrest(self, most_descriptors):
        """What has not come back to rest, after a wait."""
        deadline = time.monotonic() + _TIME_TO_REST
        while (found := list(self._unrest(most_descriptors))) and time.monotonic() < deadline:
            time.sleep(0.5)
        return found

    def _unrest(self, most_descriptors):
        for gateway in self.gateways:
            if not is_at_rest(gateway):
                yield f"{gateway.url} still counts requests, generations or leases"
            if not status(gateway)["redis"]["up"]:
                yield f"{gateway.url} has not gone back to Redis"
            if "Traceback" in gateway.output or "A worker ended" in gateway.output:
                yield f"{gateway.url} logged a crash"
        for replica in (replica for pool in self.pools.values() for replica in pool):
            if replica.in_flight:
                yield f"{replica.url} is still generating"
        with self.redis.client() as client:
            if any(client.getrange(key, 0, 5) == b"lease:" for key in client.scan_iter()):
                yield "Redis still holds a lease"
        if (count := self.descriptors()) > most_descriptors:
            yield f"{count} descriptors are open, more than {most_descriptors}"


def _family(gateway):
    process = psutil.Process(gateway.process.pid)
    return [process, *process.children()]
