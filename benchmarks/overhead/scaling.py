"""How the gateway takes many streams, large requests and answers, and a second worker."""

import asyncio
import contextlib
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import httpx

from benchmarks.overhead.backend import PACE, TOKENS, WORD
from benchmarks.overhead.load import PATH, TOOLS, Work, measure
from benchmarks.overhead.servers import ALL_CORES, INTERVAL, Server, Servers, gateway_config

STREAMS = 5000
_REPEATS = 5
_serial = itertools.count()


def start_up() -> tuple[float, int]:
    """Seconds until `/ready`, and resident bytes, with one model and no tokenizer."""
    with Servers() as servers:
        config = {"models": {"m": {"backends": [servers.backend().url]}}}
        began = time.monotonic()
        gateway = servers.gateway(config)
        return time.monotonic() - began, gateway.resident_bytes()


def interval_delay() -> tuple[float, float]:
    """The mean and the longest delay, in seconds, that `stream_interval` adds to a token."""
    with Servers() as servers:
        backend = servers.backend()

        def arrivals(**settings: object) -> list[float]:
            gateway = servers.gateway(gateway_config(backend, server=settings))
            runs = [_token_arrivals(gateway) for _ in range(_REPEATS)]
            return [statistics.median(times) for times in zip(*runs, strict=True)]

        both = zip(arrivals(stream_interval=INTERVAL), arrivals(), strict=True)
        delays = [paced - plain for paced, plain in both]
        return statistics.mean(delays), max(delays)


def _token_arrivals(gateway: Server) -> list[float]:
    """When each token of a stream comes, counted from the first."""
    body = Work(stream=True, temperature=1).body("")
    with httpx.stream("POST", gateway.url + PATH, json=body, trust_env=False) as response:
        times = [time.monotonic() for line in response.iter_lines() if WORD in line]
    return [moment - times[0] for moment in times]


def open_streams(model: str) -> float:
    """Resident bytes for each open stream. Raises unless all of them then end correctly."""
    with Servers() as servers:
        backend = servers.backend()
        # Alone, or the other models' tokenizers would load meanwhile, and be counted.
        gateway = servers.gateway({"models": {model: gateway_config(backend)["models"][model]}})
        work = Work(model, stream=True, tools=model != "m")
        asyncio.run(_hold_open(gateway, backend, work, 10))
        at_rest = gateway.resident_bytes()
        return (asyncio.run(_hold_open(gateway, backend, work, STREAMS)) - at_rest) / STREAMS


async def _hold_open(gateway: Server, backend: Server, work: Work, count: int) -> int:
    turns = asyncio.Semaphore(100)

    async def begin() -> tuple[bytes, asyncio.StreamReader, asyncio.StreamWriter]:
        body = json.dumps(work.body(f"{next(_serial)} #hold:{TOKENS}#"))
        async with turns:
            reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
            # HTTP/1.0, so that the events come without chunk framing.
            head = f"POST {PATH} HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n"
            writer.write((head + body).encode())
            return await reader.readuntil(b"}\n\n"), reader, writer

    streams = await asyncio.gather(*(begin() for _ in range(count)))
    resident = gateway.resident_bytes()
    httpx.get(f"{backend.url}/release", trust_env=False, timeout=60)
    for first, reader, writer in streams:
        _expect(_streamed_text(first + await reader.read()), WORD * TOKENS)
        writer.close()
    return resident


