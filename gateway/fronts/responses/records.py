"""Where stored responses are kept: counted records that expire, in Redis or on this server."""

import asyncio
import math
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from gateway.config.cache import RedisConfig
from gateway.config.schema import Config
from gateway.core.errors import Unavailable
from gateway.shared.redis import Argument, RedisLink, RedisUnavailable

T = TypeVar("T")

# Seconds. A request can do without the cache, but not without its history.
_PATIENCE = 3.0

# Takes the data and the life in milliseconds.
_HOLD = """
redis.call('HSET', KEYS[1], 'data', ARGV[1])
redis.call('HINCRBY', KEYS[1], 'holders', 1)
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
"""
_RELEASE = """
if not redis.call('HGET', KEYS[1], 'holders') then return 0 end
if redis.call('HINCRBY', KEYS[1], 'holders', -1) > 0 then return 0 end
return redis.call('DEL', KEYS[1])
"""
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, holders INT, expires REAL, data BLOB);
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires);
"""
_BYTES_IN_USE = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DELETE_OLDEST = """
DELETE FROM records WHERE rowid = (SELECT rowid FROM records ORDER BY expires, rowid LIMIT 1)
"""


class Records(Protocol):
    """Values that go when their last holder lets go, or their time is up. May be `Unavailable`."""

    async def start(self, config: Config) -> None:
        """Get ready to serve under this config. It is called again after each reload."""

    async def close(self) -> None: ...

    async def get(self, keys: list[str]) -> list[bytes | None]: ...

    async def renew(self, keys: list[str], ttl: float) -> list[bool]:
        """Give each a new life, and tell which of them exist."""

    async def hold(self, records: dict[str, bytes], ttl: float) -> None:
        """Write each, and count one more holder."""

    async def release(self, key: str) -> bool:
        """Count one holder less. Returns whether that deleted it."""


class RedisRecords:
    """Each record is a hash with the fields `data` and `holders`.

    It has a link of its own, so that a long conversation does not hold up the cache's commands.
    """

    def __init__(self, config: RedisConfig) -> None:
        patient = config.model_copy(update={"timeout": max(config.timeout, _PATIENCE)})
        self._link = RedisLink(patient)
        self._prefix = f"{config.prefix}responses:"
        self._started = False

    async def start(self, config: Config) -> None:
        if config.responses.store and not self._started:
            self._started = True
            await self._link.start()

    async def close(self) -> None:
        await self._link.close()

    async def get(self, keys: list[str]) -> list[bytes | None]:
        return await self._run(("HGET", self._prefix + key, "data") for key in keys)

    async def renew(self, keys: list[str], ttl: float) -> list[bool]:
        life = math.ceil(ttl * 1000)
        replies = await self._run(("PEXPIRE", self._prefix + key, life) for key in keys)
        return list(map(bool, replies))

    async def hold(self, records: dict[str, bytes], ttl: float) -> None:
        life = math.ceil(ttl * 1000)
        await self._run(
            ("EVAL", _HOLD, 1, self._prefix + key, data, life) for key, data in records.items()
        )

    async def release(self, key: str) -> bool:
        [deleted] = await self._run([("EVAL", _RELEASE, 1, self._prefix + key)])
        return bool(deleted)

    async def _run(self, commands: Iterable[tuple[Argument, ...]]) -> list[Any]:
        calls = [self._link.call(*command) for command in commands]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        for reply in replies:
            if isinstance(reply, BaseException):
                message = f"Stored responses are out of reach. {reply}"
                raise RedisUnavailable(message, retry_after=1)
        return replies


class LocalRecords:
    """An SQLite table of about `cache.max_memory`. What would expire first makes room.

    It is in memory, or in the `run_folder` that several workers share for as long as they run.
    """

    def __init__(self, run_folder: Path | None) -> None:
        self._path = run_folder / "responses.db" if run_folder else ":memory:"
        self._capacity = 0
        self._database: sqlite3.Connection | None = None
        # Another worker may hold the lock, and the event loop must not wait for it.
        self._thread = ThreadPoolExecutor(1, "responses")

    async def start(self, config: Config) -> None:
        self._capacity = config.cache.max_memory if config.responses.store else 0
        if self._database:
            with suppress(Unavailable):
                await self._run(self._evict)

    async def close(self) -> None:
        if self._database:
            await asyncio.wrap_future(self._thread.submit(self._database.close))

    async def get(self, keys: list[str]) -> list[bytes | None]:
        def get(database: sqlite3.Connection) -> list[bytes | None]:
            query = "SELECT data FROM records WHERE key = ?"
            rows = (database.execute(query, (key,)).fetchone() for key in keys)
            return [row[0] if row else None for row in rows]

        return await self._run(get)

    async def renew(self, keys: list[str], ttl: float) -> list[bool]:
        def renew(database: sqlite3.Connection) -> list[bool]:
            query, expires = "UPDATE records SET expires = ? WHERE key = ?", time.time() + ttl
            return [bool(database.execute(query, (expires, key)).rowcount) for key in keys]

        return await self._run(renew)

    async def hold(self, records: dict[str, bytes], ttl: float) -> None:
        def hold(database: sqlite3.Connection) -> None:
            expires = time.time() + ttl
            database.executemany(
                "INSERT INTO records VALUES (?, 1, ?, ?) ON CONFLICT (key) "
                "DO UPDATE SET holders = holders + 1, expires = excluded.expires",
                [(key, expires, data) for key, data in records.items()],
            )
            self._evict(database)
            query = "SELECT 1 FROM records WHERE key = ?"
            if not all(database.execute(query, (key,)).fetchone() for key in records):
                # This undoes the transaction, so the others stay.
                raise Unavailable("It is larger than the store (cache.max_memory).")

        await self._run(hold)

    async def release(self, key: str) -> bool:
        def release(database: sqlite3.Connection) -> bool:
            database.execute("UPDATE records SET holders = holders - 1 WHERE key = ?", (key,))
            query = "DELETE FROM records WHERE key = ? AND holders = 0"
            return bool(database.execute(query, (key,)).rowcount)

        return await self._run(release)

    def _evict(self, database: sqlite3.Connection) -> None:
        while database.execute(_BYTES_IN_USE).fetchone()[0] > self._capacity:
            if not database.execute(_DELETE_OLDEST).rowcount:
                break

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def transaction() -> T:
            if self._database is None:
                opened = sqlite3.connect(self._path, _PATIENCE, isolation_level="IMMEDIATE")
                opened.executescript(_SCHEMA)
                self._database = opened
            with self._database as database:
                database.execute("DELETE FROM records WHERE expires <= ?", (time.time(),))
                return work(database)

        try:
            return await asyncio.wrap_future(self._thread.submit(transaction))
        except sqlite3.Error as error:
            message = f"Stored responses are out of reach: {error}."
            raise Unavailable(message, retry_after=1) from None
