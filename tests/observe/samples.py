"""Access logs and states to feed an observer with, and a reader of its metrics."""

import asyncio
import inspect
import time

from prometheus_client.parser import text_string_to_metric_families

from gateway.config.schema import Config
from gateway.core.access_log import AccessLog
from gateway.core.stats import GenerationStats

_OF_THE_GENERATION = ("backend", "retries", "resumes", "queued", "unstorable", "attempts")


def config(**settings):
    models = {"smol": {"backends": ["http://127.0.0.1:1"]}}
    return Config.model_validate({"models": models, "log": {"requests": False}} | settings)


def record(duration=0.2, first_token_after=None, **fields):
    started = time.monotonic() - duration
    defaults = {"id": "r1", "route": "chat", "model": "smol", "status": 200}
    if first_token_after is not None:
        defaults |= {"stream": True, "first_token": started + first_token_after}
    generated = {name: fields.pop(name) for name in _OF_THE_GENERATION if name in fields}
    log = AccessLog(started=started, ended=started + duration, **defaults | fields)
    if log.cache not in ("hit", "coalesced"):
        log.generation = GenerationStats(log.model, log.key, usage=log.usage, **generated)
    return log


def observe(observer, *records):
    for each in records:
        observer.started(each)
        if each.generation:
            observer.counts.generation_started(each.generation)
            observer.counts.generation_ended(each.generation)
        observer.finished(each)


def status(model="smol", queued=0, config=None, redis=None, **replica):
    replica = {
        "name": "gpu-1:8000",
        "state": "healthy",
        "healthy": True,
        "in_flight": 0,
        "requests": 0,
        "failures": 0,
        "last_error": None,
    } | replica
    loaded = {"loaded_at": 1e9, "reloads": 0, "failures": 0, "error": None, "needs_restart": []}
    return {
        "version": "1.2.3",
        "ready": True,
        "config": loaded | (config or {}),
        "redis": {"configured": False, "up": False, "errors": 0, "last_error": None}
        | (redis or {}),
        "cache": {"store": "memory", "entries": 2, "bytes": 100},
        "models": {
            model: {
                "error": None,
                "queued": queued,
                "queued_by_priority": {"normal": queued},
                "replicas": [replica],
            }
        },
    }


class Scrape:
    """Calling it gives the sum of the series that have the given labels, or None without any."""

    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))

    def __call__(self, name, **labels):
        values = [
            sample.value
            for family in self.families
            for sample in family.samples
            if sample.name == f"gateway_{name}" and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None


async def scrape(observer):
    body, _ = await observer.metrics()
    return Scrape(body.decode())


async def eventually(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)
