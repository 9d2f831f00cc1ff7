"""How workers and instances tell one another what they have placed where.

Each process appends its jobs' events to one Redis stream, and replays the others' into its own
`Adaptive`. So all see about the same load and prefixes, and learn from all answers. No request
waits for this, and without Redis each process goes on with what it knows.
"""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import orjson

from gateway.routing.adaptive import Adaptive
from gateway.routing.load import Job, ReplicaLoad
from gateway.routing.prefixes import Fingerprint
from gateway.shared.redis import RedisLink, RedisUnavailable

logger = logging.getLogger(__name__)

_HEARTBEAT = 1.0
_SILENCE_TO_FORGET = 3.5
_READ_WAIT = 0.5
_READ_TIMEOUT = 3.0
_RECONNECT_PAUSE = 0.5
# Entries of the stream. A reader that falls further behind is mended by the next heartbeat.
_STREAM_LENGTH = 256
_STREAM_LIFETIME_MS = 60_000
# News goes out at once, but a busy process gathers it for this long, after a burst of this many.
_GAP = 0.005
_BURST = 32

_PLACED, _BEGAN, _ENDED = range(3)


class Ledger:
    """Records one model's jobs in its `Adaptive`, and tells the peers."""

    def __init__(self, model: str, peers: "Peers", on_room: Callable[[], None]) -> None:
        self.adaptive = Adaptive()
        self.on_room = on_room
        self._model = model
        self._peers = peers
        peers.enter(model, self)

    def place(
        self, load: ReplicaLoad, prompt: Fingerprint, stream: bool, low: bool, now: float
    ) -> Job:
        """See `Adaptive.place`."""
        job = self.adaptive.place(load, prompt, stream, low, now)
        if self._peers.has_peers:
            facts = (self._model, load.name, prompt.size, prompt.hashes, stream, low)
            self._peers.tell(job, _PLACED, facts)
        return job

    def begin(self, job: Job, now: float) -> None:
        """See `Adaptive.begin`."""
        self.adaptive.begin(job, now - job.sent, now)
        if self._peers.has_peers:
            self._peers.tell(job, _BEGAN, now - job.sent)

    def end(self, job: Job, answered: bool, now: float) -> None:
        """See `Adaptive.end`."""
        self.adaptive.end(job, answered, now)
        if self._peers.has_peers:
            self._peers.tell(job, _ENDED, answered)


@dataclass(slots=True)
class _Peer:
    """Another process: when it was last heard, and its jobs by their numbers."""

    heard: float = 0.0
    jobs: dict[int, tuple[Ledger, Job]] = field(default_factory=dict)


class _Throttle:
    """A token bucket that says how long to pause."""

    def __init__(self) -> None:
        self._due = 0.0

    def pause(self, now: float) -> float:
        self._due = max(self._due, now - _BURST * _GAP) + _GAP
        return max(self._due - now, 0)


