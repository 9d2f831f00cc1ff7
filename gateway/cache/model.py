"""One model's view of the cache: replay an answer, follow one under way, or generate it."""

import asyncio
from dataclasses import dataclass, field

from gateway.cache.entry import read_answer, seal, unseal
from gateway.cache.keys import Keys
from gateway.cache.shared import FellBehind, Produce, SharedGeneration, replay
from gateway.cache.store import Lookup, Store
from gateway.core.access_log import AccessLog
from gateway.core.errors import InvalidRequest
from gateway.core.events import Sink

# A request waits for this many leaders in turn, so that failures cannot make a long line of them.
_MAX_LEADERS = 2
_FIRST_POLL = 0.005
_LONGEST_POLL = 0.1


@dataclass(frozen=True, slots=True)
class CacheControl:
    """What a request's `Cache-Control` header allows."""

    read: bool = True  # Whether a stored answer, or one under way, will do.
    store: bool = True

    @staticmethod
    def parse(value: bytes | None) -> "CacheControl":
        if not value:
            return USE_CACHE
        directives = {directive.strip() for directive in value.lower().split(b",")}
        if b"no-store" in directives:
            return CacheControl(read=False, store=False)
        return CacheControl(read=not directives & {b"no-cache", b"max-age=0"})


USE_CACHE = CacheControl()


@dataclass(slots=True, unsafe_hash=True)
class InputKey:
    """One request's key for one input. `get_many` leaves in it what `put` needs."""

    text: str
    lookup: Lookup | None = field(default=None, compare=False, repr=False)


class ModelCache:
    """The cache, with one model's keys and lifetime."""

    def __init__(
        self,
        keys: Keys,
        store: Store,
        under_way: dict[str, SharedGeneration],
        ttl: float,
        max_entry: int,
    ) -> None:
        self.keys = keys
        self._store = store
        self._under_way = under_way
        self._ttl = ttl
        self._max_entry = max_entry

    async def serve(
        self, key: str, log: AccessLog, sink: Sink, produce: Produce, control: CacheControl
    ) -> None:
        """Write the whole answer to `sink`, or raise. `log.cache` is set before any of it."""
        if not control.store:
            log.cache = "bypass"
            return await produce(log.start_generation(), sink)
        lookup = await self._store.find(key)
        if control.read:
            missed = await self._share(lookup, log, sink)
            if missed is None:
                return None
            lookup = missed
        log.cache = "miss" if lookup.answered else "bypass"
        shared = SharedGeneration(
            lookup, log.start_generation(), log.stream, self._max_entry, self._settle
        )
        if self._shared_for(lookup) is None:
            self._under_way[key] = shared
        return await shared.lead(sink, produce)

    def input_key(self, scope: str, served: str, *parts: object) -> InputKey | None:
        """`parts` are the input and all else that shapes its result. None if the mode is off."""
        text = self.keys.for_input(scope, served, parts)
        return None if text is None else InputKey(text)

    async def get_many(
        self, keys: list[InputKey], control: CacheControl = USE_CACHE
    ) -> list[bytes | None]:
        if not control.store:
            return [None] * len(keys)
        values = []
        lookups = await self._store.find_many([key.text for key in keys])
        for key, lookup in zip(keys, lookups, strict=True):
            key.lookup = lookup
            values.append(unseal(lookup.entry) if lookup.entry and control.read else None)
        return values

    def put(self, key: InputKey, value: bytes) -> None:
        """Store under a key that went through `get_many`, unless it was cleared since."""
        entry = seal(value)
        if key.lookup is not None and len(entry) <= self._max_entry:
            self._store.keep(key.lookup, entry, self._ttl)

    async def _share(self, lookup: Lookup, log: AccessLog, sink: Sink) -> Lookup | None:
        """Serve another request's answer; else return the lookup to generate one with."""
        key = lookup.key
        leaders = 0
        while True:
            if lookup.entry is not None:
                if await _replay(lookup.entry, log, sink, waited=leaders > 0):
                    return None
                lookup = await self._store.find(key, damaged=lookup)
                if lookup.entry is not None:
                    return lookup
            shared = self._shared_for(lookup)
            if leaders >= _MAX_LEADERS or not (shared or lookup.taken):
                return lookup
            leaders += 1
            log.cache, log.generation = "coalesced", shared.stats if shared else None
            if shared is None:
                lookup = await self._outwait(lookup)
                continue
            self._store.release(lookup)
            follower = await shared.follow(log.stream, sink)
            error = follower.error
            if error is None:
                return None
            # A streamed request can fail where the same one unstreamed would not, and vice versa.
            would_fail_too = shared.stream == log.stream and (
                isinstance(error, InvalidRequest) or leaders >= _MAX_LEADERS
            )
            if isinstance(error, FellBehind) and not follower.served:
                leaders = _MAX_LEADERS
            elif follower.served or would_fail_too:
                raise error
            lookup = await self._store.find(key)

    async def _outwait(self, locked: Lookup) -> Lookup:
        """Wait until another worker's lock has become an entry, or has gone."""
        pause = _FIRST_POLL
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL)
            lookup = await self._store.find(locked.key)
            if lookup.mark != locked.mark:
                return lookup

    def _shared_for(self, lookup: Lookup) -> SharedGeneration | None:
        """This worker's generation of that answer, unless it began before a clear."""
        shared = self._under_way.get(lookup.key)
        if shared and (shared.lookup.mark == lookup.mark or not lookup.answered):
            return shared
        return None

    def _settle(self, shared: SharedGeneration, entry: bytes | None) -> None:
        lookup = shared.lookup
        if self._under_way.get(lookup.key) is shared:
            del self._under_way[lookup.key]
        if entry is None:
            self._store.release(lookup)
        else:
            self._store.keep(lookup, entry, self._ttl)


async def _replay(entry: bytes, log: AccessLog, sink: Sink, waited: bool) -> bool:
    answer = read_answer(entry)
    if answer is None:
        return False
    events, dropped = answer
    log.cache = "coalesced" if waited else "hit"
    log.generation = None
    if dropped:
        log.note_dropped(dropped)
    if log.stream:
        await replay(events, sink)
    else:
        sink.write(events)
    return True
