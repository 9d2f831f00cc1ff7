"""A request's place on a replica, through which it reports how the replica did."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gateway.core.errors import Outcome
from gateway.routing.replica import Replica, RoutingRequest

if TYPE_CHECKING:
    from gateway.routing.load import Job
    from gateway.routing.places import Places
    from gateway.routing.state import PoolState


class Lease:
    """One request's place on one replica, from the choice until `release`."""

    __slots__ = (
        "_state",
        "_stats",
        "_trial",
        "has_fallback",
        "job",
        "on_frozen",
        "patience",
        "places",
        "producing",
        "replica",
        "request",
        "sent",
        "tried",
    )

    def __init__(self, replica: Replica, request: RoutingRequest, state: "PoolState") -> None:
        self.replica = replica
        self.request = request
        self.tried = request.tried
        # Called once if the replica freezes or hangs, and another could take the request.
        self.on_frozen: Callable[[], None] | None = None
        # Whether another model could take it now.
        self.has_fallback: Callable[[], bool] | None = None
        self.job: Job | None = None  # Under `adaptive`.
        # The shared limits that it counts against.
        self.places: tuple[tuple[Places, int], ...] = ()
        self.patience = 0.0  # For this many seconds it is not moved, however silent its replica.
        self._state = state
        self.sent = state.clock()
        self.producing = False
        self._trial = not replica.health.healthy
        self._stats = stats = replica.stats
        stats.leases.add(self)
        stats.requests += 1
        replica.health.request_sent(self.sent)

    def heard(self) -> None:
        """Call for every read from the replica."""
        stats = self._stats
        stats.reads += 1
        if self.producing:
            stats.outputs += 1

    def produced(self) -> None:
        """Call at the first token, or the whole answer."""
        if self.producing or self not in self._stats.leases:
            return
        state, health = self._state, self.replica.health
        before, now = health.state, state.clock()
        self.producing = True
        self._stats.reads += 1
        self._stats.outputs += 1
        health.answer_began(self.sent, now, trial=self._trial)
        if self.job:
            state.ledger.begin(self.job, now)
        if self.job or health.state is not before:
            self._offer_room()

    def release(self, outcome: Outcome, error: str = "", *, counts: bool = True) -> None:
        """Give the place back; later calls do nothing. A failure that `counts` is the replica's."""
        stats, health = self._stats, self.replica.health
        if self not in stats.leases:
            return
        self.on_frozen = self.has_fallback = None
        state = self._state
        if outcome is Outcome.ANSWERED:
            self.produced()
            stats.leases.remove(self)
            health.answer_ended(state.clock() - self.sent)
        else:
            stats.leases.remove(self)
            stats.failures += counts and outcome not in (Outcome.NEUTRAL, Outcome.BUSY)
            health.request_lost(outcome, error, self.sent, state.clock(), trial=self._trial)
        if self.job:
            state.ledger.end(self.job, outcome is Outcome.ANSWERED, state.clock())
        if has_queue := bool(state.queue):
            state.queue.charge(self.request.caller.name, state.clock() - self.sent)
        del self.request  # It may refer back to this lease, and holds the whole request.
        for places, _ in self.places:
            places.give_back()
        if has_queue or self.places:
            self._offer_room(self.places)

    def withdraw(self) -> None:
        """Give back a place that was never used."""
        self._stats.requests -= 1
        self.release(Outcome.NEUTRAL)

    def _offer_room(self, shared: "tuple[tuple[Places, int], ...]" = ()) -> None:
        if queue := self._state.queue:
            self._state.freed.appendleft(self.replica)
        # First, or this model's backlog would keep all of a key's places from other models.
        for places, _ in shared:
            places.wake()
        if queue:
            queue.serve()
