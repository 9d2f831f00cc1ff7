"""The servers of a soak, and how to tell that they are at rest."""

import contextlib
import resource
import time

import psutil

from tests.support.fleet import HERMES, is_at_rest, status
from tests.support.process import Gateway, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import LlamaCpp, TritonVllm, Vllm
from tests.support.replicas.process import ReplicaProcess
from tests.support.tokenizer import write_tokenizer

# For each model: the kind and number of its replicas, and its settings. The rest are defaults.
MODELS = {
    "triton": (TritonVllm, 3, {"balance": "least_busy", "max_concurrency": 16}),
    "vllm": (Vllm, 3, {"balance": "adaptive"}),
    "llama": (LlamaCpp, 2, {"balance": "prefix", "max_total_concurrency": 48}),
    "lone": (Vllm, 1, {"api": "completions", "fallback": ["triton"]}),
}
# For each key, its settings. A key's secret is its name, repeated.
KEYS = {
    "chat": {"priority": "high"},
    "team": {},
    "batch": {"priority": "low", "max_concurrency": 64},
    "outsized": {},
}
_WITH_COUNTERS = "vllm"  # The others can show progress only by their answers.
_CONTEXT = 8192
_MEMORY_CAP = 2 * 2**30  # For each process.
# For each transport, the settings of its gateway's `server`.
_INSTANCES = {"native": {"workers": 2}, "httpx": {"workers": 1, "stream_interval": "20ms"}}
# Otherwise glibc keeps the blocks of outsized bodies for reuse, which would look like a leak.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "131072"}
_TIME_TO_REST = 30
_CRASHES = ("Traceback", "A worker ended", "MemoryError")


def authorization(key):
    return {"authorization": f"Bearer {key * 8}"}


class Site(contextlib.ExitStack):
    def start(self, folder, impostor=False):
        """With `impostor`, one replica writes another model's answers."""
        self.redis = self.enter_context(RedisServer())
        self.pools, models = {}, {}
        tokenizer = write_tokenizer(folder / "tokenizer", template=HERMES)
        for name, (kind, count, settings) in MODELS.items():
            tellers = ["impostor" if impostor and number == 2 else name for number in range(count)]
            options = {"counters": True} if name == _WITH_COUNTERS else {}
            self.pools[name] = [
                self.enter_context(ReplicaProcess(kind, teller, **options)) for teller in tellers
            ]
            backends = [replica.url for replica in self.pools[name]]
            models[name] = {"backends": backends, "tokenizer": tokenizer, **settings}
            models[name]["context_length"] = _CONTEXT
        keys = [{"name": name, "key": name * 8, **KEYS[name]} for name in KEYS]
        keys.append({"name": "admin", "key": "admin" * 8, "admin": True})
        config = {"redis": {"url": self.redis.url}, "keys": keys, "models": models}
        self.gateways = []
        for transport, server in _INSTANCES.items():
            own = config | {"transport": transport, "server": server}
            gateway = self.enter_context(Gateway(folder / transport, own, env=_MALLOC))
            gateway.http.headers.update(authorization("admin"))
            wait_for(lambda g=gateway, count=server["workers"]: status(g)["workers"] == count)
            self.gateways.append(gateway)
        self._started = [p for gateway in self.gateways for p in _family(gateway)]
        for process in self._processes:
            process.rlimit(resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))

    def cpu_seconds(self):
        """Of the gateways."""
        return sum(sum(process.cpu_times()[:2]) for process in self._processes)

    @property
    def _processes(self):
        """Without a worker that has died, which `unrest` reports."""
        return [process for process in self._started if process.is_running()]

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
            report = status(gateway)
            replicas = (each for model in report["models"].values() for each in model["replicas"])
            if any(each["load"] and each["load"]["requests"] for each in replicas):
                yield f"{gateway.url} still counts load for `adaptive`"
            if report["config"]["failures"]:
                yield f"{gateway.url} failed to reload"
            if not report["redis"]["up"]:
                yield f"{gateway.url} has not gone back to Redis"
            output = gateway.output
            if any(word in output for word in _CRASHES):
                yield f"{gateway.url} logged a crash"
        for replica in (replica for pool in self.pools.values() for replica in pool):
            if replica.in_flight:
                yield f"{replica.url} is still generating"
        with self.redis.client() as client:
            keys = client.scan_iter(_type="string")
            if any(client.getrange(key, 0, 5) == b"lease:" for key in keys):
                yield "Redis still holds a cache lock"
            if client.keys("*:places:*"):
                yield "Redis still holds places"
        if (count := self.descriptors()) > most_descriptors:
            yield f"{count} descriptors are open, more than {most_descriptors}"


def _family(gateway):
    process = psutil.Process(gateway.process.pid)
    return [process, *process.children()]
