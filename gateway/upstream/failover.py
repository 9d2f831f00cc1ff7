"""Runs a task on one replica after another, and judges whose fault each failure is."""

import asyncio
import random
import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass

from gateway.core.errors import (
    ContextOverflow,
    GatewayError,
    InvalidRequest,
    Outcome,
    ReplicaError,
    ReplicaLoading,
    Unavailable,
)
from gateway.core.redaction import redact, shorten
from gateway.core.stats import AttemptStats, GenerationStats
from gateway.routing.pool import Lease, Pool, Replica
from gateway.routing.prefixes import Fingerprint
from gateway.upstream.attempt import Attempt
from gateway.upstream.context import RequestContext

# A request that breaks replicas must not get to break them all.
_MAX_FAILURES = 3
# Seconds for the probe of a replica that has just failed, and for a canary.
_PROBE_PATIENCE = 0.5
_CANARY_PATIENCE = 3.0
# A request that was silent on one replica may be silent by nature. For the next, it gets this
# many seconds, and four times as many for the third.
_PATIENCE_AFTER_MOVE = 30.0
# Addresses, ids and counts, which differ between two reports of the same error.
_VARYING = re.compile(r"\b[\w.:-]*\d[\w.:-]*")
_SIGNS_OF_OUTAGE = (Outcome.FAILED, Outcome.UNREACHABLE)
_MAX_DETAIL = 2000
_REQUESTS_FAULT = "The request failed alike on two replicas that serve others."
_OUT_OF_TRIES = f"The request is not retried, since it has failed {_MAX_FAILURES} times."
_REFUSED = "The replica refused the request."


@dataclass(slots=True)
class _Doubt:
    """An error that a replica gave in its own words, and that the request may have caused."""

    replica: Replica
    wording: str
    outputs: int  # The replica's, at that moment.


class Blame:
    """Keeps account of one request's failures, and of what they show about the replicas."""

    def __init__(self, pool: Pool) -> None:
        self.failures = 0  # Those that it may have caused.
        self.met_dead_replica = False
        self._pool = pool
        self._moves = 0
        self._doubts: list[_Doubt] = []

    @property
    def is_out_of_tries(self) -> bool:
        return self.failures >= _MAX_FAILURES

    @property
    def patience(self) -> float:
        """The silence that the next replica is allowed for this request."""
        return _PATIENCE_AFTER_MOVE * self._moves**2

    def record(self, error: ReplicaError, lease: Lease, *, committed: bool) -> None:
        """Release the lease of a failed attempt."""
        replica, outcome = lease.replica, error.outcome
        is_doubtful = outcome is Outcome.FAILED and error.summary != error.message and not committed
        lease.release(outcome, error.summary, counts=not is_doubtful)
        self.failures += outcome in (Outcome.FAILED, Outcome.TIMED_OUT) or error.died_on_it
        self._moves += outcome is Outcome.TIMED_OUT and not lease.producing
        self.met_dead_replica |= error.died_on_it
        if is_doubtful:
            wording = _VARYING.sub("", error.message)
            self._doubts.append(_Doubt(replica, wording, replica.stats.outputs))
        elif isinstance(error, ReplicaLoading):
            replica.health.was_unavailable(error.summary, self._pool.clock())

    async def is_requests_fault(self) -> bool:
        """Whether it has failed alike on two replicas that serve others. Both are pardoned."""
        if len(self._doubts) < 2:
            return False
        *earlier, last = self._doubts
        elsewhere = [doubt for doubt in earlier if doubt.replica.name != last.replica.name]
        alike = [doubt for doubt in elsewhere if doubt.wording == last.wording]
        if not alike:
            return False
        pair = alike[-1], last
        if not all(await asyncio.gather(*map(self._serves_others, pair))):
            return False
        for doubt in pair:
            doubt.replica.health.pardon()
            self._doubts.remove(doubt)
        return True

    async def look_at(self, failed: Replica, outcome: Outcome) -> None:
        """Find out whether a failed replica is gone, which a proxy hides from a request."""
        if outcome is Outcome.FAILED:
            self.met_dead_replica |= not (
                failed.health.passes_probes
                and await self._pool.passes_probe(failed, _PROBE_PATIENCE)
            )

    def settle(self) -> None:
        """Count the failures that the request was not shown to have caused."""
        for doubt in self._doubts:
            doubt.replica.stats.failures += 1
        self._doubts.clear()

    async def _serves_others(self, doubt: _Doubt) -> bool:
        replica = doubt.replica
        if replica.stats.outputs != doubt.outputs:
            return True
        # Until a pool has answered anything, nothing suggests that it can.
        is_worth_asking = replica.health.pool.answers or replica.health.is_near_ejection
        return bool(is_worth_asking) and await self._pool.generates(replica, _CANARY_PATIENCE)


