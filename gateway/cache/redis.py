"""The store in Redis.

A key holds either an entry or, while its answer is being generated, a lock. An answer is written
only over what its lookup saw there. So deleting the keys also voids the answers under way, on every
instance, and a write that arrives late does no harm.
"""

import asyncio
import itertools
import math
import secrets
from typing import Any

from gateway.cache.store import Lookup
from gateway.core.parameters import Json
from gateway.shared.redis import RedisLink, RedisUnavailable

_LOCK = b"lease:"  # As other releases on the same Redis spell it.
_LOCK_MS = 4000
_RENEWAL_PAUSE = 1.0
# Nobody waits for an input's lock. It only has to outlast the request, and is not renewed.
_INPUT_LOCK_MS = 600_000
_MARK_SIZE = 40  # Enough of a value to tell it from another: a whole lock, or an entry's checksum.
_INPUTS_AT_ONCE = 256

# Takes a new lock, its life, and the mark of a damaged entry if there is one.
# Returns what the key holds: the new lock, if it held nothing of use.
_FIND = f"""
local value = redis.pcall('GET', KEYS[1])
if type(value) == 'string' and value:sub(1, {_MARK_SIZE}) ~= ARGV[3] then
  if value:sub(1, {len(_LOCK)}) ~= '{_LOCK.decode()}' then return value end
  local life = redis.call('PTTL', KEYS[1])
  if life >= 0 and life <= tonumber(ARGV[2]) then return value end
end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return ARGV[1]
"""
# Takes the mark expected, and a new value with its life, or none to delete.
# A full Redis refuses the value; the lock must go even so, or others would wait for it.
_SWAP = f"""
if redis.pcall('GETRANGE', KEYS[1], 0, {_MARK_SIZE - 1}) ~= ARGV[1] then return end
local reply = ARGV[2] and redis.pcall('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
if not reply or reply.err then redis.call('DEL', KEYS[1]) end
return reply
"""


class RedisStore:
    """A `Store` in Redis, which all workers and instances share."""

    def __init__(self, link: RedisLink) -> None:
        self._link = link
        self._prefix = f"{link.prefix}cache:"
        self._lock_stem = _LOCK + secrets.token_hex(8).encode()
        self._numbers = itertools.count()
        self._locks: dict[Lookup, bytes] = {}  # Those that this worker holds.
        self._renewal: asyncio.TimerHandle | None = None

    async def find(self, key: str, damaged: Lookup | None = None) -> Lookup:
        if not self._link.up:
            return Lookup(key, answered=False)
        lock = self._new_lock()
        unusable = () if damaged is None or damaged.mark is None else (damaged.mark,)
        try:
            value = await self._link.call(
                "EVAL", _FIND, 1, self._prefix + key, lock, _LOCK_MS, *unusable
            )
        except RedisUnavailable:
            # A Redis that is merely late will still grant the lock.
            return self._hold(Lookup(key, mark=lock, answered=False), lock)
        except asyncio.CancelledError:
            self._swap(key, lock)
            raise
        if value == lock:
            return self._hold(Lookup(key, mark=lock), lock)
        return _lookup(key, value)

    async def find_many(self, keys: list[str]) -> list[Lookup]:
        lookups: list[Lookup] = []
        lock = self._new_lock()
        # In parts, so that other requests' commands get their turn within their deadline.
        for start in range(0, len(keys), _INPUTS_AT_ONCE):
            part = keys[start : start + _INPUTS_AT_ONCE]
            calls = [
                self._link.call("EVAL", _FIND, 1, self._prefix + key, lock, _INPUT_LOCK_MS)
                for key in part
            ]
            values: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
            lookups += [
                _lookup(key, value) if isinstance(value, bytes) else Lookup(key, answered=False)
                for key, value in zip(part, values, strict=True)
            ]
        return lookups

    def keep(self, lookup: Lookup, entry: bytes, ttl: float) -> None:
        self._locks.pop(lookup, None)
        if lookup.mark is not None:
            self._swap(lookup.key, lookup.mark, entry, math.ceil(ttl * 1000), size=len(entry))

    def release(self, lookup: Lookup) -> None:
        if lock := self._locks.pop(lookup, None):
            self._swap(lookup.key, lock)

    async def clear(self, tag: str) -> None:
        await self._link.delete_matching(f"cache:{tag}*")

    def close(self) -> None:
        for lookup in list(self._locks):
            self.release(lookup)
        if self._renewal is not None:
            self._renewal.cancel()

    def status(self) -> Json:
        # Counting the entries would mean scanning all of Redis.
        return {"store": "redis", "entries": None, "bytes": None, "leases": len(self._locks)}

    def _new_lock(self) -> bytes:
        return b"%b%x" % (self._lock_stem, next(self._numbers))

    def _swap(self, key: str, mark: bytes | int, *new: bytes | int, size: int = 0) -> None:
        self._link.send("EVAL", _SWAP, 1, self._prefix + key, mark, *new, size=size)

    def _hold(self, lookup: Lookup, lock: bytes) -> Lookup:
        self._locks[lookup] = lock
        if self._renewal is None:
            self._renewal = asyncio.get_running_loop().call_later(_RENEWAL_PAUSE, self._renew)
        return lookup

    def _renew(self) -> None:
        self._renewal = None
        for lookup, lock in self._locks.items():
            # A stuck client loses the lock, so that it cannot hold up those of other workers.
            if self._link.up and not lookup.stalled:
                self._swap(lookup.key, lock, lock, _LOCK_MS)
        if self._locks:
            self._renewal = asyncio.get_running_loop().call_later(_RENEWAL_PAUSE, self._renew)


def _lookup(key: str, value: bytes) -> Lookup:
    taken = value.startswith(_LOCK)
    return Lookup(key, None if taken else value, value[:_MARK_SIZE], taken=taken)
