"""Runs a piece of work on one replica after another, until one does it."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from gateway.core.errors import InvalidRequest, Outcome, ReplicaError, Unavailable
from gateway.core.record import Record
from gateway.core.redaction import redact
from gateway.routing.pool import Lease, Pool, Replica

# A request that breaks replicas must not get to break them all.
_MAX_FAILURES = 3


class UpstreamTask(Protocol):
    tried: list[Replica]

    @property
    def refusal(self) -> InvalidRequest | None:
        """Why a replica could not take it. The client hears this if none of them can."""

    @property
    def committed(self) -> bool:
        """Whether the client has had a part, so that another attempt is a resume, not a retry."""

    def accepts(self, replica: Replica) -> bool: ...

    def affinity(self) -> bytes: ...

    async def run(self, lease: Lease) -> None: ...

    async def recover(self, error: ReplicaError) -> bool:
        """Get ready for another attempt, or say that there can be none."""


async def run_with_failover(
    pool: Pool, work: UpstreamTask, record: Record, has_fallback: Callable[[], bool] | None = None
) -> None:
    """While `has_fallback()`, it fails sooner than wait at a replica that is frozen or stalled."""
    failures = 0
    recoveries: dict[Replica, int] = {}  # Of those tried, as their attempts ended.
    while True:
        if has_fallback and has_fallback():
            pool.refuse_if_stuck(work)
        lease = pool.try_acquire(work) or await _wait_for_lease(pool, work, record)
        lease.has_fallback = has_fallback
        record.backend, record.waiting = lease.replica.name, False
        try:
            await work.run(lease)
        except ReplicaError as error:
            redact(error, lease.replica.endpoint)
            lease.release(error.outcome, error.summary)
            work.tried.append(lease.replica)
            recoveries[lease.replica] = lease.replica.health.recoveries
            failures += error.outcome in (Outcome.FAILED, Outcome.TIMED_OUT) or error.died_on_it
            tried = len(work.tried)
            if not await work.recover(error):
                raise
            # Recovering from a stream that made progress forgets the earlier failures.
            if len(work.tried) < tried:
                failures = min(failures, len(work.tried))
            work.tried[:] = [old for old in work.tried if not _has_come_back(old, recoveries)]
            if failures >= _MAX_FAILURES or not pool.has_other(work):
                raise
            if not pool.may_retry(error.outcome, lease):
                raise
            record.retries += not work.committed
        except InvalidRequest as error:
            redact(error, lease.replica.endpoint)
            raise
        else:
            lease.release(Outcome.ANSWERED)
            return
        finally:
            lease.release(Outcome.NEUTRAL)


def _has_come_back(replica: Replica, recoveries: dict[Replica, int]) -> bool:
    health = replica.health
    return health.healthy and health.recoveries > recoveries.get(replica, health.recoveries)


async def _wait_for_lease(pool: Pool, work: UpstreamTask, record: Record) -> Lease:
    began = time.monotonic()
    record.waiting = True
    waited = asyncio.Event()  # Stays clear if the pool refuses at once.
    asyncio.get_running_loop().call_soon(waited.set)
    try:
        return await pool.acquire(work)
    except Unavailable as error:
        if work.refusal is None or work.tried:
            raise
        if all(replica.capabilities or not replica.config.weight for replica in pool.replicas):
            raise work.refusal from None
        # One that has never been reached might have taken it.
        raise Unavailable(f"{work.refusal.message} {error.message}") from None
    finally:
        if waited.is_set():
            record.queued += time.monotonic() - began
