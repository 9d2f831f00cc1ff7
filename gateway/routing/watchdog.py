"""Tells a hung replica from a slow one.

Silence alone proves nothing: a long prefill, a long unstreamed answer and a deep queue are silent
too. So silence only opens an inquiry, which any sign of work closes:

1. A token for any request, or a change in the engine's own progress counters.
2. The answer to a *canary*, a request for one token.
3. With neither, the replica is *suspect*, and other replicas get the new requests.
4. If it stays silent while another replica proves able to answer, it is *stalled*.
5. A little later its requests are moved, since stopping sound work is the costlier mistake.
"""

import asyncio
import contextlib
import random
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError, ReplicaBusy, ReplicaError, ReplicaTimeout
from gateway.routing.health import SILENCE_TO_STALL, STALLED_TO_MOVE, State
from gateway.routing.replica import Replica

_TICK = 0.5
_HANGS = (State.SUSPECT, State.STALLED)

# Seconds of silence that open an inquiry. It opens early if several requests wait in a pool that
# usually answers at once, and late if they have nowhere else to go.
_SILENCE_AMONG_PEERS = 0.5
_SILENCE_OF_SEVERAL = 2.0
_SILENCE_OF_ONE = 7.0
_SILENCE_ALONE = 30.0
_SEVERAL_REQUESTS = 2
_SEVERAL_ANSWERS = 4

# Seconds of an inquiry, and of silence, before each verdict.
_INQUIRY_TO_SUSPECT = 1.0
_INQUIRY_TO_STALL = 5.0
_SILENCE_TO_STALL_UNPROVEN = 60.0

# One canary keeps its place in the replica's queue. A stalled replica also gets brief ones, in
# case it recovers but has lost the first.
_PATIENT_CANARY = 60.0
_BRIEF_CANARY = 4.0


class Examiner(Protocol):
    """Gets evidence of work from one replica's engine. Both methods raise `GatewayError`."""

    async def read_progress(self, capabilities: Capabilities) -> float | None:
        """A counter that moves while the engine generates, if it has one."""

    async def send_canary(self, capabilities: Capabilities, timeout: float) -> None:
        """Have the engine do the smallest piece of real work."""


class WatchedPool(Protocol):
    """What a watchdog needs to know of its pool."""

    @property
    def has_fallback(self) -> bool: ...

    @property
    def has_alternative(self) -> bool:
        """Whether a request could go to another replica, or to another model."""

    def watchdogs(self) -> Sequence["Watchdog"]: ...

    def note_activity(self, replica: Replica) -> None:
        """Called at every tick while the replica has work."""


