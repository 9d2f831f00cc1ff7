"""How the workers of one server see each other's numbers, and make one view of them.

Each keeps its latest snapshot in a file of a shared folder, and listens on a named pipe beside it,
its bell. A worker that is asked for the totals rings every bell and reads the rewritten files.
Nothing is reported before it is in a file, and files outlive their workers, so no counter goes
back. A bell that nobody listens to marks a dead worker.

Recent requests go the same way in a second file, which is written when somebody asks for them or
one has failed.

Counters include dead workers, and gauges don't. Where workers disagree, the bad news wins.
"""

import asyncio
import contextlib
import errno
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from gateway.core.parameters import Json
from gateway.observe.metrics import Metrics
from gateway.observe.recent import RecentRequests

logger = logging.getLogger(__name__)

_SAVE_INTERVAL = 1.0  # A killed worker takes at most this many seconds of counts with it.
_IDLE_SAVES = 60  # Without requests, only one save in so many is made: a large status is dear.
_PATIENCE = 1.0  # After this many seconds, a stalled worker's last snapshot stands for it.

# What a ring asks for.
_NUMBERS, _FAILURES, _REQUESTS = b"!", b"f", b"r"
_SUFFIXES = {_NUMBERS: ".json", _FAILURES: ".failures", _REQUESTS: ".requests"}


@dataclass
class Snapshot:
    """One worker's numbers at one moment."""

    status: Json
    metrics: Json
    in_flight: int
    dropped_lines: int
    taken: float = field(default_factory=time.monotonic)
    alive: bool = True


class Workers:
    """This worker's place among those that share `folder`."""

    def __init__(
        self, folder: Path, take_snapshot: Callable[[], Snapshot], recent: RecentRequests
    ) -> None:
        self.is_in_use = True  # Set with each request, and cleared by the next regular save.
        self._skipped_saves = 0
        self._recent = recent
        self._saved_failures = 0
        self._folder = folder
        self._take_snapshot = take_snapshot
        self._file = folder / f"worker-{secrets.token_hex(8)}.json"  # Process ids are reused.
        self._dead: dict[Path, Snapshot] = {}
        self._can_save = True

    def join(self) -> None:
        bell = self._file.with_suffix(".bell")
        os.mkfifo(bell, 0o600)
        # Also open for writing, or it would read as ended once a caller has left.
        self._bell = os.open(bell, os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._bell, self._answer)
        self._save_regularly()

    def leave(self) -> None:
        self._timer.cancel()
        self._save()
        asyncio.get_running_loop().remove_reader(self._bell)
        os.close(self._bell)

    async def everyone(self) -> list[Snapshot]:
        """This worker's snapshot comes first."""
        others = await self.others()
        return [self._save(), *others]

    async def others(self) -> list[Snapshot]:
        return await asyncio.gather(*map(self._snapshot_of, self._other_files()))

    async def others_requests(self, failed: bool) -> list[Json]:
        """The other workers' recent requests. Of a dead worker, the failed ones remain."""
        question = _FAILURES if failed else _REQUESTS
        answers = await asyncio.gather(*(_ask(file, question) for file in self._other_files()))
        return [entry for answer, _ in answers for entry in answer.get("entries", ())]

    def _other_files(self) -> list[Path]:
        return sorted(set(self._folder.glob("worker-*.json")) - {self._file})

    async def _snapshot_of(self, file: Path) -> Snapshot:
        if file in self._dead:
            return self._dead[file]
        answer, alive = await _ask(file, _NUMBERS)
        snapshot = Snapshot(**answer)
        if not alive:
            snapshot.alive = False
            self._dead[file] = snapshot
        return snapshot

    def _answer(self) -> None:
        questions = b""
        with contextlib.suppress(BlockingIOError):
            questions = os.read(self._bell, 2**16)
        self._save()
        for question in (_FAILURES, _REQUESTS):
            if question in questions:
                self._save_requests(question)

    def _save_regularly(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_SAVE_INTERVAL, self._save_regularly)
        self._skipped_saves += 1
        if self.is_in_use or self._skipped_saves >= _IDLE_SAVES:
            self.is_in_use, self._skipped_saves = self._save().in_flight > 0, 0
        if self._recent.failures != self._saved_failures:
            self._saved_failures = self._recent.failures
            self._save_requests(_FAILURES)

    def _save(self) -> Snapshot:
        snapshot = self._take_snapshot()
        self._write(_NUMBERS, vars(snapshot))
        return snapshot

    def _save_requests(self, question: bytes) -> None:
        entries = self._recent.entries(failed=question == _FAILURES)
        self._write(question, {"taken": time.monotonic(), "entries": entries})

    def _write(self, question: bytes, answer: Json) -> None:
        draft = self._file.with_suffix(".draft")
        try:
            draft.write_text(json.dumps(answer))
            draft.replace(self._file.with_suffix(_SUFFIXES[question]))
        except OSError as error:
            if self._can_save:
                logger.warning("Other workers will report old metrics for this one: %s", error)
            self._can_save = False
        else:
            self._can_save = True


async def _ask(file: Path, question: bytes) -> tuple[Json, bool]:
    """A worker's answer, and whether it lives. A dead or stalled one's last answer stands."""
    asked = time.monotonic()
    pause = 0.002
    while _ring(file.with_suffix(".bell"), question):
        await asyncio.sleep(pause)
        answer = _read(file, question)
        if answer.get("taken", 0) >= asked or time.monotonic() > asked + _PATIENCE:
            return answer, True
        pause = min(pause * 2, 0.1)
    return _read(file, _NUMBERS if question == _NUMBERS else _FAILURES), False


def _read(file: Path, question: bytes) -> Json:
    try:
        answer: Json = json.loads(file.with_suffix(_SUFFIXES[question]).read_bytes())
    except FileNotFoundError:
        return {}
    return answer


def _ring(bell: Path, question: bytes) -> bool:
    """Returns whether its worker lives."""
    try:
        with os.fdopen(os.open(bell, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            pipe.write(question)
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT, errno.EPIPE):
            return False
        raise
    return True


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