class Peers:
    """This process's end of the stream, for all its models. It outlives reloads."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._ledgers: WeakValueDictionary[str, Ledger] = WeakValueDictionary()
        self.has_peers = False  # Whether another process has been heard. Until then, none is told.
        self._clock = clock
        self._id = secrets.token_hex(8)
        self._redis: RedisLink | None = None
        self._reader: asyncio.Task[None] | None = None
        self._peers: dict[str, _Peer] = {}
        self._numbers = itertools.count()
        self._jobs: dict[Job, int] = {}
        self._news: list[tuple[int, int, object]] = []
        self._writing, self._reading = _Throttle(), _Throttle()
        self._next_heartbeat = 0.0

    def __len__(self) -> int:
        """The other processes that have had requests lately."""
        return len(self._peers)

    def enter(self, model: str, ledger: Ledger) -> None:
        """Pass the model's news to this ledger, for as long as it lives."""
        self._ledgers[model] = ledger
        self._divide([ledger])

    def connect(self, redis: RedisLink | None) -> None:
        """Follow the stream on this Redis from now on, or on none."""
        if redis is not self._redis:
            if self._reader:
                self._reader.cancel()
            self._redis = redis
            self._reader = asyncio.create_task(self._keep_reading(redis)) if redis else None
            self._forget(silence=-1)

    async def close(self) -> None:
        """Stop following the stream."""
        reader = self._reader
        self.connect(None)
        if reader:
            await asyncio.wait([reader], timeout=2 * _READ_WAIT)

    def tell(self, job: Job, event: int, facts: object) -> None:
        """Send one event of a job soon."""
        if event == _PLACED:
            self._jobs[job] = next(self._numbers)
        number = self._jobs.pop(job, None) if event == _ENDED else self._jobs.get(job)
        if number is None:
            return
        if not self._news:
            asyncio.get_running_loop().call_later(self._writing.pause(self._clock()), self._send)
        self._news.append((number, event, facts))

    def hear(self, message: bytes) -> None:
        """Apply one entry of the stream."""
        sender, news = (entry := orjson.loads(message))["from"], entry["news"]
        if sender == self._id:
            return
        self.has_peers = True
        if entry.get("hello"):
            self._send()  # So that it knows that it is not alone.
        now = self._clock()
        if (peer := self._peers.get(sender)) is None:
            peer = self._peers[sender] = _Peer()
            self._divide(self._ledgers.values())
        peer.heard = now
        eased = {self._replay(peer, number, event, facts, now) for number, event, facts in news}
        if "jobs" in entry:
            lost = peer.jobs.keys() - set(entry["jobs"])
            eased |= {self._replay(peer, number, _ENDED, False, now) for number in lost}
        for ledger in filter(None, eased):
            ledger.on_room()

    def _replay(
        self, peer: _Peer, number: int, event: int, facts: Any, now: float
    ) -> Ledger | None:
        """Returns the ledger in which the event may have made room."""
        if event == _PLACED:
            model, replica, size, hashes, stream, low = facts
            if (known := self._ledgers.get(model)) and (load := known.adaptive.loads.get(replica)):
                prompt = Fingerprint(size, hashes)
                peer.jobs[number] = known, known.adaptive.place(load, prompt, stream, low, now)
            return None
        if number not in peer.jobs:
            return None
        ledger, job = peer.jobs[number]
        if event == _BEGAN:
            ledger.adaptive.begin(job, facts, now)
        else:
            del peer.jobs[number]
            ledger.adaptive.end(job, facts, now)
        return ledger

    def _send(self) -> None:
        entry: dict[str, object] = {"from": self._id, "news": self._news}
        self._news = []
        if self._redis is None or not self._redis.up:
            return
        heartbeat = self._clock() >= self._next_heartbeat
        if heartbeat:
            self._next_heartbeat = self._clock() + _HEARTBEAT
            entry["jobs"] = list(self._jobs.values())
        message = orjson.dumps(entry)
        self._redis.send(*_append(self._redis, message), size=len(message))
        if heartbeat:
            self._redis.send("PEXPIRE", _stream(self._redis), _STREAM_LIFETIME_MS)

    def _forget(self, silence: float) -> None:
        now = self._clock()
        for name, peer in list(self._peers.items()):
            if now - peer.heard > silence:
                del self._peers[name]
                for ledger, job in peer.jobs.values():
                    ledger.adaptive.end(job, False, now)
                self._divide(self._ledgers.values())

    def _divide(self, ledgers: Iterable[Ledger]) -> None:
        position = sum(name < self._id for name in self._peers)
        for ledger in ledgers:
            ledger.adaptive.divide(position, len(self._peers) + 1)

    def _is_wanted(self) -> bool:
        """Cancelling the reader is not enough, since the client may swallow a cancellation."""
        return self._reader is asyncio.current_task()

    async def _keep_reading(self, redis: RedisLink) -> None:
        last_error = ""
        while self._is_wanted():
            try:
                await self._read(redis)
            except RedisUnavailable as error:
                # The link reports an outage itself. This is for a refusal, as by an ACL.
                if redis.up and error.message != last_error:
                    logger.warning("Cannot share load with other processes: %s", error.message)
                last_error = error.message
            self._forget(_SILENCE_TO_FORGET)
            await asyncio.sleep(_RECONNECT_PAUSE)

    async def _read(self, redis: RedisLink) -> None:
        stream, wait = _stream(redis), int(_READ_WAIT * 1000)
        async with redis.own_client() as client:

            async def call(*command: object) -> Any:
                async with asyncio.timeout(_READ_TIMEOUT):
                    [reply] = await client.run([command])
                if isinstance(reply, Exception):
                    raise reply
                return reply

            async with asyncio.timeout(_READ_TIMEOUT):
                await client.ping()
            hello = orjson.dumps({"from": self._id, "news": [], "hello": True})
            position = await call(*_append(redis, hello))
            await call("PEXPIRE", stream, _STREAM_LIFETIME_MS)
            while self._is_wanted():
                for _, entries in await call("XREAD", "BLOCK", wait, "STREAMS", stream, position):
                    position = entries[-1][0]
                    for _, fields in entries:
                        # Whatever else is written there must not end the reading.
                        with contextlib.suppress(LookupError, TypeError, ValueError):
                            self.hear(fields[b"m"])
                if self._jobs and self._clock() >= self._next_heartbeat:
                    self._send()
                self._forget(_SILENCE_TO_FORGET)
                if pause := self._reading.pause(self._clock()):
                    await asyncio.sleep(pause)


def _stream(redis: RedisLink) -> str:
    """The number is the version of the format."""
    return f"{redis.prefix}load:1"


def _append(redis: RedisLink, message: bytes) -> tuple[str | int | bytes, ...]:
    return "XADD", _stream(redis), "MAXLEN", "~", _STREAM_LENGTH, "*", "m", message
