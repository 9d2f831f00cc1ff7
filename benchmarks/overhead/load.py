"""Loads a proxy with wrk, checks every answer, and reads off the CPU time that it took."""

import itertools
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass

import httpx

from benchmarks.overhead.backend import TOKENS, WORD
from benchmarks.overhead.servers import KEY, LOAD_CORE, Server

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "write",
            "description": "Write a text to the open file.",
            "parameters": {"type": "object", "properties": {"text": {"type": "string"}}},
        },
    }
]
PATH = "/v1/chat/completions"

_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer {key}"
local number, threads = 0, {{}}
wrong = 0
function setup(thread) table.insert(threads, thread) end
function request()
  number = number + {step}
  return wrk.format(nil, nil, nil, [==[{before}]==] .. number .. [==[{after}]==])
end
function response(status, headers, body)
  local _, words = body:gsub("{word}", "")
  local cache = headers["x-gateway-cache"]
  if status ~= 200 or words ~= {tokens} or (cache and cache ~= "{cache}") then
    wrong = wrong + 1
  end
end
function done(summary, latency)
  local lost = summary.errors
  local faults = threads[1]:get("wrong") + lost.connect + lost.read + lost.write + lost.timeout
  print("RESULT", summary.requests, faults, latency:percentile(50), summary.duration)
end
"""
_runs = itertools.count()


@dataclass(frozen=True)
class Work:
    """A chat request of 1 kB. Unless it `repeats`, each has a question of its own."""

    model: str = "m"
    stream: bool = False
    temperature: float = 0
    tools: bool = False
    repeats: bool = False
    connections: int = 64

    def body(self, question: str) -> dict[str, object]:
        messages = [
            {"role": "system", "content": "You are a careful assistant."},
            {"role": "user", "content": f"Question {question}: " + "why is the sky blue? " * 45},
        ]
        body = {"model": self.model, "messages": messages, "max_tokens": 128}
        body |= {"temperature": self.temperature, "stream": self.stream}
        return body | ({"tools": TOOLS, "stop": ["END", "\n\nUser:"]} if self.tools else {})


@dataclass(frozen=True)
class Measure:
    cpu: float  # Microseconds for a request, or for a token of a stream.
    median_latency: float  # Microseconds.
    per_second: float


def measure(proxy: Server, backend: Server, work: Work, seconds: int) -> Measure:
    run = next(_runs)
    with httpx.Client(headers={"authorization": f"Bearer {KEY}"}, trust_env=False) as client:
        _check(client.post(proxy.url + PATH, json=work.body(f"{run}-0"), timeout=60), work)
        sent, spent = client.get(f"{backend.url}/sent").json(), proxy.cpu_seconds()
        requests, latency, duration = _run_wrk(proxy, work, run, seconds)
        spent, sent = proxy.cpu_seconds() - spent, client.get(f"{backend.url}/sent").json() - sent
    units = sent if work.stream else requests
    return Measure(spent / units * 1e6, latency, requests / duration * 1e6)


def _check(response: httpx.Response, work: Work) -> None:
    """wrk can only count words, so one answer of each run is parsed in full."""
    response.raise_for_status()
    if work.stream:
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
        choices = [choice for line in lines for choice in json.loads(line)["choices"]]
    else:
        choices = response.json()["choices"]
    text = "".join(each.get("delta", each.get("message")).get("content") or "" for each in choices)
    if text != WORD * TOKENS or choices[-1]["finish_reason"] != "stop":
        raise RuntimeError(f"{response.url} answered wrongly: {response.text[:500]}")


def _run_wrk(proxy: Server, work: Work, run: int, seconds: int) -> tuple[int, int, int]:
    before, after = json.dumps(work.body(f"{run}-@")).split("@")
    cache = "hit" if work.repeats else "bypass" if work.temperature else "miss"
    values = {"key": KEY, "word": WORD, "tokens": TOKENS, "step": int(not work.repeats)}
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_SCRIPT.format(before=before, after=after, cache=cache, **values))
        script.flush()
        command = ["taskset", "-c", str(LOAD_CORE), "wrk", "-t1", f"-c{work.connections}"]
        command += [f"-d{seconds}s", "--timeout", "30s", "-s", script.name, proxy.url + PATH]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    requests, faults, latency, duration = map(int, re.search("RESULT(.*)", report)[1].split())
    if faults or not requests:
        raise RuntimeError(f"{faults} of {requests} answers to {work} were wrong:\n{report}")
    return requests, latency, duration
