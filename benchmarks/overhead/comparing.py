"""The gateway and its peers, measured in turns, so that a noisy minute hits them all."""

import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain

from benchmarks.overhead.load import Measure, Work, measure
from benchmarks.overhead.servers import INTERVAL, PEERS, Server, Servers, gateway_config

_REQUEST = Work()
_TOKEN = Work(stream=True, connections=100)
_LATENCY = Work(connections=1)


@dataclass(frozen=True)
class Row:
    unit: str  # request, token or latency.
    server: str
    label: str
    work: Work


def _gateway_rows(server: str) -> list[Row]:
    """The rows that need nothing but the default settings, and so suit any commit."""
    tools = replace(_TOKEN, tools=True)
    works = (
        ("request", "relayed and stored", _REQUEST),
        ("request", "relayed, not cacheable", replace(_REQUEST, temperature=0.7)),
        ("request", "to completions, and stored", replace(_REQUEST, model="completions")),
        ("request", "cache hit in the process", replace(_REQUEST, repeats=True)),
        ("token", "relayed", _TOKEN),
        (
            "token",
            "from completions, with stops and tools",
            replace(tools, model="completions-tools"),
        ),
        ("token", "from Triton, with stops and tools", replace(tools, model="triton-tools")),
        ("latency", "relayed and stored", _LATENCY),
    )
    return [Row(unit, server, f"{server}, {label}", work) for unit, label, work in works]


def _rows_of_other_settings() -> list[Row]:
    triton = replace(_TOKEN, tools=True, model="triton-tools")
    works = (
        ("request", "with redis", "cache hit in Redis", replace(_REQUEST, repeats=True)),
        ("request", "with redis", "relayed and stored in Redis", _REQUEST),
        ("request", "stock uvicorn", "relayed and stored, on stock uvicorn", _REQUEST),
        ("request", "httpx", "relayed and stored, with httpx", _REQUEST),
        ("token", "paced", f"from Triton, with `stream_interval: {INTERVAL}`", triton),
        ("token", "stock uvicorn", "relayed, on stock uvicorn", _TOKEN),
        ("token", "httpx", "relayed, with httpx", _TOKEN),
    )
    return [Row(unit, server, f"gateway, {label}", work) for unit, server, label, work in works]


def _peer_rows(name: str) -> list[Row]:
    # With more, LiteLLM falls behind the streams, and reads several tokens at a time.
    token = replace(_TOKEN, connections=8) if name == "litellm" else _TOKEN
    request = replace(_REQUEST, connections=8) if name == "litellm" else _REQUEST
    works = {"request": request, "token": token, "latency": _LATENCY}
    return [Row(unit, name, name, work) for unit, work in works.items()]


def compare(
    peers: list[str], rounds: int, seconds: int, only: str, against: str | None
) -> dict[Row, list[Measure]]:
    """With `against`, a commit, each of the gateway's rows is followed by that commit's."""
    rows = [row for name in peers for row in _peer_rows(name)]
    if against:
        rows += chain(*zip(_gateway_rows("gateway"), _gateway_rows(against), strict=True))
    else:
        rows += _gateway_rows("gateway") + _rows_of_other_settings()
    rows = [row for row in rows if only in f"{row.unit} {row.label}" or row.server in peers]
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
        case "paced":
            return servers.gateway(gateway_config(backend, server={"stream_interval": INTERVAL}))
        case "httpx":
            return servers.gateway(gateway_config(backend, transport="httpx"))
        case "stock uvicorn":
            return servers.gateway_on_stock_uvicorn(gateway_config(backend))
    if name in PEERS:
        return servers.peer(name, backend)
    return servers.gateway(gateway_config(backend), source=servers.checkout(name))


def _take_turn(proxy: Server, backend: Server, work: Work, seconds: int) -> Measure:
    """The next proxy gets the same core, so this one first finishes what wrk left it with."""
    result = measure(proxy, backend, work, seconds)
    while True:
        spent = proxy.cpu_seconds()
        time.sleep(0.2)
        if proxy.cpu_seconds() - spent < 0.01:
            return result
