"""Limits on requests in flight that hold over all processes on one Redis.

A process takes a place at once, and has Redis confirm it before the request goes out. Redis keeps
one count for each process. A count that is not renewed expires, so a dead process's places come
back. Without Redis, each process keeps to the limit on its own.
"""

import asyncio
import hashlib
import math
import secrets
import time
from weakref import WeakValueDictionary

from gateway.routing.queue import Queue
from gateway.shared.redis import Argument, RedisLink, RedisUnavailable

_RENEWAL = 1.0
_LIFETIME = 4.0
# A process whose requests wait for other processes' places asks this often, about so many limits.
_POLL = 0.025
_POLLED_AT_ONCE = 16
_POLLS_VALID = 4

# A hash with a field for each process: its count, when that expires, and since and until when it
# has stood in line. Those in line are owed a place each, in order, so a busy process cannot keep
# all places to itself. Takes the process, its count, the count's lifetime, a limit that the count
# must fit into (or 0), and how long to stand in line (or 0). Returns the places held or owed
# elsewhere. Times are milliseconds by Redis's clock.
_UPDATE = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local me, count, life = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local limit, patience = tonumber(ARGV[4]), tonumber(ARGV[5])
local others, line, since, till = 0, {}, now, 0
local fields = redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do
  local held, expires, from, to = string.match(fields[i + 1], '(%d+) (%d+) (%d+) (%d+)')
  if not held or tonumber(expires) < now then
    redis.call('HDEL', KEYS[1], fields[i])
  elseif fields[i] ~= me then
    others = others + held
    if tonumber(to) > now then table.insert(line, tonumber(from)) end
  elseif tonumber(to) > now then
    since, till = tonumber(from), tonumber(to)
  end
end
for _, from in ipairs(line) do
  if from < since or till == 0 then others = others + 1 end
end
if limit > 0 then
  if others + count > limit then return others end
  till = 0
elseif patience > 0 then
  till = now + patience
end
redis.call('HSET', KEYS[1], me, string.format('%d %.0f %.0f %.0f', count, now + life, since, till))
redis.call('PEXPIRE', KEYS[1], life)
return others
"""


class Places:
    """The places of one key, or of one replica."""

    __slots__ = ("__weakref__", "_others", "_others_until", "_registry", "id", "queues", "used")

    def __init__(self, name: str, registry: "PlaceRegistry") -> None:
        self.id = hashlib.sha256(name.encode()).hexdigest()[:32]
        self.used = 0
        self.queues: dict[Queue, None] = {}  # Those that found no room, in the order of turns.
        self._others = 0
        self._others_until = 0.0
        self._registry = registry

    def has_room(self, limit: int, queue: Queue) -> bool:
        """If not, `queue` is served when there may be."""
        if self._others and time.monotonic() > self._others_until:
            self._others = 0
        if self.used + self._others < limit:
            return True
        self.queues[queue] = None
        self._registry.watch(self)
        return False

    def take(self) -> None:
        """Take a place, which `confirm` must then confirm."""
        self.used += 1
        self._registry.hold(self)

    async def confirm(self, limit: int) -> bool:
        """Whether the other processes leave room for the places taken."""
        used = self.used
        others = await self._registry.ask(self, limit=limit)
        self.note_others(others)
        if not others or used + others <= limit:
            return True
        # Nothing else may refer to these places now, and the refusal would be forgotten with them.
        self._registry.watch(self)
        return False

    def give_back(self) -> None:
        """Give a place back, confirmed or not."""
        self.used -= 1
        self._registry.report(self)

    def note_others(self, others: int) -> None:
        """Believe for a moment that so many places are held or owed elsewhere."""
        self._others = others
        self._others_until = time.monotonic() + self._registry.validity

    def wake(self) -> None:
        """Serve the queues that found no room. They take turns at being the first."""
        queues, self.queues = self.queues, {}
        for queue in queues:
            queue.serve()
        if (first := next(iter(queues), None)) in self.queues:
            self.queues[first] = self.queues.pop(first)


class PlaceRegistry:
    """All of this process's `Places`, and their traffic with Redis. It outlives reloads."""

    def __init__(self) -> None:
        self.redis: RedisLink | None = None
        self.validity = _POLLS_VALID * _POLL  # For how long Redis's last word is believed.
        self._id = secrets.token_hex(8)
        self._places: WeakValueDictionary[str, Places] = WeakValueDictionary()
        self._held: set[Places] = set()
        self._watched: set[Places] = set()
        self._renewal: asyncio.TimerHandle | None = None
        self._poller: asyncio.Task[None] | None = None

    def __getitem__(self, name: str) -> Places:
        return self._places.get(name) or self._places.setdefault(name, Places(name, self))

    @property
    def is_shared(self) -> bool:
        """Whether places must be confirmed by Redis now."""
        return self.redis is not None and self.redis.up

    def hold(self, places: Places) -> None:
        """Keep renewing this count in Redis, until it is zero."""
        self._held.add(places)
        if self._renewal is None:
            self._renewal = asyncio.get_running_loop().call_later(_RENEWAL, self._renew)

    def watch(self, places: Places) -> None:
        """Soon ask Redis again whether there is room, and stand in line for it."""
        if self.is_shared:
            self._watched.add(places)
            if self._poller is None or self._poller.done():
                self._poller = asyncio.create_task(self._poll())

    def report(self, places: Places) -> None:
        """Tell Redis the count, without waiting."""
        if not places.used:
            self._held.discard(places)
        if self.redis and self.redis.up:
            self.redis.send(*self._command(self.redis, places, 0, 0))

    async def ask(self, places: Places, *, limit: int = 0, patience: float = 0) -> int:
        """The places held or owed elsewhere, which is 0 if Redis does not say."""
        if self.redis is None:
            return 0
        try:
            return int(await self.redis.call(*self._command(self.redis, places, limit, patience)))
        except RedisUnavailable:
            return 0

    def _command(
        self, redis: RedisLink, places: Places, limit: int, patience: float
    ) -> tuple[Argument, ...]:
        arguments = (self._id, places.used, int(_LIFETIME * 1000), limit, int(patience * 1000))
        return "EVAL", _UPDATE, 1, f"{redis.prefix}places:{places.id}", *arguments

    def _renew(self) -> None:
        self._renewal = None
        for places in list(self._held):
            self.report(places)
            self.hold(places)

    async def _poll(self) -> None:
        while self._watched:
            pause = _POLL * math.ceil(len(self._watched) / _POLLED_AT_ONCE)
            self.validity = _POLLS_VALID * pause
            await asyncio.sleep(pause)
            wanted = [places for places in self._watched if any(places.queues)]
            self._watched.clear()
            answers = [self.ask(places, patience=self.validity) for places in wanted]
            for places, others in zip(wanted, await asyncio.gather(*answers), strict=True):
                places.note_others(others)
            queues = {queue: None for places in wanted for queue in places.queues}
            for places in wanted:
                places.queues.clear()
            for queue in queues:
                queue.serve()
