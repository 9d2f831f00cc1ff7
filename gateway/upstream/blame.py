"""Whose fault a request's failed attempts are: the replicas', or its own."""

import asyncio
import re
from dataclasses import dataclass

from gateway.core.errors import Outcome, ReplicaError, ReplicaLoading
from gateway.routing.pool import Lease, Pool, Replica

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
        alike = [d for d in earlier if d.wording == last.wording and d.replica != last.replica]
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
        if outcome is Outcome.FAILED and failed.health.healthy:
            self.met_dead_replica |= not await self._pool.passes_probe(failed, _PROBE_PATIENCE)
        elif outcome is Outcome.FAILED:
            self.met_dead_replica |= not failed.health.passes_probes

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
