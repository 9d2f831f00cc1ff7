"""A key's rate limits: counted in Redis for all workers, and here for this one.

A request reserves an estimate of its tokens when it is admitted, and settles the real number when
it ends. A key has room while its use and its reservations together are below the limit.
"""

import asyncio
import hashlib
import math
import secrets
import time
from collections import deque
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from gateway.config.schema import KeyConfig
from gateway.core.errors import RateLimited
from gateway.shared.redis import Argument, RedisLink, RedisUnavailable

_SCRIPT = files(__package__).joinpath("counting.lua").read_text()
_UNITS = ("requests per minute", "tokens per minute", "tokens per day")
_NO_WAITS = (0.0, 0.0, 0.0)
_WAIT_FOR_RUNNING = 1.0  # Where only reservations fill the limit, any request's end may make room.
_RENEWAL = 4.0
_LEASE = 15.0  # Redis drops a worker's reservations this long after it last heard of them.
_MAX_TOKENS = 2**40  # Sums stay exact in Lua's floating-point numbers.
_BOOT = time.time() - time.monotonic()


class Window:
    """Use over the last `span` seconds. It is counted, and forgotten, in whole steps."""

    def __init__(self, span: int = 60, step: int = 1) -> None:
        self._span = span
        self._step = step
        self._steps: deque[list[int]] = deque()  # A step's start and its use, oldest first.
        self._total = 0

    def add(self, amount: int, now: float) -> None:
        """Count `amount` as used at `now`."""
        self._total += amount
        start = int(now) // self._step * self._step
        if self._steps and self._steps[-1][0] == start:
            self._steps[-1][1] += amount
        else:
            self._forget(now)
            self._steps.append([start, amount])

    def wait(self, limit: int | None, now: float, reserved: int = 0) -> float:
        """Seconds until there may be room below `limit`; 0 if there is now."""
        if limit is None or self._total + reserved < limit:
            return 0
        self._forget(now)
        left, until = self._total, now
        for start, amount in self._steps:
            if left < limit:
                break
            left, until = left - amount, start + self._span
        return until - now or (_WAIT_FOR_RUNNING if left + reserved >= limit else 0)

    def _forget(self, now: float) -> None:
        while self._steps and self._steps[0][0] + self._span <= now:
            self._total -= self._steps.popleft()[1]


class Reservation:
    """The tokens set aside for one admitted request. They count until it is settled."""

    __slots__ = ("_estimate", "_meter")

    def __init__(self, meter: "Meter | None" = None, estimate: int = 0) -> None:
        self._meter = meter
        self._estimate = estimate

    def settle(self, tokens: int) -> None:
        """Replace the estimate by the real use. Only the first call counts."""
        meter, self._meter = self._meter, None
        if meter is not None:
            meter.settle(self._estimate, min(max(tokens, 0), _MAX_TOKENS))


