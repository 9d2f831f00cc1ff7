"""One run: simulated replicas, a router in front of them, and clients that time every answer."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from benchmarks.fleet.engine import WORD, Connection, Engine
from benchmarks.fleet.workload import Request, batch_request
from benchmarks.overhead.servers import ALL_CORES, ROOT, Server, Servers
from gateway.config.schema import Config
from gateway.core.errors import GatewayError
from gateway.core.http import Endpoint, HttpRequest, Transport
from gateway.transport import create_transport
from tests.support.ports import free_port

_TIGHT = "--balance-abs-threshold 4 --balance-rel-threshold 1.2"
# The flags to try for each peer. smg's interval is about its default, in simulated time.
PEERS = {
    "smg": [f"--policy cache_aware --load-monitor-interval 1 {more}" for more in ("", _TIGHT)],
    "vllm-router": [f"--policy cache_aware {more}" for more in ("", _TIGHT)],
}
_CHAT_KEY, _BATCH_KEY = "sk-benchmark-chat-0123456789", "sk-benchmark-batch-0123456789"
_PATIENCE = 200  # Simulated seconds after the last arrival. An answer that is later is lost.
_GREETING = Request(0, (0,), 8, 1)


@dataclass(frozen=True)
class Scenario:
    replicas: int = 8
    instances: int = 1
    slow: int = 0  # Replicas at half speed.
    bypass: int = 0  # Connections of a batch job straight to the last two replicas.
    batch: int = 0  # Connections of a batch job through the router.
    batch_priority: str = "low"


@dataclass(frozen=True)
class Result:
    """Times are simulated seconds."""

    first_tokens: list[float]
    answers: list[float]
    lost: int
    cached: float
    batch_rate: float

    @property
    def first_token(self) -> float:
        return statistics.fmean(self.first_tokens)

    @property
    def p99(self) -> float:
        return sorted(self.first_tokens)[len(self.first_tokens) * 99 // 100]

    @property
    def answer(self) -> float:
        return statistics.fmean(self.answers)


class _Routers(Servers):
    def start(self, router: str, scenario: Scenario, urls: list[str]) -> list[Server]:
        """`router` is a peer's name with its flags, or a value of `balance`."""
        name, *flags = router.split()
        if name in PEERS:
            return [self._peer(name, flags, urls) for _ in range(scenario.instances)]
        keys = [
            {"name": "chat", "key": _CHAT_KEY},
            {"name": "batch", "key": _BATCH_KEY, "priority": scenario.batch_priority},
        ]
        config = {"models": {"m": {"backends": urls, "balance": name}}, "keys": keys}
        if scenario.instances > 1:
            config["redis"] = {"url": f"redis://127.0.0.1:{self.redis().port}"}
        return [self.gateway(config, cores=ALL_CORES) for _ in range(scenario.instances)]

    def _peer(self, name: str, flags: list[str], urls: list[str]) -> Server:
        port = free_port()
        command = [ROOT / ".servers" / name / "bin" / name]
        command += ["launch", "--disable-tokenizer-autoload"] if name == "smg" else []
        command += ["--host", "127.0.0.1", "--port", port, "--worker-urls", *urls]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        return self._start([*command, *flags], port, ALL_CORES, "/v1/models")


class _Stopwatch:
    """Receives one answer, and notes when its first token came."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.body = bytearray()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        pass

    def on_body(self, data: bytes) -> None:
        self.body += data
        if self.first is None and WORD.encode() in self.body:
            self.first = time.monotonic()


async def _ask(network: Transport, to: Endpoint, request: Request) -> tuple[float, float] | None:
    """The seconds to the first token and to the end, or None unless the answer is whole."""
    http = HttpRequest("POST", "/v1/chat/completions", request.body())
    watch, began = _Stopwatch(), time.monotonic()
    with contextlib.suppress(GatewayError):
        await network.send(to, http, watch)
        if b"[DONE]" in watch.body and watch.body.count(WORD.encode()) == request.output_tokens:
            return watch.first - began, time.monotonic() - began
    return None


async def _keep_asking(network: Transport, to: Endpoint, ends: list[float]) -> None:
    while True:
        if await _ask(network, to, batch_request()):
            ends.append(time.monotonic())
        else:
            await asyncio.sleep(0.5)


def _endpoint(url: str, key: str) -> Endpoint:
    return Endpoint(url, headers=(("authorization", f"Bearer {key}"),), connect_timeout=30)


@contextlib.asynccontextmanager
async def _serving(engine: Engine) -> AsyncIterator[str]:
    loop, port = asyncio.get_running_loop(), free_port()
    server = await loop.create_server(partial(Connection, engine), "127.0.0.1", port, backlog=4096)
    running = asyncio.create_task(engine.run())
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        running.cancel()
        server.close()


async def replay(
    router: str, scenario: Scenario, requests: list[Request], seconds: float, speed: float
) -> Result:
    """Send the requests of `seconds` simulated seconds, `speed` times as fast."""
    engines = [Engine(speed / (1 + (n < scenario.slow))) for n in range(scenario.replicas)]
    async with contextlib.AsyncExitStack() as stack:
        urls = [await stack.enter_async_context(_serving(engine)) for engine in engines]
        routers = stack.enter_context(_Routers())
        instances = await asyncio.to_thread(routers.start, router, scenario, urls)
        network = create_transport(Config())
        stack.push_async_callback(network.close)
        doors = [_endpoint(instance.url, _CHAT_KEY) for instance in instances]
        async with asyncio.timeout(60):
            for door in doors:
                while not await _ask(network, door, _GREETING):
                    await asyncio.sleep(0.1)
        await asyncio.sleep(2)  # A peer adds its workers one by one.

        ends: list[float] = []
        batch_doors = [_endpoint(instance.url, _BATCH_KEY) for instance in instances]
        jobs = [(batch_doors[n % len(doors)], ends) for n in range(scenario.batch)]
        jobs += [(Endpoint(urls[-1 - n % 2]), []) for n in range(scenario.bypass)]
        background = [asyncio.create_task(_keep_asking(network, *job)) for job in jobs]
        began, chance, asked = time.monotonic(), random.Random(0), []
        for request in requests:
            await asyncio.sleep(began + request.at / speed - time.monotonic())
            asked.append(asyncio.create_task(_ask(network, chance.choice(doors), request)))
        await asyncio.sleep(began + seconds / speed - time.monotonic())
        # The first quarter is left out, in which the replicas fill up.
        batch_rate = sum(end > began + seconds / speed / 4 for end in ends) / (0.75 * seconds)
        done = (await asyncio.wait(asked, timeout=_PATIENCE / speed))[0] if asked else ()
        for task in (*background, *asked):
            task.cancel()
        await asyncio.gather(*background, *asked, return_exceptions=True)
    times = [result for task in done if (result := task.result())]
    return Result(
        first_tokens=[first * speed for first, _ in times],
        answers=[whole * speed for _, whole in times],
        lost=len(requests) - len(times),
        cached=sum(e.cached_tokens for e in engines) / sum(e.prompt_tokens for e in engines),
        batch_rate=batch_rate,
    )
