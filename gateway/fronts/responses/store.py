"""Stored responses, and the conversations that led to them: in Redis, or on this server.

A conversation is cut into turns, each named by the hash of all up to its end. A response holds its
last turn, and each turn the one before. So every turn is kept once, whether a client continues by
`previous_response_id` or sends it all again, and it goes with the last response that needs it.

In Redis, a record is a hash at `<prefix>responses:<owner>:response:<id>` or `…:turn:<hash>`.
`holders` counts the records that need it. `data` is a version byte (1), then zlib of JSON:
`{response, turn}`, or `{items, earlier}` with the hashes of up to 16 turns before. Another version
is an error.
"""

import asyncio
import hashlib
import math
import re
import sqlite3
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import orjson

from gateway.config.cache import RedisConfig
from gateway.config.schema import Config
from gateway.core.concurrency import off_loop_if_large
from gateway.core.errors import GatewayError, NotFound, TooLarge, Unavailable
from gateway.core.parameters import Json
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


_VERSION = b"\x01"
# A turn names so many before it, so that a conversation is read in few round trips.
_LINKS = 16
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{24})")
# The response's own id, then `i` if the item was input, then its position.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})(i?)[0-9a-f]{2,8}")


class PreviousNotFound(NotFound):
    """As OpenAI answers a `previous_response_id` that it does not know."""

    status = 400
    code = "previous_response_not_found"


@dataclass(frozen=True, slots=True)
class _Turn:
    key: str
    earlier: list[str]  # The keys of the nearest turns before it, in order.
    items: bytes  # As JSON.

    def encode(self) -> bytes:
        return _encode({"earlier": self.earlier, "items": orjson.Fragment(self.items)})


