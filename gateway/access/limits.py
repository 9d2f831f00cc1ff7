"""A key's requests and tokens per minute: counted in Redis for all, and here for this worker."""

import hashlib
import math
import time

from gateway.access.window import Window
from gateway.config.keys import KeyConfig
from gateway.core.errors import RateLimited
from gateway.shared.redis import RedisLink, RedisUnavailable

# Two `Window`s in one hash, by Redis's clock. `r` and `t` are the totals of requests and tokens,
# `r<second>` and `t<second>` their parts, and `from` is the oldest second that may have any.
# Takes both limits (0 for none) and both amounts; counts the amounts unless a limit is reached.
# Returns the milliseconds to wait for each limit.
_COUNT = """
local key, time = KEYS[1], redis.call('TIME')
local now = tonumber(time[1])
local state = redis.pcall('HMGET', key, 'r', 't', 'from')
local from = tonumber(state[3])
if not from or math.abs(now - from) > 180 then
  redis.call('DEL', key)
  state, from = {}, now
end
local waits, totals = {0, 0}, {}
for i, kind in ipairs{'r', 't'} do
  local total, limit = tonumber(state[i]) or 0, tonumber(ARGV[i])
  for second = from, now - 60 do
    total = total - (redis.call('HGET', key, kind .. second) or 0)
    redis.call('HDEL', key, kind .. second)
  end
  totals[i] = total
  for second = now - 59, now do
    if limit == 0 or total < limit then break end
    total = total - (redis.call('HGET', key, kind .. second) or 0)
    waits[i] = math.ceil((second + 60 - now) * 1000 - time[2] / 1000)
  end
end
for i, kind in ipairs{'r', 't'} do
  if waits[1] + waits[2] == 0 and ARGV[i + 2] ~= '0' then
    redis.call('HINCRBY', key, kind .. now, ARGV[i + 2])
    totals[i] = totals[i] + ARGV[i + 2]
  end
end
redis.call('HSET', key, 'r', totals[1], 't', totals[2], 'from', math.max(from, now - 59))
redis.call('EXPIRE', key, 60)
return waits
"""


class RateLimit:
    def __init__(
        self, key: KeyConfig, requests: Window, tokens: Window, redis: RedisLink | None
    ) -> None:
        self._name = key.name
        self._max_requests = key.requests_per_minute
        self._max_tokens = key.tokens_per_minute
        self._requests = requests
        self._tokens = tokens
        self._redis = redis
        digest = hashlib.sha256(key.name.encode()).hexdigest()[:32]
        self._script = ("EVAL", _COUNT, 1, f"{redis.prefix if redis else ''}limit:{digest}")

    async def admit(self) -> None:
        for_requests, for_tokens = self._local_waits()
        if self._redis and self._redis.up:
            # This worker's count holds even so: Redis may have restarted, or missed some.
            shared = await self._shared_waits(self._redis, not (for_requests or for_tokens))
            for_requests, for_tokens = map(max, shared, self._local_waits())
        if for_requests > for_tokens:
            raise self._refusal(f"{self._max_requests} requests", for_requests)
        if for_tokens:
            raise self._refusal(f"{self._max_tokens} tokens", for_tokens)
        self._requests.add(1, time.monotonic())

    def spend(self, tokens: int) -> None:
        if self._max_tokens is None or tokens <= 0:
            return
        self._tokens.add(tokens, time.monotonic())
        if self._redis and self._redis.up:
            self._redis.send(*self._script, 0, 0, 0, tokens)

    def _local_waits(self) -> tuple[float, float]:
        now = time.monotonic()
        return (
            self._requests.wait(self._max_requests, now),
            self._tokens.wait(self._max_tokens, now),
        )

    async def _shared_waits(self, redis: RedisLink, count: bool) -> tuple[float, float]:
        limits = (self._max_requests or 0, self._max_tokens or 0)
        try:
            for_requests, for_tokens = await redis.call(*self._script, *limits, int(count), 0)
        except RedisUnavailable:
            return 0, 0
        return for_requests / 1000, for_tokens / 1000

    def _refusal(self, limit: str, wait: float) -> RateLimited:
        return RateLimited(
            f"The key {self._name!r} has reached its limit of {limit} per minute. "
            f"Try again in {math.ceil(wait)} s.",
            retry_after=wait,
        )
