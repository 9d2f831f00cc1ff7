"""Counts finished requests in plain dictionaries, which are cheap to update and to add up."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import get_args

from gateway.core.access_log import AccessLog, CacheStatus
from gateway.core.errors import GatewayError
from gateway.core.parameters import Json
from gateway.core.stats import GenerationStats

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
    """A count for each set of labels."""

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
    """A histogram. A row holds each bucket's count, that beyond the last bound, and the sum."""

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


class Sketch:
    """Times, counted in buckets that are each 4% wider than the last. Its quantiles are within 2%.

    The exposed histograms are far too coarse to tell 1.1 s from 2.3 s.
    """

    RATIO = 1.04
    _SCALE = 1 / math.log(RATIO)

    def __init__(self) -> None:
        self.counts: defaultdict[int, int] = defaultdict(int)  # Bucket n is around RATIO ** n.

    def observe(self, seconds: float) -> None:
        self.counts[round(math.log(seconds + 1e-6) * self._SCALE)] += 1

    def dump(self) -> list[tuple[int, int]]:
        return sorted(self.counts.items())

    def merge(self, dumped: Iterable[tuple[int, int]]) -> None:
        for bucket, count in dumped:
            self.counts[bucket] += count


class Metrics:
    """One worker's counts. Each counter and histogram is exposed as the metric of its name."""

    def __init__(self) -> None:
        self.requests = Counter("Finished requests.", "model", "route", "key", "status")
        self.errors = Counter("Requests that failed, in mid-stream too.", "model", "route", "code")
        self.tokens = Counter(
            "Tokens, by the model that gave them.", "model", "key", "type", "source"
        )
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
        self.families: dict[str, Counter | Histogram] = dict(vars(self))
        # For the admin page, and only of requests that were answered.
        self.answered = {"duration": Sketch(), "first_token": Sketch()}
        # The generations under way, and how many of their tokens are counted.
        self._running: dict[GenerationStats, int] = {}

    def expect(self, model: str) -> None:
        """Start a model's rare events at zero: Prometheus sees no rise in a series' first value."""
        for counter in (self.retries, self.resumes, self.fallbacks, self.damaged_streams):
            counter.values[model,] += 0
        for result in get_args(CacheStatus):
            self.cache_requests.values[model, result] += 0

    def count(self, log: AccessLog) -> None:
        """Count a finished request. What replicas did for it is its generation's to report."""
        model = log.model
        self.requests.values[model, log.route, log.key, log.status] += 1
        self.request_duration_seconds.observe((model, log.route), log.ended - log.started)
        if log.error:
            self.errors.values[model, log.route, error_code(log.error)] += 1
        elif log.status == 200:
            self.answered["duration"].observe(log.ended - log.started)
        if model:
            self.cache_requests.values[model, log.cache] += 1
        if log.usage and log.cache in ("hit", "coalesced"):
            model = (log.generation and log.generation.fallback) or model
            usage = log.usage
            self._count_tokens(
                model, log.key, "cache", usage.prompt_tokens, usage.completion_tokens
            )
        elif log.cached_tokens:
            self._count_tokens(model, log.key, "cache", log.cached_tokens, 0)
        if log.stream and log.first_token:
            self._count_stream(log)

    def generation_started(self, stats: GenerationStats) -> None:
        self._running[stats] = 0

    def generation_ended(self, stats: GenerationStats) -> None:
        counted, stats.progress = self._running.pop(stats), None
        if usage := stats.usage:
            model, rest = stats.fallback or stats.model, usage.completion_tokens - counted
            self._count_tokens(model, stats.key, "replica", usage.prompt_tokens, rest)
        labels = (stats.model,)
        if stats.queued:
            self.queue_wait_seconds.observe(labels, stats.queued)
        if stats.retries:
            self.retries.values[labels] += stats.retries
        if stats.resumes:
            self.resumes.values[labels] += stats.resumes
        if stats.unstorable == "fallback":
            self.fallbacks.values[labels] += 1
        elif stats.unstorable == "damaged":
            self.damaged_streams.values[labels] += 1

    def dump(self) -> Json:
        self._count_progress()
        return {name: part.dump() for name, part in (self.families | self.answered).items()}

    def _count_progress(self) -> None:
        """Count the tokens of answers under way, so that a long one is a rate and not a spike."""
        for stats, counted in self._running.items():
            if stats.progress and (new := stats.progress() - counted) > 0:
                self._running[stats] += new
                model = stats.fallback or stats.model
                self._count_tokens(model, stats.key, "replica", 0, new)

    def _count_tokens(self, model: str, key: str, source: str, prompt: int, answer: int) -> None:
        if prompt > 0:
            self.tokens.values[model, key, "prompt", source] += prompt
        if answer > 0:
            self.tokens.values[model, key, "completion", source] += answer

    def _count_stream(self, log: AccessLog) -> None:
        labels = (log.model,)
        self.time_to_first_token_seconds.observe(labels, log.first_token - log.started)
        self.answered["first_token"].observe(log.first_token - log.started)
        gaps = log.usage.completion_tokens - 1 if log.usage else 0
        # A replayed answer, or one that ended in a timeout, says nothing of the model's pace.
        if gaps > 0 and log.cache not in ("hit", "coalesced") and not log.error:
            self.time_between_tokens_seconds.observe(labels, (log.ended - log.first_token) / gaps)

    def merge(self, dumped: Json) -> None:
        for name, part in (self.families | self.answered).items():
            part.merge(dumped.get(name, ()))
