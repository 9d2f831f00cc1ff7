"""What a store of answers provides, and the store in the process, for when there is no Redis."""

import mmap
import os
import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gateway.cache.keys import TAG_LENGTH
from gateway.core.errors import Unavailable
from gateway.core.parameters import Json


@dataclass(slots=True, eq=False)
class Lookup:
    """What a store held under a key. An answer is stored through the lookup that preceded it."""

    key: str
    entry: bytes | None = None
    # Changes when the key is cleared, which voids the lookup. None if nothing can be stored.
    mark: bytes | int | None = None
    answered: bool = True  # Whether the store did answer.
    taken: bool = False  # Whether another request holds the lock, and is generating the answer.
    stalled: bool = False  # Set while a slow client holds the generation up.


class Store(Protocol):
    """None of this raises because of the store's own trouble."""

    async def find(self, key: str, damaged: Lookup | None = None) -> Lookup:
        """The entry; else the lock, if nobody has it. What `damaged` found counts as nothing."""

    async def find_many(self, keys: list[str]) -> list[Lookup]:
        """The entries, without locks."""

    def keep(self, lookup: Lookup, entry: bytes, ttl: float) -> None:
        """Store, unless the key was cleared since. This worker's next `find` sees the entry."""

    def release(self, lookup: Lookup) -> None:
        """Give up the lock, if the lookup holds it."""


# What Python takes for an entry's key, expiry and place in the order.
_OVERHEAD = 350


class MemoryStore:
    """A store that drops the least recently used entries. One process needs no locks."""

    def __init__(self, run_folder: Path | None) -> None:
        self._entries: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self._size = 0
        self._capacity = 0
        self._clears = {"": 0}  # How often each model's tag was cleared; "" is for all.
        self._log = _ClearLog(run_folder) if run_folder else None

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._evict()

    async def find(self, key: str, damaged: Lookup | None = None) -> Lookup:
        if damaged:
            self._remove(key)
        return self._find(key)

    async def find_many(self, keys: list[str]) -> list[Lookup]:
        return [self._find(key) for key in keys]

    def keep(self, lookup: Lookup, entry: bytes, ttl: float) -> None:
        key, size = lookup.key, len(entry) + _OVERHEAD
        if lookup.mark != self._mark(key) or size > self._capacity:
            return
        self._remove(key)
        self._entries[key] = (entry, time.monotonic() + ttl)
        self._size += size
        self._evict()

    def release(self, lookup: Lookup) -> None:
        pass

    async def clear(self, tag: str) -> None:
        if self._log is None:
            self._clear(tag)
            return
        try:
            self._log.append(tag)
        except OSError as error:
            raise Unavailable(f"The other workers could not be told: {error.strerror}.") from None
        self._follow_log()

    def close(self) -> None:
        self.resize(0)

    def status(self) -> Json:
        self._follow_log()
        return {"store": "memory", "entries": len(self._entries), "bytes": self._size}

    def _find(self, key: str) -> Lookup:
        mark = self._mark(key)
        found = self._entries.get(key)
        if found is None:
            return Lookup(key, None, mark)
        if found[1] <= time.monotonic():
            self._remove(key)
            return Lookup(key, None, mark)
        self._entries.move_to_end(key)
        return Lookup(key, found[0], mark)

    def _mark(self, key: str) -> int:
        if self._log is not None:
            self._follow_log()
        return self._clears[""] + self._clears.get(key[:TAG_LENGTH], 0)

    def _follow_log(self) -> None:
        if self._log is not None:
            for tag in self._log.news():
                self._clear(tag)

    def _clear(self, tag: str) -> None:
        self._clears[tag] = self._clears.get(tag, 0) + 1
        for key in [key for key in self._entries if key.startswith(tag)]:
            self._remove(key)

    def _remove(self, key: str) -> None:
        if found := self._entries.pop(key, None):
            self._size -= len(found[0]) + _OVERHEAD

    def _evict(self) -> None:
        while self._size > self._capacity:
            _, (entry, _) = self._entries.popitem(last=False)
            self._size -= len(entry) + _OVERHEAD


class _ClearLog:
    """The clears of one server's workers, a line each in a file.

    A few bytes of shared memory change with every line, so looking for news takes no system call.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "cache-clears"
        with (folder / "cache-clears.signal").open("a+b") as file:
            file.truncate(8)
            self._signal = mmap.mmap(file.fileno(), 8)
        self._seen = self._signal[:]
        self._lines_read = 0

    def append(self, tag: str) -> None:
        with self._path.open("a") as file:
            file.write(f"{tag}\n")
        self._signal[:] = os.urandom(8)

    def news(self) -> list[str]:
        if self._signal[:] == self._seen:
            return []
        self._seen = self._signal[:]
        try:
            lines = self._path.read_text().split("\n")[:-1]
        except OSError:
            return [""]  # Something was cleared, so clearing everything is safe.
        news, self._lines_read = lines[self._lines_read :], len(lines)
        return news
