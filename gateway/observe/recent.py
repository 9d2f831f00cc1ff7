"""The requests that `/admin/requests` shows: the latest, and failed ones for longer."""

import time
from collections import deque
from datetime import datetime

from gateway.core.access_log import AccessLog
from gateway.core.parameters import Json
from gateway.core.redaction import shorten
from gateway.observe.logs import attempt_list, request_fields

KEPT = 500  # In each of three lists, by each worker.
_MAX_MESSAGE = 2000
_KIND = ("status", "route", "model", "key", "backend", "message")


class RecentRequests:
    """One worker's latest requests, in bounded memory.

    Trouble has lists of its own, so that neither good traffic nor a flood of refusals pushes out
    the failures of the fleet.
    """

    def __init__(self) -> None:
        # A plain success is small, and is put into words only if somebody asks.
        self._sound: deque[AccessLog | Json] = deque(maxlen=KEPT)
        self._failed: deque[Json] = deque(maxlen=KEPT)
        self._troubled: deque[Json] = deque(maxlen=KEPT)  # Refused, or answered after a failure.
        self.failures = 0  # How many have been added.

    def add(self, log: AccessLog) -> None:
        generation, error = log.generation, log.error
        attempts = generation.attempts if generation else ()
        if error:
            self.failures += 1
            (self._failed if error.status >= 500 else self._troubled).append(_entry(log))
        elif len(attempts) > 1 or log.dropped or (generation and generation.dropped):
            retried = any(attempt.error for attempt in attempts)
            (self._troubled if retried else self._sound).append(_entry(log))
        else:
            self._sound.append(log)

    def entries(self, failed: bool) -> list[Json]:
        """Those that it holds, or only the failed ones, in no order."""
        if failed:
            return [*self._failed, *(entry for entry in self._troubled if entry["error"])]
        sound = (_entry(each) if isinstance(each, AccessLog) else each for each in self._sound)
        return [*self._failed, *self._troubled, *sound]


def group_repeats(entries: list[Json]) -> list[Json]:
    """The first entry of each kind, with the `count` of its kind. A flood then takes one line."""
    kinds: dict[tuple[object, ...], Json] = {}
    for entry in entries:
        kind = tuple(entry[name] for name in _KIND)
        if kind in kinds:
            kinds[kind]["count"] += 1
        else:
            kinds[kind] = entry | {"count": 1}
    return list(kinds.values())


def _entry(log: AccessLog) -> Json:
    """The log's line, with every attempt and with the replicas' own error text."""
    fields = request_fields(log, time.time() - time.monotonic(), replica_errors=True)
    ended: datetime = fields.pop("time")
    del fields["level"], fields["message"]
    return {
        "id": fields.pop("request_id"),
        "time": ended.isoformat(timespec="microseconds").replace("+00:00", "Z"),
        "error": None,
        **fields,
        "message": shorten(log.error.message, _MAX_MESSAGE) if log.error else None,
        "attempts": attempt_list(log.generation, True) if log.generation else [],
    }
