"""The gateway and its peers, measured in turns, so that a noisy minute hits them all."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from benchmarks.overhead.load import Measure, Work, measure
from benchmarks.overhead.servers import Server, Servers, gateway_config

_REQUEST = Work()
_TOKEN = Work(stream=True, connections=100)
_LATENCY = Work(connections=1)


@dataclass(frozen=True)
class Row:
    unit: str  # request, token or latency.
    server: str
    label: str
    work: Work
    target: float | None = None  # As a multiple of smg's.


def _gateway_rows() -> list[Row]:
    def row(unit: str, label: str, target: float | None, server: str = "gateway", **work) -> Row:
        base = {"request": _REQUEST, "token": _TOKEN, "latency": _LATENCY}[unit]
        return Row(unit, server, f"gateway, {label}", replace(base, **work), target)

    return [
        row("request", "relayed and stored", 1.0),
        row("request", "relayed, not cacheable", 1.0, temperature=0.7),
        row("request", "to completions, and stored", 1.5, model="completions"),
        row("request", "cache hit in the process", 0.7, repeats=True),
        row("request", "cache hit in Redis", 1.5, "with redis", repeats=True),
        row("request", "relayed and stored in Redis", None, "with redis"),
        row("request", "relayed and stored, on stock uvicorn", None, "stock uvicorn"),
        row("request", "relayed and stored, with httpx", None, "httpx"),
        row("token", "relayed", 1.0),
        row(
            "token",
            "from completions, with stops and tools",
            1.3,
            model="completions-tools",
            tools=True,
        ),
        row("token", "from Triton, with stops and tools", 1.3, model="triton-tools", tools=True),
        row("token", "relayed, on stock uvicorn", None, "stock uvicorn"),
        row("token", "relayed, with httpx", None, "httpx"),
        row("latency", "relayed and stored", 1.5),
    ]


def _peer_rows(name: str) -> list[Row]:
    # With more, LiteLLM falls behind the streams, and reads several tokens at a time.
    token = replace(_TOKEN, connections=8) if name == "litellm" else _TOKEN
    request = replace(_REQUEST, connections=8) if name == "litellm" else _REQUEST
    works = {"request": request, "token": token, "latency": _LATENCY}
    return [Row(unit, name, name, work) for unit, work in works.items()]


def compare(peers: list[str], rounds: int, seconds: int, only: str) -> dict[Row, list[Measure]]:
    rows = [row for name in peers for row in _peer_rows(name)] + _gateway_rows()
    rows = [row for row in rows if only in f"{row.unit} {row.label}" or row.server == "smg"]
    rows.append(Row("latency", "backend", "no proxy", _LATENCY))
    results: dict[Row, list[Measure]] = defaultdict(list)
    with Servers() as servers:
        backend = servers.backend()
        started = {"backend": backend}
        for row in rows:
            if row.server not in started:
                started[row.server] = _start(servers, row.server, backend)
            _take_turn(started[row.server], backend, row.work, seconds=2)  # To warm up.
        for number in range(rounds):
            for row in rows:
                result = _take_turn(started[row.server], backend, row.work, seconds)
                print(f"Round {number + 1}, {row.unit}, {row.label}: {result}", file=sys.stderr)
                results[row].append(result)
    return results


def _start(servers: Servers, name: str, backend: Server) -> Server:
    match name:
        case "gateway":
            return servers.gateway(gateway_config(backend))
        case "with redis":
            redis = {"url": f"redis://127.0.0.1:{servers.redis().port}"}
            return servers.gateway(gateway_config(backend, redis=redis))
        case "httpx":
            return servers.gateway(gateway_config(backend, transport="httpx"))
        case "stock uvicorn":
            return servers.gateway_on_stock_uvicorn(gateway_config(backend))
    return servers.peer(name, backend)


def _take_turn(proxy: Server, backend: Server, work: Work, seconds: int) -> Measure:
    """The next proxy gets the same core, so this one first finishes what wrk left it with."""
    result = measure(proxy, backend, work, seconds)
    while True:
        spent = proxy.cpu_seconds()
        time.sleep(0.2)
        if proxy.cpu_seconds() - spent < 0.01:
            return result
