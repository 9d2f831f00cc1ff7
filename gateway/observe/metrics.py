"""Counts finished requests in plain dictionaries, which are cheap to update and to add up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import get_args

from gateway.core.errors import GatewayError
from gateway.core.parameters import Json
from gateway.core.record import CacheStatus, Record

Labels = tuple[str | int, ...]

# fmt: off
SECONDS = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 600,
)
TOKEN_SECONDS = (
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1,
)
# fmt: on


def error_code(error: GatewayError) -> str:
    """One of a fixed set: it comes from the error's class, never from what a replica wrote."""
    return type(error).code or type(error).type


class Counter:
    def __init__(self, description: str, *labels: str) -> None:
        self.description = description
        self.labels = labels
        self.values: defaultdict[Labels, float] = defaultdict(float)

    def dump(self) -> list[tuple[Labels, float]]:
        return list(self.values.items())

    def merge(self, dumped: Iterable[tuple[Labels, float]]) -> None:
        for labels, value in dumped:
            self.values[tuple(labels)] += value

    def total(self, **wanted: str) -> float:
        return sum(
            value
            for labels, value in self.values.items()
            if all(labels[self.labels.index(name)] == wanted[name] for name in wanted)
        )


class Histogram:
    """A row holds the count in each bucket, the count beyond the last bound, and the sum."""

    def __init__(self, description: str, bounds: tuple[float, ...], *labels: str) -> None:
        self.description = description
        self.labels = labels
        self.bounds = tuple(map(float, bounds))
        self.rows: defaultdict[Labels, list[float]] = defaultdict(lambda: [0] * (len(bounds) + 2))

    def observe(self, labels: Labels, value: float) -> None:
        row = self.rows[labels]
        row[bisect_left(self.bounds, value)] += 1
        row[-1] += value

    def dump(self) -> list[tuple[Labels, list[float]]]:
        return [(labels, row.copy()) for labels, row in self.rows.items()]

    def merge(self, dumped: Iterable[tuple[Labels, list[float]]]) -> None:
        for labels, other in dumped:
            row = self.rows[tuple(labels)]
            row[:] = map(sum, zip(row, other, strict=True))

    def total(self) -> Json:
        counts = [sum(row[i] for row in self.rows.values()) for i in range(len(self.bounds) + 1)]
        return {"bounds": self.bounds, "counts": counts}


class Metrics:
    """Each attribute is exposed as the metric of that name."""

    def __init__(self) -> None:
        self.requests = Counter("Finished requests.", "model", "route", "key", "status")
        self.errors = Counter("Requests that failed, in mid-stream too.", "model", "route", "code")
        self.tokens = Counter("Tokens in answered requests.", "model", "key", "type", "source")
        self.cache_requests = Counter("Requests by what the cache did.", "model", "result")
        self.retries = Counter("Attempts repeated before the answer began.", "model")
        self.resumes = Counter("Broken streams continued by another attempt.", "model")
        self.fallbacks = Counter("Requests passed to a fallback of this model.", "model")
        self.damaged_streams = Counter("Streams in which a replica broke characters.", "model")
        self.request_duration_seconds = Histogram(
            "From a request's arrival to the end of its answer.", SECONDS, "model", "route"
        )
        self.time_to_first_token_seconds = Histogram(
            "From a streamed request's arrival to its first token.", SECONDS, "model"
        )
        self.time_between_tokens_seconds = Histogram(
            "The mean gap between the tokens of each generated stream.", TOKEN_SECONDS, "model"
        )
        self.queue_wait_seconds = Histogram(
            "The wait for a free replica, of requests that had to wait.", SECONDS, "model"
        )

    @property
    def families(self) -> dict[str, Counter | Histogram]:
        return vars(self)

    def expect(self, model: str) -> None:
        """Start a model's rare events at zero: Prometheus sees no rise in a series' first value."""
        for counter in (self.retries, self.resumes, self.fallbacks, self.damaged_streams):
            counter.values[model,] += 0
        for result in get_args(CacheStatus):
            self.cache_requests.values[model, result] += 0

    def count(self, record: Record) -> None:
        model = record.model
        self.requests.values[model, record.route, record.key, record.status] += 1
        self.request_duration_seconds.observe((model, record.route), record.ended - record.started)
        if record.error:
            self.errors.values[model, record.route, error_code(record.error)] += 1
        if model:
            self.cache_requests.values[model, record.cache] += 1
        if usage := record.usage:
            source = "cache" if record.cache in ("hit", "coalesced") else "replica"
            if record.cached_tokens:
                self.tokens.values[model, record.key, "prompt", "cache"] += record.cached_tokens
            if (prompt := usage.prompt_tokens - record.cached_tokens) > 0:
                self.tokens.values[model, record.key, "prompt", source] += prompt
            if (completion := usage.completion_tokens) > 0:
                self.tokens.values[model, record.key, "completion", source] += completion
        if record.stream and record.first_token:
            self._count_stream(record)
        if record.queued:
            self.queue_wait_seconds.observe((model,), record.queued)
        if record.retries:
            self.retries.values[model,] += record.retries
        if record.resumes:
            self.resumes.values[model,] += record.resumes
        if record.unstorable == "fallback":
            self.fallbacks.values[model,] += 1
        elif record.unstorable == "damaged":
            self.damaged_streams.values[model,] += 1

    def _count_stream(self, record: Record) -> None:
        labels = (record.model,)
        self.time_to_first_token_seconds.observe(labels, record.first_token - record.started)
        gaps = record.usage.completion_tokens - 1 if record.usage else 0
        # A replayed answer, or one that ended in a timeout, says nothing of the model's pace.
        if gaps > 0 and record.cache not in ("hit", "coalesced") and not record.error:
            gap = (record.ended - record.first_token) / gaps
            self.time_between_tokens_seconds.observe(labels, gap)

    def dump(self) -> Json:
        return {name: family.dump() for name, family in self.families.items()}

    def merge(self, dumped: Json) -> None:
        for name, family in self.families.items():
            family.merge(dumped.get(name, ()))
