"""The link to Redis, guarded so that no request depends on it.

One task sends commands in the order given, all that have gathered in one round trip. When a reply
is late, those who wait are let go and the link counts as down, but the round trip goes on: if it
does end, the link is up again at once. Only after `_GIVE_UP` is the connection replaced.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from gateway.config.cache import RedisConfig
from gateway.core.errors import Unavailable
from gateway.core.parameters import Json

if TYPE_CHECKING:
    from gateway.shared.redis_client import RedisClient

logger = logging.getLogger(__name__)

Argument = str | bytes | int

# Every command that the gateway sends or runs in a script, with the arguments that follow a key
# when `check` tries it. A test holds this table to the source, and the manual's ACL to this table.
COMMANDS: dict[str, tuple[Argument, ...]] = {
    "SET": ("", "PX", 1000),
    "GET": (),
    "GETRANGE": (0, 0),
    "PTTL": (),
    "DEL": (),
    "UNLINK": (),
    # A key has one type at a time, so each group leaves none behind.
    "HSET": ("f", ""),
    "HGET": ("f",),
    "HINCRBY": ("n", 0),
    "HGETALL": (),
    "HDEL": ("f", "n"),
    "XADD": ("*", "f", ""),
    "XREAD": (),  # Its key does not come first.
    "PEXPIRE": (0,),
}
KEYLESS_COMMANDS: dict[str, tuple[Argument, ...]] = {"PING": (), "TIME": (), "SCAN": (0,)}

_TICK = 0.01
_GIVE_UP = 3.0
_RECONNECT_PAUSE = 0.25
_PING_PAUSE = 1.0
_BRIEFLY = 1.0  # What starting and closing may wait.
_WARNING_PAUSE = 60.0
_BATCH_SIZE = 128 * 2**10
_MAX_UNSENT = 32 * 2**20
_COMMAND_SIZE = 512  # What a waiting command takes in memory, besides its payload.


class RedisUnavailable(Unavailable):
    """Redis is down, late, or refused the command. The message holds no secret."""

    code = "redis_unavailable"


@dataclass(slots=True)
class _Batch:
    """Commands that go in one round trip, and the callers that wait for their replies."""

    commands: list[tuple[Argument, ...]] = field(default_factory=list)
    waiters: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    size: int = 0


class RedisLink:
    """One worker's connection to Redis. While `up` is false, callers go on without it."""

    def __init__(self, config: RedisConfig) -> None:
        self.configured = bool(config.url.get_secret_value())
        self.prefix = config.prefix
        self.up = False
        self._config = config
        # A write, so that a master that has become a replica refuses it.
        self._ping: tuple[Argument, ...] = ("DEL", f"{self.prefix}ping")
        self._errors = 0
        self._last_error: str | None = None
        self._next_warning = 0.0
        self._reported_down = False
        self._client: RedisClient | None = None
        self._task: asyncio.Task[None] | None = None
        self._tried = asyncio.Event()
        self._work = asyncio.Event()
        self._in_flight: _Batch | None = None
        self._unsent: deque[_Batch] = deque()
        self._unsent_size = 0
        self._waited = 0.0  # For the batch in flight, and only while the loop could have read it.
        self._ticker: asyncio.TimerHandle | None = None
        self._pinger: asyncio.TimerHandle | None = None
        self._give_up: asyncio.Timeout | None = None

    async def start(self) -> None:
        """Connect in the background, waiting briefly for the first try. Never fails."""
        if not self.configured:
            return
        try:
            client = self._client = self._new_client()
        except Exception as error:
            self._go_down(self._describe(error))
            return
        self._task = asyncio.create_task(self._keep_connected(client))
        self._ping_regularly()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._tried.wait(), _BRIEFLY)

    async def close(self) -> None:
        """Send the last writes, waiting briefly for them, and disconnect."""
        if self._task is None:
            return
        deadline = time.monotonic() + _BRIEFLY
        while (self._in_flight or (self.up and self._unsent)) and time.monotonic() < deadline:
            await asyncio.sleep(_TICK)
        task, self._task = self._task, None
        task.cancel()
        if self._pinger is not None:
            self._pinger.cancel()
        await asyncio.wait([task])
        self.up = False
        self._release_waiters("The link to Redis is closed.")

    def call(self, *command: Argument) -> asyncio.Future[Any]:
        """Send a command. Gives its reply, or `RedisUnavailable`: then it may still take effect."""
        waiter = asyncio.get_running_loop().create_future()
        if self.up:
            batch = self._enqueue(command, _COMMAND_SIZE)
            batch.waiters[len(batch.commands) - 1] = waiter
        else:
            waiter.set_exception(RedisUnavailable("Redis is down."))
        return waiter

    def send(self, *command: Argument, size: int = 0) -> None:
        """Write without waiting. Writes outlast an outage while there is room for their `size`."""
        if self._task is not None and self._unsent_size < _MAX_UNSENT:
            self._enqueue(command, _COMMAND_SIZE + size)

    async def check(self) -> None:
        """Raise `RedisUnavailable` unless Redis allows all that the gateway asks of it."""
        # Through a script, so that a cluster sends each command to the node of the key.
        script = "cmsgpack.pack(redis.call(unpack(ARGV)))"
        names, commands = [], []
        # A lone node of a cluster takes only some keys.
        for key in (f"{self.prefix}{secrets.token_hex(8)}" for _ in range(16)):
            keyed = {name: (key, *rest) for name, rest in COMMANDS.items()}
            keyed["XREAD"] = ("STREAMS", key, 0)
            for name, arguments in (keyed | KEYLESS_COMMANDS).items():
                names.append(name)
                commands.append(("EVAL", script, 1, key, name, *arguments))
        async with self.own_client() as client, asyncio.timeout(_GIVE_UP):
            await client.ping()
            replies = zip(names, await client.run(commands), strict=True)
            refused = {name: reply for name, reply in replies if isinstance(reply, Exception)}
        if refused:
            what = "scripts or keys" if len(refused) == len(set(names)) else ", ".join(refused)
            reason = self._describe(next(iter(refused.values())))
            raise RedisUnavailable(f"Redis refuses the gateway's {what}: {reason}")

    async def delete_matching(self, pattern: str) -> None:
        """Delete the keys that match after the prefix, or raise `RedisUnavailable`."""
        async with self.own_client() as client:
            await client.delete_matching(self.prefix + pattern, _GIVE_UP)

    def status(self) -> Json:
        """What `/admin/status` shows of the link."""
        return {
            "configured": self.configured,
            "up": self.up,
            "errors": self._errors,
            "last_error": self._last_error,
        }

    def _new_client(self) -> "RedisClient":
        from gateway.shared.redis_client import RedisClient

        return RedisClient(self._config, self._client)

    @contextlib.asynccontextmanager
    async def own_client(self) -> AsyncIterator["RedisClient"]:
        """For slow work, which must not hold up the commands of requests."""
        try:
            client = self._new_client()
            try:
                yield client
            finally:
                await client.disconnect()
        except Exception as error:
            raise RedisUnavailable(f"Redis failed: {self._describe(error)}") from None

    def _enqueue(self, command: tuple[Argument, ...], size: int) -> _Batch:
        if not self._unsent or self._unsent[-1].size >= _BATCH_SIZE:
            self._unsent.append(_Batch())
            self._work.set()
        batch = self._unsent[-1]
        batch.commands.append(command)
        batch.size += size
        self._unsent_size += size
        return batch

    def _ping_regularly(self) -> None:
        """So that an idle link finds a failure before a request does."""
        if self.up and not self._unsent:
            self.send(*self._ping)
        self._pinger = asyncio.get_running_loop().call_later(_PING_PAUSE, self._ping_regularly)

    async def _keep_connected(self, client: "RedisClient") -> None:
        while True:
            try:
                async with asyncio.timeout(_GIVE_UP):
                    await client.ping()
                    await client.run([self._ping])
                async with asyncio.timeout(None) as self._give_up:
                    self._come_up()
                    await self._send_batches(client)
            except Exception as error:
                self._go_down(self._describe(error))
            finally:
                self._in_flight = self._give_up = None
                with contextlib.suppress(Exception):
                    async with asyncio.timeout(_BRIEFLY):
                        await client.disconnect()
            await asyncio.sleep(_RECONNECT_PAUSE)

    async def _send_batches(self, client: "RedisClient") -> None:
        while True:
            while not self._unsent:
                self._work.clear()
                await self._work.wait()
            batch = self._in_flight = self._unsent.popleft()
            self._unsent_size -= batch.size
            self._waited = 0.0
            self._tick_soon()
            replies = await client.run(batch.commands)
            self._in_flight = None
            self._hand_out(batch, replies)
            if not self.up:
                self._come_up()

    def _hand_out(self, batch: _Batch, replies: list[Any]) -> None:
        for position, reply in enumerate(replies):
            refusal = self._note_refusal(reply) if isinstance(reply, Exception) else None
            waiter = batch.waiters.get(position)
            if waiter is None or waiter.done():
                continue
            if refusal is None:
                waiter.set_result(reply)
            else:
                waiter.set_exception(refusal)

    def _tick_soon(self) -> None:
        if self._ticker is None:
            loop = asyncio.get_running_loop()
            self._ticker = loop.call_later(_TICK, self._tick, time.monotonic())

    def _tick(self, scheduled: float) -> None:
        self._ticker = None
        if self._in_flight is None or self._give_up is None or not self.up:
            return
        elapsed = time.monotonic() - scheduled
        # A late tick shows a busy loop, where the reply may be lying unread: it counts for little.
        self._waited += elapsed if elapsed < 2 * _TICK else _TICK / 5
        if self._waited < self._config.timeout:
            self._tick_soon()
        else:
            self._go_down(f"no reply within {self._config.timeout:g} s")
            self._give_up.reschedule(asyncio.get_running_loop().time() + _GIVE_UP)

    def _come_up(self) -> None:
        if self._give_up is not None:
            self._give_up.reschedule(None)
        self.up = True
        self._tried.set()
        if self._reported_down:
            self._reported_down = False
            logger.info("Redis is back.")

    def _go_down(self, reason: str) -> None:
        self.up = False
        self._tried.set()
        self._reported_down |= self._note_error("Going on without Redis", reason)
        self._release_waiters(f"Redis failed: {reason}")

    def _release_waiters(self, message: str) -> None:
        for batch in filter(None, (self._in_flight, *self._unsent)):
            for waiter in batch.waiters.values():
                if not waiter.done():
                    waiter.set_exception(RedisUnavailable(message))
            batch.waiters.clear()

    def _note_refusal(self, error: Exception) -> RedisUnavailable:
        reason = self._describe(error)
        self._note_error("Redis refused a command", reason)
        return RedisUnavailable(f"Redis refused a command: {reason}")

    def _note_error(self, what: str, reason: str) -> bool:
        """Count it, and return whether it was time to log one."""
        self._errors += 1
        self._last_error = reason
        if time.monotonic() < self._next_warning:
            return False
        self._next_warning = time.monotonic() + _WARNING_PAUSE
        logger.warning("%s: %s", what, reason)
        return True

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no reply within {_GIVE_UP:g} s"
        text = f"{type(error).__name__}: {error}"
        for secret in _passwords(self._config):
            text = text.replace(secret, "***")
        return text[:300]


def _passwords(config: RedisConfig) -> list[str]:
    url = urlsplit(config.url.get_secret_value())
    found = [url.password, unquote(url.password or "")]
    found += [value for name, value in parse_qsl(url.query) if name.endswith("password")]
    if config.sentinel and config.sentinel.password:
        found.append(config.sentinel.password.get_secret_value())
    return [password for password in found if password]
