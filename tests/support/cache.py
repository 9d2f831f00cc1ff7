"""A generation that a test steers, and a client that keeps what the cache writes to it."""

import asyncio
import time
from types import SimpleNamespace

from gateway.cache import Cache, CacheControl
from gateway.config.cache import CacheConfig
from gateway.config.models import ModelConfig
from gateway.core.access_log import AccessLog
from gateway.core.events import Finish, Text, Usage, collect
from gateway.core.requests import TextRequest

END = [Finish(0, "stop"), Usage(3, 2)]


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.005)


def key_in(model, request, scope="", served=""):
    """None if the model's cache does not take the request."""
    return (
        model.keys.for_text(request, scope, served, False) if model.keys.covers(request) else None
    )


def chat(text="hi", **fields):
    messages = [{"role": "user", "content": text}]
    return TextRequest("smol", "chat", {"messages": messages, "temperature": 0, **fields})


def model_of(cache=None, /, name="smol", digest="", prints_date=False, **settings):
    config = ModelConfig.model_validate({"backends": ["http://gpu-1:8000"], **settings})
    cache = cache or Cache(CacheConfig(), None, None)
    return cache.for_model(name, config, digest, prints_date)


class Generation:
    def __init__(self, stats, sink):
        self.stats = stats
        self.write = sink.write
        self.outcome = asyncio.get_running_loop().create_future()

    def finish(self, text=None):
        self.write([Text(0, text), *END] if text else END)
        self.outcome.set_result(None)

    def fail(self, error):
        self.outcome.set_exception(error)


class Backend:
    """Leaves each generation to the test."""

    def __init__(self):
        self.generations = []

    async def __call__(self, stats, sink):
        stats.backend = "gpu-1"
        self.generations.append(generation := Generation(stats, sink))
        await generation.outcome

    async def started(self, number=1):
        await until(lambda: len(self.generations) >= number)
        return self.generations[number - 1]


class Numbering:
    """Answers at once: with the given events, else with the number of the generation."""

    def __init__(self, events=None):
        self.count = 0
        self._events = events

    async def __call__(self, stats, sink):
        self.count += 1
        sink.write(self._events or [Text(0, f"answer {self.count}"), *END])


class Client:
    """One request. Await it for its end."""

    def __init__(self, model, produce, request=None, stream=True, control=None, dropped=()):
        self.log = AccessLog("id", "chat", 0, stream=stream, dropped=dropped)
        self.batches = []
        self.headers = None  # As they would be at the first write.
        self.backlog = None
        key = key_in(model, request or chat())
        serving = model.serve(key, self.log, self, produce, CacheControl.parse(control))
        self.task = asyncio.create_task(serving)

    def write(self, events):
        log, stats = self.log, self.log.generation
        backend = stats.backend if stats else ""
        now = SimpleNamespace(cache=log.cache, backend=backend, dropped=log.all_dropped)
        self.headers = self.headers or now
        self.batches.append(events)
        return self.backlog

    def stall(self):
        self.backlog = asyncio.get_running_loop().create_future()

    def resume(self):
        backlog, self.backlog = self.backlog, None
        backlog.set_result(None)

    async def joined(self):
        await until(lambda: self.log.cache == "coalesced")
        return self

    async def leave(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    @property
    def events(self):
        return [event for batch in self.batches for event in batch]

    @property
    def text(self):
        return "".join(choice.text for choice in collect(self.events).choices)

    @property
    def result(self):
        return self.headers.cache, self.text

    def __await__(self):
        yield from self.task.__await__()
        return self
