"""Takes each finished request to the metrics, the log and the trace."""

import asyncio
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from gateway.config.schema import Config, TracingConfig
from gateway.core.access_log import AccessLog, CacheStatus
from gateway.core.parameters import Json
from gateway.observe.exposition import expose
from gateway.observe.logs import request_lines, standard_output
from gateway.observe.metrics import Metrics, Sketch
from gateway.observe.recent import RecentRequests
from gateway.observe.workers import ServerView, Snapshot, Workers, merge

if TYPE_CHECKING:
    from gateway.observe.tracing import Tracer

# Requests are handled in batches, which share one timer, one write and warm CPU caches.
_BATCH_DELAY = 0.05
_BATCH_SIZE = 256


class TracingUnavailable(ValueError):
    """The config asks for traces, and the packages that send them are not installed."""


def check_tracing(config: TracingConfig) -> None:
    """Raise if the config asks for spans and OpenTelemetry is not installed."""
    if not config.endpoint:
        return
    try:
        import gateway.observe.tracing  # noqa: F401
    except ImportError as error:
        raise TracingUnavailable(
            f"tracing.endpoint needs OpenTelemetry ({error}). "
            "Install the gateway with its `otel` extra, or remove the setting."
        ) from None


class Observer:
    """One worker's metrics, log and traces. It lives across reloads.

    `status` reports the worker's present state. `run_folder` is a folder that the workers of one
    server share, or None if there is only one.
    """

    def __init__(self, config: Config, status: Callable[[], Json], run_folder: Path | None) -> None:
        self._status = status
        self._run_folder = run_folder
        self._workers: Workers | None = None
        self._earlier_edits = {"reloads": 0, "failures": 0}
        self._counted_refusal: str | None = None
        self._output = standard_output()
        self.counts = Metrics()
        self._recent = RecentRequests()
        # The same for all workers of one server, and another after a restart.
        self._run = run_folder.name if run_folder else secrets.token_hex(8)
        self._in_flight = 0
        self._batch: list[AccessLog] = []
        self._timer: asyncio.TimerHandle | None = None
        self._tracer: Tracer | None = None
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Raises `TracingUnavailable`, and then has changed nothing."""
        check_tracing(config.tracing)
        if endpoint := config.tracing.endpoint:
            from gateway.observe.tracing import Tracer

            self._tracer = self._tracer or Tracer(endpoint)
            self._tracer.move(endpoint)
        self._settle()
        self._tracing = bool(endpoint)
        self._log_config = config.log
        for model in config.models:
            self.counts.expect(model)

    async def start(self) -> None:
        if self._run_folder is None:
            return
        workers = Workers(self._run_folder, self._snapshot, self._recent)
        # A worker that replaces another counts the config's edits on from where the others are.
        others = [other.status["config"] for other in await workers.others()]
        own = self._status()["config"]
        latest = max((own, *others), key=lambda config: config["reloads"] + config["failures"])
        self._counted_refusal = None if latest is own else latest["error"]
        for name in self._earlier_edits:
            self._earlier_edits[name] = max(config[name] for config in (own, *others)) - own[name]
        workers.join()
        self._workers = workers

    async def close(self) -> None:
        self._settle()
        if self._workers:
            self._workers.leave()
            self._workers = None
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)
        await asyncio.to_thread(self._output.flush)

    def started(self, log: AccessLog) -> None:
        """With tracing on, `log.traceparent` becomes the one to send upstream."""
        self._in_flight += 1
        if self._workers:
            self._workers.is_in_use = True
        if self._tracer and self._tracing:
            self._tracer.start(log)

    def finished(self, log: AccessLog) -> None:
        """Once for each started log, which must not change afterwards."""
        self._in_flight -= 1
        self._batch.append(log)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_DELAY, self._settle)
        elif len(self._batch) >= _BATCH_SIZE:
            self._settle()
        if self._tracer:
            self._tracer.end(log)

    async def metrics(self) -> tuple[bytes, str]:
        """The body and content type of `/metrics`."""
        return await asyncio.to_thread(expose, await self._view())

    async def overview(self) -> Json:
        """The body of `/admin/status`."""
        view = await self._view()
        return view.status | {
            "workers": view.workers,
            "in_flight": view.in_flight,
            "run": self._run,
            "totals": _totals(view.metrics),
            "usage": _usage(view.metrics),
        }

    async def requests(self, failed: bool) -> list[Json]:
        """The recent requests of all workers, or only the failed ones; the latest first."""
        entries = await self._workers.others_requests(failed) if self._workers else []
        self._settle()
        return sorted(entries + self._recent.entries(failed), key=itemgetter("time"), reverse=True)

    def _settle(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        batch, self._batch, self._timer = self._batch, [], None
        for log in batch:
            self.counts.count(log)
            self._recent.add(log)
        if self._log_config.requests:
            self._output.write(request_lines(batch, self._log_config.replica_errors))

    def _snapshot(self) -> Snapshot:
        self._settle()
        status = self._status()
        config = status["config"]
        if self._counted_refusal and (config["reloads"] or config["failures"]):
            # A new worker's first look at the file finds the fault that the others have counted.
            self._earlier_edits["failures"] -= config["error"] == self._counted_refusal
            self._counted_refusal = None
        edits = {name: config[name] + count for name, count in self._earlier_edits.items()}
        status = status | {"config": config | edits}
        return Snapshot(status, self.counts.dump(), self._in_flight, self._output.dropped)

    async def _view(self) -> ServerView:
        return merge(await self._workers.everyone() if self._workers else [self._snapshot()])


def _totals(metrics: Metrics) -> Json:
    return {
        "requests": metrics.requests.total(),
        "errors": metrics.errors.total(),
        "prompt_tokens": metrics.tokens.total(type="prompt"),
        "completion_tokens": metrics.tokens.total(type="completion"),
        "cache": {
            name: metrics.cache_requests.total(result=name) for name in get_args(CacheStatus)
        },
        "duration": metrics.request_duration_seconds.total(),
        "first_token": metrics.time_to_first_token_seconds.total(),
        "generated_tokens": metrics.tokens.total(type="completion", source="replica"),
        "processed_tokens": metrics.tokens.total(type="prompt", source="replica"),
        "cached_tokens": metrics.tokens.total(source="cache"),
        "answered": {name: sketch.dump() for name, sketch in metrics.answered.items()}
        | {"ratio": Sketch.RATIO},
    }


def _usage(metrics: Metrics) -> list[Json]:
    """Requests and tokens since the start, for each key and model."""
    rows: defaultdict[tuple[object, object], Counter[str]] = defaultdict(Counter)
    for (model, _, key, _), count in metrics.requests.values.items():
        if model:
            rows[key, model]["requests"] += int(count)
    for (model, key, kind, source), count in metrics.tokens.values.items():
        rows[key, model]["cached_tokens" if source == "cache" else f"{kind}_tokens"] += int(count)
    columns = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
    return [
        {"key": key, "model": model} | {name: row[name] for name in columns}
        for (key, model), row in rows.items()
    ]