class ResponseStore:
    """The responses of one key, for the length of one request.

    It reads at most `max_size` bytes of conversation, and takes memory for them by `reserve`.
    """

    def __init__(
        self,
        records: Records,
        owner: str,
        ttl: float,
        max_size: int,
        reserve: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        self.size = 0  # Of what it has read.
        self._reserve = reserve
        self._records = records
        self._scope = hashlib.sha256(owner.encode()).hexdigest()[:24]
        self._ttl = ttl
        self._max_size = max_size

    async def save(self, response: Json, items: list[Json], size: int) -> None:
        """Keep a response with its whole input, of about `size` bytes. Raises `Unavailable`."""
        turns = await off_loop_if_large(size, lambda: _cut_into_turns(items))
        keys = [self._key("turn", turn.key) for turn in turns]
        exists = await self._records.renew(keys, self._ttl)

        def encode() -> dict[str, bytes]:
            # A turn gains a holder if what follows it is new, as the response always is.
            changed = zip(keys, turns, exists, [*exists[1:], False], strict=False)
            records = {key: turn.encode() for key, turn, *both in changed if not all(both)}
            record = {"response": response, "turn": turns[-1].key if turns else None}
            return records | {self._key("response", response["id"]): _encode(record)}

        await self._records.hold(await off_loop_if_large(size, encode), self._ttl)
        if not all(await self._records.renew(keys[:1], self._ttl)):
            raise Unavailable("The store made room for it by dropping its own first turn.")

    async def response(self, response_id: str) -> Json:
        """The response as its client got it. Raises `NotFound`."""
        response: Json = (await self._record(response_id))["response"]
        return response

    async def input_items(self, response_id: str) -> list[Json]:
        """All that the model was given, earlier turns included, each with an id and a type."""
        items = await self._input(await self._record(response_id))
        stem = response_id.removeprefix("resp_")
        listed: dict[str, Json] = {}
        for index, item in enumerate(items):
            item_id = item.get("id")
            if not isinstance(item_id, str) or item_id in listed:  # Paging goes by the id.
                item_id = f"{'msg' if 'role' in item else 'item'}_{stem}i{index:02x}"
            listed[item_id] = _in_full(item) | {"id": item_id}
        return list(listed.values())

    async def history(self, response_id: str) -> list[Json]:
        """The items that a request continues, if this is its `previous_response_id`."""
        try:
            record = await self._record(response_id)
            output = record["response"]["output"]
            await self._count(len(orjson.dumps(output)))
            return [*await self._input(record), *output]
        except NotFound as error:
            raise PreviousNotFound(error.message, param="previous_response_id") from None

    async def items(self, ids: dict[int, str]) -> dict[int, Json]:
        """The items that references name. Both are by their position in `input`."""
        matches = {index: _ITEM_ID.fullmatch(item_id) for index, item_id in ids.items()}
        names = list({f"resp_{match[1]}" for match in matches.values() if match})
        known: dict[str, Json] = {}
        wanted = set(ids.values())
        async for record in self._read_each("response", names):
            output = record["response"]["output"] if record else ()
            known |= {item["id"]: item for item in output if item["id"] in wanted}
        for name in {f"resp_{match[1]}" for match in matches.values() if match and match[2]}:
            with suppress(NotFound):
                known |= {item["id"]: item for item in await self.input_items(name)}
        for index, item_id in ids.items():
            if item_id not in known:
                raise NotFound(
                    f"The item '{item_id[:100]}' is not among this key's stored responses.",
                    param=f"input[{index}]",
                )
            await self._count(len(orjson.dumps(known[item_id])))
        return {index: known[item_id] for index, item_id in ids.items()}

    async def delete(self, response_id: str) -> None:
        """Also deletes the turns that no other response has."""
        turn = (await self._record(response_id))["turn"]
        released = await self._records.release(self._key("response", response_id))
        while released and turn:
            [record] = await self._read("turn", [turn])
            self.size = 0  # It is not kept.
            released = await self._records.release(self._key("turn", turn))
            turn = record["earlier"][-1] if record and record["earlier"] else None

    async def _record(self, response_id: str) -> Json:
        if _RESPONSE_ID.fullmatch(response_id):
            [record] = await self._read("response", [response_id])
            if record:
                return record
        raise NotFound(
            f"The response '{response_id[:100]}' is not stored for this key. It may have expired "
            "(responses.ttl), been deleted, or come with 'store': false."
        )

    async def _input(self, response: Json) -> list[Json]:
        turns: list[Json] = []
        keys = [response["turn"]] if response["turn"] else []
        while keys:
            records = [record for record in await self._read("turn", keys) if record]
            if len(records) < len(keys):
                raise NotFound(
                    "The store has dropped a part of this conversation to make room. "
                    "Send all of it in 'input'."
                )
            turns[:0] = records
            keys = records[0]["earlier"]
        return [item for turn in turns for item in turn["items"]]

    async def _read(self, kind: str, names: list[str]) -> list[Json | None]:
        return [record async for record in self._read_each(kind, names)]

    async def _read_each(self, kind: str, names: list[str]) -> AsyncIterator[Json | None]:
        """A few at a time, so that the size is checked before all of them are in memory."""
        for start in range(0, len(names), _LINKS):
            keys = [self._key(kind, name) for name in names[start : start + _LINKS]]
            for data in await self._records.get(keys):
                if data is None:
                    yield None
                    continue
                text = await off_loop_if_large(4 * len(data), partial(_decompress, data))
                if kind == "turn":
                    await self._count(len(text))
                yield orjson.loads(text)

    async def _count(self, size: int) -> None:
        self.size += size
        if self.size > self._max_size:
            raise TooLarge(
                f"The conversation is larger than {self._max_size} bytes (server.max_body)."
            )
        if self._reserve:
            await self._reserve(size)

    def _key(self, kind: str, name: str) -> str:
        return f"{self._scope}:{kind}:{name}"


def _cut_into_turns(items: list[Json]) -> list[_Turn]:
    turns: list[_Turn] = []
    digest = hashlib.sha256()
    for turn in _turn_items(items):
        encoded = orjson.dumps(turn)
        digest.update(encoded)
        turns.append(_Turn(digest.hexdigest()[:32], [t.key for t in turns[-_LINKS:]], encoded))
    return turns


def _turn_items(items: list[Json]) -> Iterator[list[Json]]:
    """A turn ends where an earlier request did: before the model's first item."""
    start, answering = 0, True
    for index, item in enumerate(items):
        kind = item.get("type") or ""
        is_models = item.get("role") == "assistant" or kind.endswith(("reasoning", "_call"))
        if is_models and not answering:
            yield items[start:index]
            start = index
        answering = is_models
    if items:
        yield items[start:]


def _in_full(item: Json) -> Json:
    """In the full form of the API's item lists, where a request may use a short one."""
    kind = item.get("type") or "message"
    listed = item | {"type": kind, "status": item.get("status") or "completed"}
    if kind == "message" and isinstance(text := item["content"], str):
        output = {"type": "output_text", "annotations": []}
        part = output if item["role"] == "assistant" else {"type": "input_text"}
        listed["content"] = [{**part, "text": text}]
    return listed


def _encode(record: Json) -> bytes:
    return _VERSION + zlib.compress(orjson.dumps(record), 1)


def _decompress(data: bytes) -> bytes:
    if not data.startswith(_VERSION):
        raise GatewayError("The response is stored in a format that this release cannot read.")
    try:
        return zlib.decompress(data[1:])
    except zlib.error:
        raise GatewayError("The stored response is damaged.") from None
