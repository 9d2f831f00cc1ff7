"""A pool among simulated servers, on an event loop whose time passes only when all is idle."""

import asyncio
import contextlib
import functools
import math
import selectors
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.core.errors import Outcome, ReplicaTimeout
from gateway.core.requests import TextRequest
from gateway.routing.pool import Pool
from gateway.routing.prefixes import fingerprint
from gateway.routing.state import PoolState

HANG = object()


class _Skipping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        assert self.now < 100_000, "the test does not end"
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


def simulated(test):
    """Run an async test in simulated time. An exception lost in a task fails it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        lost = []
        with asyncio.Runner(loop_factory=_Loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: lost.append(context))
            runner.run(test(*args, **kwargs))
        assert not lost

    return run


def now():
    return asyncio.get_running_loop().time()


async def until(condition, within):
    async with asyncio.timeout(within):
        while not condition():
            await asyncio.sleep(0.05)


@dataclass
class Server:
    capabilities: Capabilities = field(
        default_factory=lambda: Capabilities(frozenset({"chat"}), "vllm", "m")
    )
    fault: object = None  # What probes meet: an exception, or HANG.
    delay: float = 0.01
    identified: int = 0
    checked: int = 0
    metrics: object = None
    metrics_read: int = 0
    # Its engine.
    hung: bool = False
    loses_work: bool = False  # Whether what it was given while hung is never answered.
    slots: object = field(default_factory=contextlib.nullcontext)
    delay_of_work: float = 0
    has_counters: bool = False
    tokens: int = 0
    canary_error: object = None
    canaries: int = 0

    async def work(self, seconds):
        is_lost = self.hung and self.loses_work
        async with self.slots:
            while self.hung or is_lost:
                await asyncio.sleep(0.1)
            for _ in range(math.ceil(10 * (seconds + self.delay_of_work))):
                await asyncio.sleep(0.1)
                self.tokens += 1

    async def read_progress(self, known):
        return self.tokens if self.has_counters else None

    async def send_canary(self, known, timeout):
        self.canaries += 1
        if self.canary_error:
            raise self.canary_error
        try:
            async with asyncio.timeout(timeout):
                await self._answer()
                await self.work(0.01)
        except TimeoutError:
            raise ReplicaTimeout("The replica made no token.") from None

    async def identify(self):
        self.identified += 1
        await self._answer()
        return self.capabilities

    async def check(self, known):
        self.checked += 1
        await self._answer()
        return known

    async def read_metrics(self, known):
        self.metrics_read += 1
        await self._answer()
        return self.metrics

    async def _answer(self):
        if self.fault is HANG:
            await asyncio.sleep(3)
            raise ReplicaTimeout("The replica did not answer within 3 s.")
        await asyncio.sleep(self.delay)
        if self.fault:
            raise self.fault


def label(replica):
    return replica.endpoint.address or replica.endpoint.url.partition("://")[2]


@dataclass
class Key:
    name: str = ""
    priority: str = "normal"
    max_concurrency: int | None = None


@dataclass
class Ask:
    only: str | None = None
    key: bytes = b""
    tried: list = field(default_factory=list)
    caller: Key = field(default_factory=Key)
    prompt: str = ""
    streams: bool = True
    has_fallback: bool = False

    @property
    def size(self):
        return len(self.prompt)

    def fingerprint(self):
        return fingerprint(TextRequest("m", "completion", {"prompt": self.prompt}))

    def can_fall_back(self):
        return self.has_fallback

    def accepts(self, replica):
        assert replica.capabilities
        return self.only is None or label(replica) in self.only

    def affinity(self):
        return self.key


class Cluster:
    """Backends are single letters, which stand for `https://a` and so on, or whole settings."""

    def __init__(self):
        self.servers = defaultdict(Server)
        self.dns = {}
        self.pool = None
        self.state = PoolState("m", clock=now)

    def build(self, backends, **settings):
        backends = [f"https://{b}" if isinstance(b, str) and len(b) == 1 else b for b in backends]
        config = ModelConfig.model_validate({"backends": backends, **settings})
        return Pool(
            self.state, config, self._prober, make_examiner=self._prober, resolver=self._resolve
        )

    async def load(self, backends, **settings):
        old, new = self.pool, self.build(backends, **settings)
        await new.start()
        self.pool = new
        if old:
            await old.close()
        return new

    def hold(self, count, **request):
        return [self.pool.try_acquire(Ask(**request)) for _ in range(count)]

    def finish(self, count, outcome=Outcome.ANSWERED, **request):
        """Make requests one after another, and return where they went."""
        went = []
        for _ in range(count):
            lease = self.pool.try_acquire(Ask(**request))
            went.append(label(lease.replica))
            lease.release(outcome, "" if outcome is Outcome.ANSWERED else "It broke.")
        return went

    def split(self, count, **request):
        return Counter(self.finish(count, **request))

    def column(self, key):
        return [replica[key] for replica in self.pool.status()["replicas"]]

    @property
    def states(self):
        return self.column("state")

    def _prober(self, endpoint, config):
        return self.servers[endpoint.address or endpoint.url.partition("://")[2]]

    async def _resolve(self, host):
        found = self.dns[host]
        if found is HANG:
            await asyncio.Event().wait()
        if isinstance(found, Exception):
            raise found
        return found


async def cluster_of(backends, **settings):
    cluster = Cluster()
    await cluster.load(backends, **settings)
    return cluster


def weighted(**weights):
    return [{"url": f"https://{name}", "weight": weight} for name, weight in weights.items()]
