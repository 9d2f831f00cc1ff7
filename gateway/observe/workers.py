"""How the workers of one server see each other's numbers.

Each keeps its latest snapshot in a file of a shared folder, and listens on a named pipe beside it,
its bell. A worker that is asked for the totals rings every bell and reads the rewritten files.
Nothing is reported before it is in a file, and files outlive their workers, so no counter goes
back. A bell that nobody listens to marks a dead worker.
"""

import asyncio
import contextlib
import errno
import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gateway.core.parameters import Json

logger = logging.getLogger(__name__)

_SAVE_INTERVAL = 1.0  # A killed worker takes at most this many seconds of counts with it.
_PATIENCE = 1.0  # After this many seconds, a stalled worker's last snapshot stands for it.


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
    def __init__(self, folder: Path, take_snapshot: Callable[[], Snapshot]) -> None:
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
        files = sorted(set(self._folder.glob("worker-*.json")) - {self._file})
        return await asyncio.gather(*map(self._ask, files))

    async def _ask(self, file: Path) -> Snapshot:
        if file in self._dead:
            return self._dead[file]
        asked = time.monotonic()
        pause = 0.002
        while _ring(file.with_suffix(".bell")):
            await asyncio.sleep(pause)
            snapshot = _read(file)
            if snapshot.taken >= asked or time.monotonic() > asked + _PATIENCE:
                return snapshot
            pause = min(pause * 2, 0.1)
        snapshot = self._dead[file] = _read(file)
        snapshot.alive = False
        return snapshot

    def _answer(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._bell, 2**16)
        self._save()

    def _save_regularly(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_SAVE_INTERVAL, self._save_regularly)
        self._save()

    def _save(self) -> Snapshot:
        snapshot = self._take_snapshot()
        draft = self._file.with_suffix(".draft")
        try:
            draft.write_text(json.dumps(vars(snapshot)))
            draft.replace(self._file)
        except OSError as error:
            if self._can_save:
                logger.warning("Other workers will report old metrics for this one: %s", error)
            self._can_save = False
        else:
            self._can_save = True
        return snapshot


def _read(file: Path) -> Snapshot:
    return Snapshot(**json.loads(file.read_bytes()))


def _ring(bell: Path) -> bool:
    """Returns whether its worker lives."""
    try:
        with os.fdopen(os.open(bell, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            pipe.write(b"!")
    except OSError as error:
        if error.errno in (errno.ENXIO, errno.ENOENT, errno.EPIPE):
            return False
        raise
    return True
