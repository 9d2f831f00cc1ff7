"""A server's numbers in Prometheus's text format."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as CounterFamily
from prometheus_client.core import GaugeMetricFamily as GaugeFamily
from prometheus_client.core import HistogramMetricFamily as HistogramFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.core.parameters import Json
from gateway.observe.metrics import Counter, Histogram
from gateway.observe.workers import ServerView


def expose(view: ServerView) -> tuple[bytes, str]:
    """The body and content type of `/metrics`."""
    return generate_latest(_ViewCollector(view)), CONTENT_TYPE_PLAIN_0_0_4


class _ViewCollector(Collector):
    def __init__(self, view: ServerView) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        for name, family in self._view.metrics.families.items():
            if isinstance(family, Counter):
                yield _counter(f"gateway_{name}", family)
            else:
                yield _histogram(f"gateway_{name}", family)
        yield from _server(self._view)
        yield from _config(self._view.status["config"])
        yield from _stores(self._view.status["redis"], self._view.status["cache"])
        yield from _models(self._view.status["models"])
        yield from _loads(self._view.status["models"])


def _counter(name: str, counter: Counter) -> Metric:
    family = CounterFamily(name, counter.description, labels=counter.labels)
    for labels, value in counter.values.items():
        family.add_metric(labels, value)
    return family


def _histogram(name: str, histogram: Histogram) -> Metric:
    family = HistogramFamily(name, histogram.description, labels=histogram.labels)
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    for labels, (*counts, total) in histogram.rows.items():
        family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
    return family


def _server(view: ServerView) -> Iterator[Metric]:
    build = GaugeFamily("gateway_build_info", "The gateway's version.", labels=["version"])
    build.add_metric([view.status["version"]], 1)
    yield build
    yield GaugeFamily("gateway_workers", "Living worker processes.", view.workers)
    yield GaugeFamily("gateway_requests_in_flight", "Requests under way.", view.in_flight)
    yield CounterFamily(
        "gateway_log_lines_dropped", "Lines that standard output did not take.", view.dropped_lines
    )


def _config(config: Json) -> Iterator[Metric]:
    yield GaugeFamily("gateway_config_valid", "0 while an edit is refused.", not config["error"])
    yield GaugeFamily(
        "gateway_config_needs_restart",
        "1 while an edited setting waits for a restart.",
        bool(config["needs_restart"]),
    )
    yield GaugeFamily(
        "gateway_config_loaded_timestamp_seconds",
        "When the config in use was loaded.",
        config["loaded_at"],
    )
    yield CounterFamily("gateway_config_reloads", "Edits applied.", config["reloads"])
    yield CounterFamily("gateway_config_reload_failures", "Edits refused.", config["failures"])


def _stores(redis: Json, cache: Json) -> Iterator[Metric]:
    if redis["configured"]:
        yield GaugeFamily("gateway_redis_up", "1 while every worker reaches Redis.", redis["up"])
        yield CounterFamily("gateway_redis_errors", "Failed Redis calls.", redis["errors"])
    if cache["store"] == "memory":
        yield GaugeFamily("gateway_cache_entries", "Answers held in memory.", cache["entries"])
        yield GaugeFamily("gateway_cache_bytes", "The size of those answers.", cache["bytes"])


def _models(models: dict[str, Json]) -> Iterator[Metric]:
    enabled = GaugeFamily("gateway_model_enabled", "0 if it failed to load.", labels=["model"])
    depth = GaugeFamily("gateway_queue_depth", "Requests waiting for a replica.", labels=["model"])
    queued = GaugeFamily(
        "gateway_queued_requests", "The same, by priority.", labels=["model", "priority"]
    )
    for name, model in models.items():
        for priority, count in model["queued_by_priority"].items():
            queued.add_metric([name, priority], count)
        enabled.add_metric([name], not model["error"])
        depth.add_metric([name], model["queued"])
    yield enabled
    yield depth
    yield queued
    for kind, field, description in (
        (GaugeFamily, "healthy", "1 while every worker finds the replica healthy."),
        (GaugeFamily, "in_flight", "Requests that the replica is working on."),
        (CounterFamily, "requests", "Attempts sent to the replica."),
        (CounterFamily, "failures", "Attempts that the replica failed."),
    ):
        family = kind(f"gateway_replica_{field}", description, labels=["model", "replica"])
        for name, model in models.items():
            for replica in model["replicas"]:
                family.add_metric([name, replica["name"]], replica[field])
        yield family


def _loads(models: dict[str, Json]) -> Iterator[Metric]:
    """How `balance: adaptive` sees each replica."""
    for field, description in (
        ("wait_seconds", "The expected wait for a first token at the replica."),
        ("speed", "The replica's learned speed, where the pool's average is 1."),
        ("saturated", "1 while requests are held back from the replica."),
    ):
        family = GaugeFamily(f"gateway_replica_{field}", description, labels=["model", "replica"])
        for name, model in models.items():
            for replica in model["replicas"]:
                if load := replica.get("load"):
                    family.add_metric([name, replica["name"]], load[field])
        yield family
