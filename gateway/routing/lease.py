"""A request's place on a replica, through which it reports how the replica did."""

from collections.abc import Callable

from gateway.core.errors import Outcome
from gateway.routing.replica import Replica, RoutingRequest
from gateway.routing.stats import ReplicaStats


class Lease:
    __slots__ = (
        "_clock",
        "_on_room",
        "_producing",
        "_sent",
        "_stats",
        "_trial",
        "has_fallback",
        "on_frozen",
        "replica",
        "request",
        "tried",
    )

    def __init__(
        self,
        replica: Replica,
        request: RoutingRequest,
        clock: Callable[[], float],
        on_room: Callable[[ReplicaStats | None], None],
    ) -> None:
        self.replica = replica
        self.request = request
        self.tried = request.tried
        # Called once if the replica freezes and another could take the request.
        self.on_frozen: Callable[[], None] | None = None
        # Whether another model could take it now.
        self.has_fallback: Callable[[], bool] | None = None
        self._clock = clock
        self._on_room = on_room
        self._sent = clock()
        self._producing = False
        self._trial = not replica.health.healthy
        self._stats = stats = replica.stats
        stats.leases.add(self)
        stats.requests += 1
        replica.health.request_sent(self._sent)

    def heard(self) -> None:
        """Call for every read from the replica."""
        stats = self._stats
        stats.reads += 1
        if self._producing:
            stats.outputs += 1

    def produced(self) -> None:
        """Call at the first token, or the whole answer."""
        if self._producing or self not in self._stats.leases:
            return
        health = self.replica.health
        before = health.state
        self._producing = True
        self.heard()
        health.answer_began(self._sent, self._clock(), trial=self._trial)
        if health.state is not before:
            self._on_room(None)

    def release(self, outcome: Outcome, error: str = "") -> None:
        """Give the place back. Only the first call counts."""
        stats, health = self._stats, self.replica.health
        if self not in stats.leases:
            return
        self.on_frozen = self.has_fallback = None
        before = health.state
        if outcome is Outcome.ANSWERED:
            self.produced()
            stats.leases.remove(self)
            health.answer_ended()
        else:
            stats.leases.remove(self)
            health.request_lost(outcome, error, self._sent, self._clock(), trial=self._trial)
        del self.request  # It may refer back to this lease, and holds the whole request.
        self._on_room(stats if health.state is before else None)
