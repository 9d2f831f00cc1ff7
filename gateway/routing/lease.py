"""A request's place on a replica, through which it reports how the replica did."""

from collections.abc import Callable

from gateway.core.errors import Outcome
from gateway.routing.replica import Replica, Wish
from gateway.routing.traffic import Traffic


class Lease:
    __slots__ = (
        "_clock",
        "_on_room",
        "_producing",
        "_sent",
        "_traffic",
        "_trial",
        "has_fallback",
        "on_frozen",
        "replica",
        "tried",
        "wish",
    )

    def __init__(
        self,
        replica: Replica,
        wish: Wish,
        clock: Callable[[], float],
        on_room: Callable[[Traffic | None], None],
    ) -> None:
        self.replica = replica
        self.wish = wish
        self.tried = wish.tried
        # Called once if the replica freezes and another could take the request.
        self.on_frozen: Callable[[], None] | None = None
        # Whether another model could take it now.
        self.has_fallback: Callable[[], bool] | None = None
        self._clock = clock
        self._on_room = on_room
        self._sent = clock()
        self._producing = False
        self._trial = not replica.health.healthy
        self._traffic = traffic = replica.traffic
        traffic.leases.add(self)
        traffic.requests += 1
        replica.health.request_sent(self._sent)

    def heard(self) -> None:
        """Call for every read from the replica."""
        traffic = self._traffic
        traffic.reads += 1
        if self._producing:
            traffic.outputs += 1

    def produced(self) -> None:
        """Call at the first token, or the whole answer."""
        if self._producing or self not in self._traffic.leases:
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
        traffic, health = self._traffic, self.replica.health
        if self not in traffic.leases:
            return
        self.on_frozen = self.has_fallback = None
        before = health.state
        if outcome is Outcome.ANSWERED:
            self.produced()
            traffic.leases.remove(self)
            health.answer_ended()
        else:
            traffic.leases.remove(self)
            health.request_lost(outcome, error, self._sent, self._clock(), trial=self._trial)
        del self.wish  # It may refer back to this lease, and holds the whole request.
        self._on_room(traffic if health.state is before else None)
