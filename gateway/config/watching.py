"""Notices edits to the config and to the files that it names, and has them applied.

It polls. File events miss bind mounts and swapped links, and size and time miss quick edits.
"""

import asyncio
import contextlib
import hashlib
import logging
import stat
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from gateway.config.loading import ConfigError, load_config
from gateway.config.schema import Config
from gateway.config.values import as_list

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 0.25
# The share of a core that reading the files may take, and the longest pause that this may cause.
_READING_SHARE, _LONGEST_PAUSE = 0.003, 10.0
# How long files must stay as they are before a save counts as finished.
_QUIET_TIME = 0.5
# Larger files, such as vocabularies, are judged by their metadata.
_MAX_HASHED_SIZE = 256 * 2**10
_READ_AT_START = ("server.host", "server.port", "server.workers")

Snapshot = dict[Path, str]


@dataclass(slots=True)
class ConfigState:
    """What `/admin/status` shows of the config file and its reloads."""

    path: Path
    loaded_at: float  # Wall time at which the config in use was applied.
    digest: str  # The start of its file's SHA-256.
    reloads: int = 0
    failures: int = 0
    error: str | None = None  # Why the files as they are now are not in use.
    needs_restart: list[str] = field(default_factory=list)


class ConfigWatcher:
    """Polls the config's files, and calls `apply` with each valid edit.

    `config` is what `load(path)` gave at the start. `load` is called in a thread.
    """

    def __init__(
        self,
        path: Path,
        config: Config,
        apply: Callable[[Config], Awaitable[None]],
        load: Callable[[Path], Config] = load_config,
    ) -> None:
        self._path = Path(path)
        self._first = self._current = config
        self._apply = apply
        self._load = load
        self._triggered = asyncio.Event()
        self._watched = _files_of(config)
        self._seen = self._snapshot()
        self._stamp, self._next_reading = "", 0.0
        self.state = ConfigState(self._path, time.time(), self._seen[self._path])

    def trigger(self) -> None:
        """Reload soon, even if nothing seems to have changed. Call it in the loop's thread."""
        self._triggered.set()

    async def run(self) -> None:
        """Watch until cancelled."""
        # An edit between the first load and the first snapshot would never show as a change.
        if await self._try_load() != self._first:
            self.trigger()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    await self._triggered.wait()
            if self._triggered.is_set() or await asyncio.to_thread(self._has_changed):
                await self._reload()

    async def _reload(self) -> None:
        loaded = await self._load_when_quiet()
        if isinstance(loaded, Exception):
            self._refuse(loaded)
            return
        try:
            await self._apply(loaded)
        except Exception as error:
            self._refuse(error)
        else:
            self._accept(loaded)

    async def _load_when_quiet(self) -> Config | Exception:
        """Load the files, once they have stayed the same from well before until after."""
        before = await asyncio.to_thread(self._snapshot)
        while True:
            await asyncio.sleep(_QUIET_TIME)
            self._triggered.clear()
            loaded = await self._try_load()
            self._watched = _files_of(loaded if isinstance(loaded, Config) else self._current)
            if isinstance(loaded, ConfigError):
                self._watched.update(loaded.files)
            after = await asyncio.to_thread(self._snapshot)
            if after == {file: before.get(file) for file in after}:
                self._seen = after
                return loaded
            before = after

    async def _try_load(self) -> Config | Exception:
        try:
            return await asyncio.to_thread(self._load_regular_file)
        except Exception as error:
            return error

    def _load_regular_file(self) -> Config:
        # A pipe gives its content once; a second read would find nothing, or wait for ever.
        return self._current if self._path.is_fifo() else self._load(self._path)

    def _accept(self, config: Config) -> None:
        if self._current.keys and not config.keys:
            logger.warning("%s has no keys any more: every client is let in.", self._path)
        self._current = config
        state = self.state
        state.loaded_at = time.time()
        state.digest = self._seen[self._path]
        state.reloads += 1
        state.error = None
        state.needs_restart = [
            name
            for name in _READ_AT_START
            if attrgetter(name)(config) != attrgetter(name)(self._first)
        ]
        logger.info("Reloaded %s.", self._path)
        if state.needs_restart:
            logger.warning("Restart the gateway to apply %s.", ", ".join(state.needs_restart))

    def _refuse(self, error: Exception) -> None:
        explained = isinstance(error, ConfigError)
        self.state.failures += 1
        self.state.error = str(error) if explained else f"{type(error).__name__}: {error}"
        logger.error(
            "The edit of %s was not applied, and the previous config stays in use:\n%s",
            self._path,
            self.state.error,
            exc_info=None if explained else error,
        )

    def _has_changed(self) -> bool:
        """Reading many files takes long, so it is done less often, or when the config is saved."""
        stamp, now = _fingerprint(self._path, 0), time.monotonic()
        if stamp == self._stamp and now < self._next_reading:
            return False
        began = time.thread_time()
        snapshot = self._snapshot()
        pause = (time.thread_time() - began) / _READING_SHARE
        self._stamp, self._next_reading = stamp, now + min(pause, _LONGEST_PAUSE)
        return snapshot != self._seen

    def _snapshot(self) -> Snapshot:
        snapshot = {file: _fingerprint(file, _MAX_HASHED_SIZE) for file in _expand(self._watched)}
        return snapshot | {self._path: _fingerprint(self._path, float("inf"))}


def _files_of(config: Config) -> set[Path]:
    files = {config.tls.ca_file, config.tls.cert_file, config.tls.key_file}
    for key in config.keys:
        files.update(as_list(key.key_file))
    for model in config.models.values():
        files.add(model.chat_template)
        # The schema has made folders absolute. Anything else is a hub id.
        if model.tokenizer and Path(model.tokenizer).is_absolute():
            files.add(Path(model.tokenizer))
    return {file for file in files if file}


def _expand(paths: Iterable[Path]) -> list[Path]:
    """The paths, and the templates and settings in those that are a tokenizer's folder."""
    files = []
    for path in paths:
        files.append(path)
        with contextlib.suppress(OSError, ValueError):
            if path.is_dir():
                for pattern in ("*.json", "*.jinja", "*/*.jinja", "*/config.json"):
                    files += path.glob(pattern)
    return files


def _fingerprint(file: Path, max_hashed_size: float) -> str:
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            return "not a file"
        if status.st_size > max_hashed_size:
            return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except (OSError, ValueError):
        return "unreadable"