class Meter:
    """What one key has used and reserved. It outlives reloads, so limits are given to each call.

    This worker's own count always applies, since Redis may be down or may have restarted. Redis is
    told the sum of this worker's reservations, not changes to it, so a lost command does no harm.
    """

    def __init__(self, name: str) -> None:
        self._redis_key = f"limit:2:{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        self._worker = secrets.token_hex(6)
        self._requests = Window()
        self._minute_tokens = Window()
        self._day_tokens = Window(span=86400, step=900)
        self._reserved = 0
        self._redis: RedisLink | None = None
        self._unshared = 0  # Tokens used while Redis was down. They still count for the day.
        self._commands = 0
        self._epoch: bytes = b""  # Names the count in Redis. It changes if that is lost.
        self._offset = 0  # From this worker's clock to the count's own time.
        self._renewal: asyncio.TimerHandle | None = None

    async def check(self, key: KeyConfig, redis: RedisLink | None, ask_all: bool) -> None:
        """Raise `RateLimited` if the key has no room, and count nothing.

        Unless `ask_all`, this worker's own count will do for a yes, which saves a round trip.
        """
        self._redis = redis
        if any(waits := self._local_waits(key)) or ask_all:
            _refuse_if_waiting(key, waits, await self._shared_waits(self._ask(key)))

    async def admit(self, key: KeyConfig, redis: RedisLink | None, estimate: int) -> Reservation:
        """Count one request and reserve `estimate` tokens, or raise `RateLimited`."""
        counts_tokens = bool(key.tokens_per_minute or key.tokens_per_day)
        estimate = min(max(estimate, 0), _MAX_TOKENS) if counts_tokens else 0
        self._redis = redis
        if any(waits := self._local_waits(key)):
            _refuse_if_waiting(key, waits, await self._shared_waits(self._ask(key)))
        answer = self._ask(key, estimate)
        commands = self._commands
        self._reserved += estimate  # Before the answer, so that the rest of a burst sees it.
        try:
            shared = await self._shared_waits(answer)
            now = time.monotonic()
            for_requests = self._requests.wait(key.requests_per_minute, now)
            _refuse_if_waiting(key, (for_requests, 0, 0), shared)
        except BaseException as error:
            self._reserved -= estimate
            # Redis knows of this estimate, unless it refused it and has heard nothing since.
            refused = isinstance(error, RateLimited) and any(shared)
            if estimate and not (refused and commands == self._commands):
                self._share()
            raise
        self._requests.add(1, now)
        self._keep_renewing()
        return Reservation(self if counts_tokens else None, estimate)

    def settle(self, estimate: int, tokens: int) -> None:
        """Release a reservation of `estimate`, and count `tokens` as used."""
        self._reserved -= estimate
        if tokens:
            now = time.monotonic()
            self._minute_tokens.add(tokens, now)
            self._day_tokens.add(tokens, now)
            self._unshared += tokens
        if estimate or tokens:
            self._share(tokens)
            self._keep_renewing()

    def _local_waits(self, key: KeyConfig) -> tuple[float, float, float]:
        now = time.monotonic()
        return (
            self._requests.wait(key.requests_per_minute, now),
            self._minute_tokens.wait(key.tokens_per_minute, now, self._reserved),
            self._day_tokens.wait(key.tokens_per_day, now, self._reserved),
        )

    def _ask(self, key: KeyConfig, estimate: int = -1) -> asyncio.Future[Any] | None:
        """Ask Redis for the waits. Given an estimate, it counts the request if there is room."""
        if not (self._redis and self._redis.up):
            return None
        limits = (limit or 0 for limit in _limits(key))
        return self._redis.call(*self._command(self._redis, 0), estimate, *limits)

    async def _shared_waits(self, answer: asyncio.Future[Any] | None) -> Sequence[float]:
        if answer is None:
            return _NO_WAITS
        try:
            self._epoch, now, *waits = await answer
        except RedisUnavailable:
            return _NO_WAITS
        self._offset = now - _clock()
        return [wait / 1000 for wait in waits]

    def _share(self, tokens: int = 0) -> None:
        if self._redis and self._redis.up:
            self._redis.send(*self._command(self._redis, tokens), -1, 0, 0, 0)

    def _command(self, redis: RedisLink, tokens: int) -> tuple[Argument, ...]:
        self._commands += 1
        for_the_day, self._unshared = self._unshared, 0
        return (
            *("EVAL", _SCRIPT, 1, redis.prefix + self._redis_key),
            *(self._worker, self._epoch, _clock(), self._offset, int(_LEASE * 1000)),
            *(self._reserved, tokens, for_the_day),
        )

    def _keep_renewing(self) -> None:
        if self._renewal or not (self._redis and self._redis.configured):
            return
        if self._reserved or self._unshared:
            self._renewal = asyncio.get_running_loop().call_later(_RENEWAL, self._renew)

    def _renew(self) -> None:
        self._renewal = None
        if self._reserved or self._unshared:
            self._share()
            self._keep_renewing()


def _clock() -> int:
    """Milliseconds since 1970, by a clock that never steps."""
    return int((_BOOT + time.monotonic()) * 1000)


def _limits(key: KeyConfig) -> tuple[int | None, int | None, int | None]:
    return key.requests_per_minute, key.tokens_per_minute, key.tokens_per_day


def _refuse_if_waiting(key: KeyConfig, local: Sequence[float], shared: Sequence[float]) -> None:
    if not (any(local) or any(shared)):
        return
    waits = list(map(max, local, shared))
    wait = max(waits)
    which = waits.index(wait)
    raise RateLimited(
        f"The key {key.name!r} has reached its limit of {_limits(key)[which]} {_UNITS[which]}. "
        f"Try again in {math.ceil(wait)} s.",
        retry_after=wait,
    )
