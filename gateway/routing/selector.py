"""Finds the replicas that could take a request now, and has the policy choose among them."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.routing.adaptive import Plans
from gateway.routing.health import State
from gateway.routing.lease import Lease
from gateway.routing.places import Places
from gateway.routing.policies import SMALL_POOL, make_policy
from gateway.routing.queue import Wait
from gateway.routing.replica import Replica, RoutingRequest
from gateway.routing.state import PoolState


class Selector:
    """Places requests on one list of replicas, without waiting. A new list gets a new selector."""

    def __init__(self, state: PoolState, config: ModelConfig, replicas: Sequence[Replica]) -> None:
        self.weighted = [replica for replica in replicas if replica.weight]
        self.members = frozenset(self.weighted)
        self._replicas = replicas
        self._state = state
        self._limit = config.max_concurrency or sys.maxsize
        self._total_limit = config.max_total_concurrency
        self._is_limited = bool(config.max_concurrency or self._total_limit)
        self._is_adaptive = config.balance == "adaptive"
        self._is_large = len(self.weighted) > SMALL_POOL
        self._kinds: list[Replica] | None = None
        self._policy = make_policy(config.balance, self.weighted, state.ledger.adaptive)
        # Retries take turns of their own, so that first attempts keep their exact order.
        self._retry_policy = make_policy(config.balance, self.weighted, state.ledger.adaptive)
        self._places = {
            replica: state.fleet.places[f"replica {state.name} {replica.name}"]
            for replica in (self.weighted if self._total_limit else ())
        }

    @property
    def kinds(self) -> Sequence[Replica]:
        """One replica for each different `Capabilities`. Weight 0 has no say, unless all have."""
        if self._kinds is None:
            self._kinds = []
            seen: defaultdict[object, list[Capabilities]] = defaultdict(list)
            for replica in self.weighted or self._replicas:
                known = replica.capabilities
                if known and known not in (alike := seen[known.model, known.adapters]):
                    alike.append(known)
                    self._kinds.append(replica)
        return self._kinds

    def forget_kinds(self) -> None:
        """Call when a probe may have changed a replica's capabilities."""
        self._kinds = None

    def eligible(self, request: RoutingRequest) -> Iterator[Replica]:
        """The replicas that the request may still try, even those that are full or look down."""
        tried = {replica.name for replica in request.tried}
        for replica in self.weighted:
            health = replica.health
            # After a failure, an error now is better than a wait at a frozen replica.
            if tried and (replica.name in tried or health.state is State.FROZEN):
                continue
            if health.capabilities is not None and request.accepts(replica):
                yield replica

    def suits_all(self, request: RoutingRequest) -> bool:
        """Whether it can go anywhere. If such a request finds no room, others would find none."""
        replicas = self.kinds if self._is_large else self.weighted
        return not request.tried and all(request.accepts(r) for r in replicas if r.capabilities)

    def place(self, request: RoutingRequest, plans: Plans) -> Lease | Wait:
        """Choose a replica and take a place on it, or say why not."""
        state, caller = self._state, request.caller
        limits: tuple[tuple[Places, int], ...] = ()
        if caller.max_concurrency:
            places = state.fleet.places[f"key {caller.name}"]
            if not places.has_room(caller.max_concurrency, state.queue):
                return Wait.KEY
            limits = ((places, caller.max_concurrency),)
        now = state.clock()
        replica = self._choose(request, now, plans)
        if isinstance(replica, Wait):
            return replica
        if not request.tried:
            state.budget.count_request(now)
        lease = Lease(replica, request, state)
        if self._total_limit:
            limits += ((self._places[replica], self._total_limit),)
        lease.places = limits
        for places, _ in limits:
            places.take()
        if self._is_adaptive:
            load, low = state.ledger.adaptive.loads[replica.name], caller.priority == "low"
            lease.job = state.ledger.place(load, request.fingerprint(), request.streams, low, now)
        return lease

    def _choose(self, request: RoutingRequest, now: float, plans: Plans) -> Replica | Wait:
        policy = self._retry_policy if request.tried else self._policy
        while True:
            candidates = self._shortlist(request, now) if self._is_large else None
            if not (candidates := candidates or self._candidates(request, now)):
                return Wait.FULL
            replica = policy.choose(candidates, request, now, plans)
            if isinstance(replica, Wait):
                return replica
            before = replica.health.state
            replica.health.review(now)
            if replica.health.state is before:
                return replica

    def _candidates(self, request: RoutingRequest, now: float) -> list[Replica]:
        if request.tried:
            candidates = list(self.eligible(request))
        else:  # The same, and quicker.
            candidates = [r for r in self.weighted if r.health.capabilities and request.accepts(r)]
        for replica in candidates:
            if not replica.health.healthy:
                candidates = _most_promising(candidates, now, bool(request.tried))
                break
        return list(filter(self._has_room, candidates)) if self._is_limited else candidates

    def _shortlist(self, request: RoutingRequest, now: float) -> list[Replica]:
        """A few candidates from a large pool, or none if they are hard to find."""
        tried = {replica.name for replica in request.tried}

        def usable(replica: Replica) -> bool:
            health = replica.health
            return (
                (health.healthy or (not tried and health.admits(now)))
                and replica.name not in tried
                and (not self._is_limited or self._has_room(replica))
                and request.accepts(replica)
            )

        found = (self._retry_policy if tried else self._policy).shortlist(request, usable)
        if self._state.queue and (self._is_adaptive or not found):
            found += [r for r in self._state.freed if r in self.members and usable(r)]
        return found

    def _has_room(self, replica: Replica) -> bool:
        if replica.in_flight >= self._limit:
            return False
        total = self._total_limit
        return not total or self._places[replica].has_room(total, self._state.queue)


def _most_promising(replicas: list[Replica], now: float, retry: bool) -> list[Replica]:
    admitting = [replica for replica in replicas if replica.health.admits(now)]
    if retry:
        # A request that has failed once is spared the risk of a trial.
        admitting = [replica for replica in admitting if replica.health.healthy] or admitting
    if admitting:
        return admitting
    best = min(replica.health.state for replica in replicas)
    return [replica for replica in replicas if replica.health.state is best]