class UpstreamTask(ABC):
    """Work that one replica does. It is also the pool's `RoutingRequest`."""

    __slots__ = ("caller", "context", "stats", "tried")

    # Whether the client has had a part, so that another attempt is a resume, not a retry.
    committed: bool

    def __init__(self, context: RequestContext, stats: GenerationStats) -> None:
        self.context = context
        self.caller = context.caller  # The key whose turn and limits it uses.
        self.stats = stats
        self.tried: list[Replica] = []

    @property
    def size(self) -> int:
        """About how many bytes its prompt has, if that is known."""
        return 0

    @property
    def streams(self) -> bool:
        """Whether its first output is a token, and not the whole answer."""
        return False

    @property
    @abstractmethod
    def refusal(self) -> InvalidRequest | None:
        """Why a replica could not take it. The client hears this if none of them can."""

    @abstractmethod
    def accepts(self, replica: Replica) -> bool:
        """Whether the replica can serve it."""

    @abstractmethod
    async def run(self, attempt: Attempt) -> None:
        """Do the work on the attempt's replica."""

    def affinity(self) -> bytes:
        """What requests with a common prefix have in common. By default there is no prefix."""
        return random.randbytes(16)

    def fingerprint(self) -> Fingerprint:
        """What a replica's cache could hold of its prompt. By default, nothing."""
        return Fingerprint(self.size, [])

    async def recover(self, error: ReplicaError) -> bool:
        """Get ready for another attempt, or say that there can be none."""
        return not self.committed

    def can_fall_back(self) -> bool:
        """Whether another model could answer now, so that no hung replica is worth a wait."""
        return not self.committed and self.context.target.has_healthy_fallback()


async def run_with_failover(task: UpstreamTask) -> None:
    """Run `task` on a replica of its target, and on others if that one fails."""
    target, stats = task.context.target, task.stats
    pool = target.model.pool
    retry: _Retry | None = None
    try:
        while True:
            if target.fallbacks and task.can_fall_back():
                pool.refuse_if_stuck(task)
            if retry:
                lease = await retry.next_lease()
            else:
                lease = pool.try_acquire(task) or await _wait_for_lease(pool, task)
            if target.fallbacks:
                lease.has_fallback = task.can_fall_back
            stats.backend, stats.waiting = lease.replica.name, False
            stats.attempts.append(entry := AttemptStats(pool.name, stats.backend, time.monotonic()))
            stats.resumes += task.committed
            try:
                await task.run(Attempt(task.context, lease, entry))
            except ReplicaError as error:
                _note_failure(entry, error, lease)
                retry = retry or _Retry(pool, task)
                if not await retry.follows(error, lease):
                    raise
                stats.retries += not task.committed
            except InvalidRequest as error:
                _note_failure(entry, error, lease)
                is_too_long = isinstance(error, ContextOverflow) and not task.committed
                if not (is_too_long and _seek_more_room(task, lease.replica)):
                    raise
                stats.retries += 1
            else:
                return lease.release(Outcome.ANSWERED)
            finally:
                entry.ended = entry.ended or time.monotonic()
                lease.release(Outcome.NEUTRAL)
    finally:
        if retry:
            retry.blame.settle()