class Watchdog:
    """Watches one replica for as long as it owes output. An idle replica costs nothing."""

    def __init__(
        self,
        replica: Replica,
        examiner: Examiner,
        pool: WatchedPool,
        clock: Callable[[], float],
        on_verdict: Callable[[Replica], None],
    ) -> None:
        self.replica = replica
        self._health = replica.health
        self._examiner = examiner
        self._pool = pool
        self._clock = clock
        self._on_verdict = on_verdict
        self._task: asyncio.Task[None] | None = None
        self._helpers: set[asyncio.Task[None]] = set()
        self._canary: asyncio.Task[bool] | None = None
        self._canary_due = 0.0
        # Of the inquiry under way.
        self._canary_works = True
        self._has_witness = False
        self._health.watchers.append(self._wake)
        if self._has_work:
            self._wake()

    def stop(self) -> list[asyncio.Task[Any]]:
        """Stop watching. Returns the tasks that are still winding down."""
        self._health.watchers.remove(self._wake)
        tasks = (self._task, self._canary, *self._helpers)
        return [task for task in tasks if task and task.cancel()]

    async def generates(self, timeout: float) -> bool:
        """Whether the replica answers a canary in time."""
        # Requests that fail together share one canary, and one verdict for a while.
        if self._canary is None or (self._canary.done() and self._clock() >= self._canary_due):
            self._canary = asyncio.create_task(self._answers_canary(timeout))
        canary = self._canary
        await asyncio.wait([canary])
        return not canary.cancelled() and canary.result()

    async def _answers_canary(self, timeout: float) -> bool:
        try:
            await self._send_canary(timeout)
        except GatewayError:
            self._canary_due = self._clock() + _BRIEF_CANARY
            return False
        return True

    async def read_progress(self) -> float | None:
        """The engine's progress counter, if it has one that can be read now."""
        if capabilities := self._health.capabilities:
            with contextlib.suppress(GatewayError):
                progress = await self._examiner.read_progress(capabilities)
                self._health.has_counters = progress is not None
                return progress
        return None

    @property
    def _has_work(self) -> bool:
        return self._health.silence.is_owed_output or self._health.state in _HANGS

    def _wake(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            self._pool.note_activity(self.replica)
            while True:
                await self._tick()
                if self._health.passes_probes and self._is_too_silent():
                    await self._inquire()
                elif not self._health.passes_probes and not self.replica.in_flight:
                    self._health.showed_progress(self._clock())  # It returns with a clean record.
                if not self._has_work:
                    return
        finally:
            self._task = None

    async def _tick(self) -> None:
        began, before = self._clock(), self._health.state
        await asyncio.sleep(_TICK)
        now, silence = self._clock(), self._health.silence
        # While this process stood still it could hear nothing, and that is not the replica's fault.
        if (late := now - began - _TICK) > _TICK / 2:
            silence.since = min(silence.since + late, now)
        self._health.review(now)
        self._pool.note_activity(self.replica)
        if self._health.state is not before:
            self._on_verdict(self.replica)

    def _is_too_silent(self) -> bool:
        now, silence = self._clock(), self._health.silence
        if self._health.state in _HANGS:
            return now - self._health.stalled_at >= _INQUIRY_TO_SUSPECT
        limit = _SILENCE_OF_ONE
        if not self._pool.has_alternative:
            limit = _SILENCE_ALONE
        elif silence.unanswered >= _SEVERAL_REQUESTS:
            if silence.peer_answers >= _SEVERAL_ANSWERS:
                limit = min(limit, max(_SILENCE_AMONG_PEERS, silence.fair_wait))
            elif self._health.pool.answers >= _SEVERAL_ANSWERS:
                limit = min(limit, max(_SILENCE_OF_SEVERAL, silence.fair_wait))
        length = silence.length(now)
        return length >= limit and length >= silence.excusable(now)

    async def _inquire(self) -> None:
        """Gather evidence and judge it, until the silence ends."""
        health, silence = self._health, self._health.silence
        ends, lasted = silence.ends, 0.0
        self._canary_works, self._has_witness = True, False
        self._help(self._follow_counters())
        self._help(self._keep_sending_canaries())
        self._help(self._find_witness())
        try:
            while True:
                await self._tick()
                lasted += _TICK
                if silence.ends != ends or not health.passes_probes:
                    return
                self._judge(lasted)
        finally:
            for helper in self._helpers:
                helper.cancel()

    def _judge(self, lasted: float) -> None:
        health, silence, now = self._health, self._health.silence, self._clock()
        length = silence.length(now)
        if self._canary_works:
            doubtful = lasted >= _INQUIRY_TO_SUSPECT + _TICK * health.has_counters
            proven = self._has_witness or silence.peer_answers > 0 or self._pool.has_fallback
        else:
            # All that is left is to compare it with the others.
            doubtful = proven = (
                silence.unanswered >= _SEVERAL_REQUESTS and silence.peer_answers >= _SEVERAL_ANSWERS
            )
        enough = SILENCE_TO_STALL if proven else _SILENCE_TO_STALL_UNPROVEN
        if health.state is State.STALLED or (
            doubtful and lasted >= _INQUIRY_TO_STALL and length >= enough
        ):
            message = f"It has produced nothing for {SILENCE_TO_STALL:g} s or more."
            health.stall(now, message, awaits_canary=self._canary_works)
        elif doubtful:
            health.suspect()
        elif not (self._canary_works or self.replica.in_flight or 0 < length < SILENCE_TO_STALL):
            health.showed_progress(now)  # Nothing more can be learned of it.
        self._on_verdict(self.replica)

    async def _follow_counters(self) -> None:
        first = await self.read_progress()
        while self._health.has_counters:
            await asyncio.sleep(_TICK if self._health.healthy else _INQUIRY_TO_SUSPECT)
            latest = await self.read_progress()
            if None not in (first, latest) and latest != first:
                return self._acquit()
            first = latest if first is None else first
        return None

    async def _keep_sending_canaries(self) -> None:
        if self._health.has_counters:
            await asyncio.sleep(1.5 * _TICK)  # They may answer the question at no cost.
        self._help(self._repeat_canary(_BRIEF_CANARY, only_if_stalled=True))
        await self._repeat_canary(_PATIENT_CANARY, only_if_stalled=False)

    async def _repeat_canary(self, timeout: float, *, only_if_stalled: bool) -> None:
        while True:
            began = self._clock()
            if not only_if_stalled or (self._health.state is State.STALLED and self._canary_works):
                try:
                    await self._send_canary(timeout)
                except ReplicaTimeout:
                    self._canary_works = True
                except ReplicaBusy:
                    # A full queue is a sign of work, unless the engine's counters say otherwise.
                    if not self._health.has_counters:
                        return self._acquit()
                except GatewayError:
                    self._canary_works = False
                else:
                    return self._acquit()
            await asyncio.sleep(began + _BRIEF_CANARY - self._clock())

    async def _find_witness(self) -> None:
        """See whether another replica would do better, if none has shown it by itself."""
        silence = self._health.silence
        while not self._has_witness:
            await asyncio.sleep(_INQUIRY_TO_STALL / 2)
            peers = [other for other in self._pool.watchdogs() if other._can_testify(self)]
            if peers and not silence.peer_answers:
                self._has_witness = await random.choice(peers).generates(_BRIEF_CANARY)

    def _can_testify(self, accused: "Watchdog") -> bool:
        return self is not accused and self._health.healthy and self.replica.weight > 0

    async def _send_canary(self, timeout: float) -> None:
        if not (capabilities := self._health.capabilities):
            raise ReplicaError("The replica cannot be asked.")
        await self._examiner.send_canary(capabilities, timeout)

    def _acquit(self) -> None:
        health, now = self._health, self._clock()
        if 0 <= now - health.stalled_at - STALLED_TO_MOVE <= STALLED_TO_MOVE:
            # It came free just as its requests were moved, so it was working on them.
            health.pool.record_silence(2 * health.silence.length(now), now)
        if health.state is State.STALLED:
            health.pardon()  # The requests that were moved from it counted as failures.
        health.showed_progress(now)
        self._on_verdict(self.replica)
        for helper in self._helpers:
            helper.cancel()

    def _help(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._helpers.add(task)
        task.add_done_callback(self._helpers.discard)