def _conversation(size: int) -> tuple[dict[str, object], str]:
    turns = [
        {"role": role, "content": f"Turn {number}: " + "why is the sky blue? " * 46}
        for number in range(size // 2000)
        for role in ("assistant", "user")
    ]
    body = _asking(f"#tokens:{TOKENS}#")
    return body | {"messages": [*body["messages"], *turns]}, WORD * TOKENS


def _answer(tokens: int) -> tuple[dict[str, object], str]:
    return _asking(f"#tokens:{tokens}#"), WORD * tokens


def _arguments(size: int) -> tuple[dict[str, object], str]:
    tokens = size // len(WORD)
    return _asking(f"#arguments:{tokens}#"), json.dumps({"text": WORD * tokens})


def _asking(marker: str) -> dict[str, object]:
    messages = [{"role": "user", "content": f"{next(_serial)} {marker}"}]
    fields = {"tools": TOOLS, "stop": ["END"], "temperature": 0, "stream": True}
    return {"model": "long", "messages": messages, **fields}


Maker = Callable[[int], tuple[dict[str, object], str]]
LARGE: dict[str, tuple[Maker, int]] = {
    "A conversation of 1 MB": (_conversation, 1_000_000),
    "An answer of 100,000 tokens": (_answer, 100_000),
    "Tool arguments of 1 MB": (_arguments, 1_000_000),
}


def large_work() -> dict[str, tuple[float, float, float]]:
    """CPU seconds for a tenth and for the whole, and the longest wait of a stream beside it."""
    results = {}
    with Servers() as servers, ProcessPoolExecutor(1) as bystander:
        config, quiet_backend = gateway_config(servers.backend()), servers.backend()
        _prefer(quiet_backend.process.pid)
        # The other stream has its own backend, or that one's pauses would count as the gateway's.
        config["models"]["m"] = {"backends": [quiet_backend.url]}
        gateway = servers.gateway(config)
        for name, (make, size) in LARGE.items():
            tenth, whole = (
                statistics.median(_cost(gateway, *make(each)) for _ in range(_REPEATS))
                for each in (size // 10, size)
            )
            waits = []
            for _ in range(_REPEATS):
                wait = bystander.submit(_longest_wait, gateway.url)
                time.sleep(0.3)
                _cost(gateway, *make(size), check_after=wait.result)
                waits.append(wait.result())
            results[name] = tenth, whole, statistics.median(waits)
    return results


def _cost(
    gateway: Server,
    body: dict[str, object],
    expected: str,
    check_after: Callable[[], object] | None = None,
) -> float:
    before = gateway.cpu_seconds()
    response = httpx.post(gateway.url + PATH, json=body, trust_env=False, timeout=120)
    spent = gateway.cpu_seconds() - before
    if check_after:
        check_after()
    _expect(_streamed_text(response.content), expected)
    return spent


def _prefer(pid: int) -> None:
    """Its own waits for a core would count too. Only root can help that."""
    with contextlib.suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, pid, -15)


def _longest_wait(url: str) -> float:
    _prefer(os.getpid())
    body = Work(stream=True, temperature=0.7).body("")
    with httpx.stream("POST", url + PATH, json=body, trust_env=False) as response:
        arrivals = [time.monotonic() for _ in response.iter_raw()]
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals)) - PACE


def _streamed_text(response: bytes) -> str:
    events = [json.loads(line[6:]) for line in response.splitlines() if line[:7] == b"data: {"]
    if not events or not events[-1].get("choices", [{}])[0].get("finish_reason"):
        raise RuntimeError(f"A stream did not finish: {response[-500:]!r}")
    deltas = [event["choices"][0]["delta"] for event in events]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    arguments = "".join(call["function"]["arguments"] for call in calls)
    return arguments or "".join(delta.get("content") or "" for delta in deltas)


def _expect(text: str, expected: str) -> None:
    if text != expected:
        raise RuntimeError(f"A wrong answer, of {len(text)} characters: {text[:200]!r}")


def workers(rounds: int, seconds: int) -> dict[int, tuple[float, float]]:
    """Requests a second and CPU microseconds for each, with the workers free to use every core."""
    with Servers() as servers:
        backend = servers.backend()
        gateways = {
            count: servers.gateway(gateway_config(backend, server={"workers": count}), ALL_CORES)
            for count in (1, 2)
        }
        runs = [
            {count: measure(each, backend, Work(), seconds) for count, each in gateways.items()}
            for _ in range(rounds + 1)
        ][1:]
    return {
        count: (
            statistics.median(run[count].per_second for run in runs),
            statistics.median(run[count].cpu for run in runs),
        )
        for count in gateways
    }