class _Retry:
    """Decides whether a task that has failed gets another attempt, and where."""

    def __init__(self, pool: Pool, task: UpstreamTask) -> None:
        self.blame = Blame(pool)
        self._pool = pool
        self._task = task
        self._recoveries: dict[Replica, int] = {}  # Of those tried, as their attempts ended.
        self._outage: ReplicaError | None = None  # The error with which the last replica went.

    async def follows(self, error: ReplicaError, lease: Lease) -> bool:
        """Release a failed attempt's lease, and get ready for another if there is to be one."""
        pool, task, blame, failed = self._pool, self._task, self.blame, lease.replica
        blame.record(error, lease, committed=task.committed)
        self._pass_over(failed)
        tried = len(task.tried)
        if not await task.recover(error):
            return False
        if await blame.is_requests_fault():
            error.message = f"{_REQUESTS_FAULT} {error.message}"
            return False
        # Recovering from a stream that made progress forgets the earlier failures.
        if len(task.tried) < tried:
            blame.failures = min(blame.failures, len(task.tried))
        if blame.is_out_of_tries:
            error.message = f"{_OUT_OF_TRIES} {error.message}"
            return False
        await blame.look_at(failed, error.outcome)
        task.tried[:] = [old for old in task.tried if not self._has_come_back(old)]
        if pool.has_other(task) and pool.may_retry(error.outcome, lease):
            return True
        # Waiting for a pool that is down adds no load, so it needs none of the retry budget.
        may_be_gone = error.outcome in _SIGNS_OF_OUTAGE or isinstance(error, ReplicaLoading)
        if not await pool.is_worth_waiting(task, task.tried if may_be_gone else ()):
            return False
        task.tried.clear()
        blame.failures += error.outcome is not Outcome.FAILED
        self._outage = error
        return True

    async def next_lease(self) -> Lease:
        """Where one replica has died unseen, others may have. Those are probed, not tried."""
        pool, task = self._pool, self._task
        while True:
            outage, self._outage = self._outage, None
            lease = None if outage else pool.try_acquire(task)
            lease = lease or await _wait_for_lease(pool, task, outage)
            lease.patience = self.blame.patience
            if outage or not self.blame.met_dead_replica:
                return lease
            is_kept = False
            try:
                is_kept = await self._is_alive_or_last(lease.replica)
            finally:
                if not is_kept:
                    lease.withdraw()
            if is_kept:
                return lease

    async def _is_alive_or_last(self, replica: Replica) -> bool:
        if await self._pool.passes_probe(replica):
            return self._task.accepts(replica)
        self._pass_over(replica)
        if self._pool.has_other(self._task):
            return False
        self._task.tried.pop()
        return replica.capabilities is not None and self._task.accepts(replica)

    def _pass_over(self, replica: Replica) -> None:
        self._task.tried.append(replica)
        self._recoveries[replica] = replica.health.recoveries

    def _has_come_back(self, replica: Replica) -> bool:
        health = replica.health
        before = self._recoveries.get(replica, health.recoveries)
        return health.passes_probes and health.recoveries > before


def _seek_more_room(task: UpstreamTask, refuser: Replica) -> bool:
    """Pass over the replicas whose context is no larger. False if no other may hold the prompt."""
    model = task.context.target.model

    def context(replica: Replica) -> int | None:
        return model.context_length([replica.capabilities] if replica.capabilities else [])

    too_small = context(refuser)
    task.tried.append(refuser)
    for replica in model.pool.replicas:
        size = context(replica)
        if size == too_small or (size and too_small and size < too_small):
            task.tried.append(replica)
    return model.pool.has_other(task)


def _note_failure(entry: AttemptStats, error: GatewayError, lease: Lease) -> None:
    redact(error, lease.replica.endpoint)
    entry.ended = time.monotonic()
    entry.error = error.summary if isinstance(error, ReplicaError) else _REFUSED
    entry.detail = shorten(error.message, _MAX_DETAIL)


async def _wait_for_lease(
    pool: Pool, task: UpstreamTask, outage: ReplicaError | None = None
) -> Lease:
    began = time.monotonic()
    task.stats.waiting = True
    waited = asyncio.Event()  # Stays clear if the pool refuses at once.
    asyncio.get_running_loop().call_soon(waited.set)
    try:
        return await pool.acquire(task, after_outage=outage is not None)
    except Unavailable as error:
        if outage and task.committed:
            raise outage from None  # What broke the stream says more.
        if task.refusal is None or task.tried:
            raise
        if all(replica.capabilities or not replica.config.weight for replica in pool.replicas):
            raise task.refusal from None
        # One that has never been reached might have taken it.
        message = f"{task.refusal.message} {error.message}"
        raise Unavailable(message, retry_after=error.retry_after) from None
    finally:
        if waited.is_set():
            task.stats.queued += time.monotonic() - began
