"""The memory that requests take in one worker, and the bound on it: `limits.bytes_in_flight`.

A request's *weight* tells how long a pass over its body takes. It is the body's
bytes, and `VALUE_WEIGHT` for each JSON value.
"""

import asyncio
import gc
from collections import Counter, deque
from contextvars import ContextVar

from gateway.core.errors import GatewayError

VALUE_WEIGHT = 128
HEAVY = 2**20  # The weight that the loop may work through in one turn: some 10 ms.

_COPIES = 3  # The parsed body, the prompt, and the request to the replica.
_VALUE_SIZE = 64
_CHOICE_SIZE = 32 * 2**10  # A task, a socket and its buffers.
_PATIENCE = 2.0
_KEYS_SHARE = 0.75  # What one key of several may hold.
_MANY_VALUES = 100_000
_RARE_COLLECTIONS = 1000
_FREED_AT_ONCE = 4  # Slices.


class Overloaded(GatewayError):
    """The worker has no memory for the request now. No other model would have."""

    status = 503
    code = "overloaded"


class MemoryBudget:
    """What all the requests of one worker hold. It outlives reloads."""

    def __init__(self) -> None:
        self.used = 0
        self.by_key: Counter[str] = Counter()
        self.held_by_waiters = 0
        self._freed: asyncio.Future[None] | None = None
        self._turn_weight = 0
        self._turn_waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._crowded_requests = 0
        self._gc_thresholds = gc.get_threshold()

    async def take_turn(self, weight: int) -> None:
        """Wait until the loop has time for this much, so that many bodies at once do not add up."""
        if self._turn_weight < HEAVY:
            self._spend_turn(weight)
        else:
            waiter = asyncio.get_running_loop().create_future()
            self._turn_waiters.append((weight, waiter))
            await waiter

    async def until_freed(self, seconds: float) -> None:
        """Wait until a request has given back its memory, or for `seconds`."""
        self._freed = self._freed or asyncio.get_running_loop().create_future()
        await asyncio.wait([self._freed], timeout=seconds)

    def free(self, size: int, key: str) -> None:
        """Give back memory, and wake those that wait for some."""
        self.used -= size
        if key:
            self.by_key[key] -= size
        if self._freed:
            self._freed.set_result(None)
            self._freed = None

    def postpone_collections(self, change: int) -> None:
        """Count requests of very many values. A full garbage collection would walk them all."""
        if not self._crowded_requests:
            self._gc_thresholds = gc.get_threshold()
        self._crowded_requests += change
        young, middle, full = self._gc_thresholds
        gc.set_threshold(young, middle, _RARE_COLLECTIONS if self._crowded_requests else full)

    def _spend_turn(self, weight: int) -> None:
        if not self._turn_weight:
            asyncio.get_running_loop().call_soon(self._begin_turn)
        self._turn_weight += max(weight, 1)

    def _begin_turn(self) -> None:
        self._turn_weight = 0
        while self._turn_waiters and self._turn_weight < HEAVY:
            weight, waiter = self._turn_waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                self._spend_turn(weight)


class Footprint:
    """One request's share of the budget. `key` is empty unless other keys need room too."""

    __slots__ = (
        "_crowded",
        "_held",
        "_key",
        "_limit",
        "_patience",
        "budget",
        "shared_pieces",
        "slices",
        "weight",
    )

    def __init__(self, budget: MemoryBudget, limit: int, key: str = "") -> None:
        self.budget = budget
        self.weight = 0
        # The parsed body once more, in slices, so that it can be freed a slice at a time.
        self.slices: list[object] = []
        # For a request that fans out: one copy of each piece of the bodies that it sends.
        self.shared_pieces: dict[bytes, bytes] | None = None
        self._limit = limit
        self._key = key
        self._held = 0
        self._patience = _PATIENCE
        self._crowded = False

    def try_to_hold(self, size: int) -> bool:
        """Hold `size` more bytes, if there is room.

        No request counts for over half of the limit, so any can run on an idle worker. Each
        leaves room for another of its size, up to an eighth, so large ones never shut out small.
        """
        budget, limit = self.budget, self._limit
        held = min(self._held + size, limit // 2)
        more = held - self._held
        if more <= 0:
            return True
        needed = more + min(held, limit // 8)
        if budget.used + needed > limit:
            return False
        if self._key:
            if budget.by_key[self._key] + needed > limit * _KEYS_SHARE:
                return False
            budget.by_key[self._key] += more
        budget.used += more
        self._held = held
        return True

    async def hold(self, size: int) -> None:
        """Hold `size` more bytes, after a short wait if need be, or raise `Overloaded`."""
        budget, loop = self.budget, asyncio.get_running_loop()
        while not self.try_to_hold(size):
            # If waiters held much of the budget, they would only be waiting for one another.
            others = budget.held_by_waiters
            if self._patience <= 0 or (others and others + self._held > self._limit // 4):
                raise Overloaded(
                    f"Other requests fill the gateway's {self._limit} bytes for bodies "
                    "(limits.bytes_in_flight). Try again.",
                    retry_after=1,
                )
            began, held = loop.time(), self._held
            budget.held_by_waiters += held
            try:
                await budget.until_freed(self._patience)
            finally:
                budget.held_by_waiters -= held
            self._patience -= loop.time() - began

    def add_weight(self, weight: int) -> None:
        """Note more work for each pass over the request. Call it in the request's task."""
        self.weight += weight
        if self.weight > HEAVY:
            heavy.set(True)

    async def add_bytes(self, size: int) -> None:
        """Account for a part of the body, and for the copies that will be made of it."""
        self.add_weight(size)
        if not self.try_to_hold(size * _COPIES):
            await self.hold(size * _COPIES)

    async def add_values(self, count: int) -> None:
        """Account for the JSON values that are about to be made of the body."""
        self.add_weight(count * VALUE_WEIGHT)
        await self.hold(count * _VALUE_SIZE)
        if count > _MANY_VALUES and not self._crowded:
            self._crowded = True
            self.budget.postpone_collections(+1)

    async def fan_out(self, count: int) -> None:
        """Account for so many requests to replicas. Their bodies will share what is equal."""
        if self.shared_pieces is None:
            self.shared_pieces = {}
            self.add_weight((self.weight + _CHOICE_SIZE) * count - self.weight)
            await self.hold(count * _CHOICE_SIZE)

    def release(self) -> None:
        """Give everything back, when the request has ended."""
        self._limit = 0  # A shared generation may go on, and must book nothing more.
        self.shared_pieces = None
        if self.slices:
            # Later, when the request's own references to them have gone.
            asyncio.get_running_loop().call_later(0.01, self._free_slices)
            return
        if self._held:
            self.budget.free(self._held, self._key)
            self._held = 0
        if self._crowded:
            self._crowded = False
            self.budget.postpone_collections(-1)

    def _free_slices(self) -> None:
        del self.slices[-_FREED_AT_ONCE:]
        if self.slices:
            asyncio.get_running_loop().call_soon(self._free_slices)
        else:
            self.release()


# That of the request that the current task, or thread, works for.
footprint: ContextVar[Footprint | None] = ContextVar("footprint", default=None)
# Whether that request is so large that even one pass over it would hold up the loop.
heavy = ContextVar("heavy", default=False)
