"""Makes one view of a server from its workers' snapshots.

Counters include dead workers, and gauges don't. Where workers disagree, the bad news wins.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any

from gateway.core.parameters import Json
from gateway.observe.metrics import Metrics
from gateway.observe.workers import Snapshot


@dataclass(frozen=True, slots=True)
class ServerView:
    """The state and the counts of all of a server's workers together."""

    status: Json
    metrics: Metrics
    workers: int
    in_flight: int
    dropped_lines: int


def merge(snapshots: list[Snapshot]) -> ServerView:
    """One view of the snapshots. The first is the asking worker's, and tells the models."""
    metrics = Metrics()
    for snapshot in snapshots:
        metrics.merge(snapshot.metrics)
    living = [snapshot for snapshot in snapshots if snapshot.alive]
    dead = [snapshot for snapshot in snapshots if not snapshot.alive]
    return ServerView(
        status=_status(
            [snapshot.status for snapshot in living], [snapshot.status for snapshot in dead]
        ),
        metrics=metrics,
        workers=len(living),
        in_flight=sum(snapshot.in_flight for snapshot in living),
        dropped_lines=sum(snapshot.dropped_lines for snapshot in snapshots),
    )


def _status(living: list[Json], dead: list[Json]) -> Json:
    models = {
        name: _model(_each(_each(living, "models"), name), _each(_each(dead, "models"), name))
        for name in living[0]["models"]
    }
    return living[0] | {
        "ready": all(_each(living, "ready")),
        "config": _config(_each(living, "config"), _each(dead, "config")),
        "redis": _redis(_each(living, "redis"), _each(dead, "redis")),
        "cache": _cache(_each(living, "cache")),
        "models": models,
    }


def _config(living: list[Json], dead: list[Json]) -> Json:
    # Every worker reads each edit, which still counts once.
    return max(living, key=lambda config: config["loaded_at"]) | {
        "reloads": max(_each(living + dead, "reloads")),
        "failures": max(_each(living + dead, "failures")),
        "error": _first(living, "error"),
        "needs_restart": sorted({name for config in living for name in config["needs_restart"]}),
    }


def _redis(living: list[Json], dead: list[Json]) -> Json:
    return living[0] | {
        "up": all(_each(living, "up")),
        "errors": sum(_each(living + dead, "errors")),
        "last_error": _first(living, "last_error"),
    }


def _cache(living: list[Json]) -> Json:
    counts = (name for name, value in living[0].items() if isinstance(value, int))
    return living[0] | {name: sum(_each(living, name)) for name in counts}


def _model(living: list[Json], dead: list[Json]) -> Json:
    queues = _each(living, "queued_by_priority")
    living_replicas, dead_replicas = _by_replica(living), _by_replica(dead)
    return living[0] | {
        "error": _first(living, "error"),
        "queued": sum(_each(living, "queued")),
        "queued_by_priority": {priority: sum(_each(queues, priority)) for priority in queues[0]},
        "replicas": [
            _replica(views, dead_replicas.get(name, [])) for name, views in living_replicas.items()
        ],
    }


def _by_replica(models: list[Json]) -> dict[str, list[Json]]:
    views: dict[str, list[Json]] = {}
    for model in models:
        for replica in model["replicas"]:
            views.setdefault(replica["name"], []).append(replica)
    return views


def _replica(living: list[Json], dead: list[Json]) -> Json:
    worst = min(living, key=lambda replica: replica["healthy"])
    return worst | {
        "in_flight": sum(_each(living, "in_flight")),
        "requests": sum(_each(living + dead, "requests")),
        "failures": sum(_each(living + dead, "failures")),
        "last_error": _first([worst, *living], "last_error"),
        "errors": _errors(_each(living, "errors")),
    }


def _errors(lists: list[list[Json]]) -> list[Json]:
    """Each error once, with its last time; the latest first."""
    errors: dict[str, Json] = {}
    for error in sorted(chain(*lists), key=itemgetter("time"), reverse=True):
        errors.setdefault(error["error"], error | {"count": 0})["count"] += error["count"]
    return list(errors.values())[: max(map(len, lists), default=0)]


def _each(parts: Iterable[Json], name: str) -> list[Any]:
    return [part[name] for part in parts if part.get(name) is not None]


def _first(parts: Iterable[Json], name: str) -> Any:
    return next(iter(_each(parts, name)), None)
