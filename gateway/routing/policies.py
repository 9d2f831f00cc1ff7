"""Finds the replicas that could take a request now, and chooses one by the pool's policy.

In a small pool a policy compares all of them. In a large one it first draws up a shortlist, so
that the cost of choosing does not grow with the pool.
"""

import heapq
import math
import random
import sys
from abc import ABC, abstractmethod
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b

from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.routing.adaptive import Adaptive, Plans
from gateway.routing.health import State
from gateway.routing.lease import Lease
from gateway.routing.places import Places
from gateway.routing.queue import Wait
from gateway.routing.replica import Replica, RoutingRequest
from gateway.routing.state import PoolState

SMALL_POOL = 32
_SHORTLIST = 8
# How many replicas a shortlist may pass over before the pool looks at all of them.
_MAX_SKIPPED = 64
_COPIES = 8  # Of each replica, in the lists that shortlists are cut from.

# Credits closer than this are equal, so that rounding does not reorder the turns.
_ROUNDING = 1e-6

# A conversation leaves its replica when that has this multiple of its share of the load, plus
# a few requests, without which a nearly idle pool would scatter its conversations.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2

Usable = Callable[[Replica], bool]


class Policy(ABC):
    """Chooses among one list of replicas, all of positive weight."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._credits = _Credits()

    @abstractmethod
    def choose(
        self, candidates: Sequence[Replica], request: RoutingRequest, now: float, plans: Plans
    ) -> Replica | Wait:
        """One of the candidates, of which there is at least one; or why the request should wait."""

    def shortlist(self, request: RoutingRequest, usable: Usable) -> list[Replica]:
        """A few usable replicas of a large pool: by default, drawn at random by weight."""
        for _ in range(_MAX_SKIPPED // _SHORTLIST):
            if found := list(filter(usable, self._sample())):
                return found
        return []

    def _sample(self) -> list[Replica]:
        start = int(random.random() * (len(self._deck) - _SHORTLIST))
        return self._deck[start : start + _SHORTLIST]

    @cached_property
    def _deck(self) -> list[Replica]:
        """The replicas, repeated by weight and shuffled, so that a slice is a random sample."""
        rotation = _Rotation(self._replicas)
        deck = [rotation.advance() for _ in range(_COPIES * len(self._replicas))]
        random.shuffle(deck)
        return deck + deck[:_SHORTLIST]


class _Credits:
    """Each request credits its candidates with their shares of it; the one owed most pays for it.

    So a replica gets the sum of its shares, even where the candidates differ between requests.
    """

    def __init__(self) -> None:
        self._credits: defaultdict[Replica, float] = defaultdict(float)

    def take_turn(self, candidates: Sequence[Replica]) -> Replica:
        if len(candidates) == 1:
            return candidates[0]
        credits = self._credits
        total = 0.0
        for replica in candidates:
            total += replica.weight
        chosen, most = candidates[0], -math.inf
        for replica in candidates:
            credits[replica] = credit = credits[replica] + replica.weight / total
            if credit > most:
                chosen, most = replica, credit + _ROUNDING
        credits[chosen] -= 1
        return chosen


class _Rotation:
    """Stride scheduling: a replica's turns come at intervals of one over its weight."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._heap = [(0.5 / r.weight, order, 0.5, r) for order, r in enumerate(replicas)]
        heapq.heapify(self._heap)

    @property
    def next(self) -> Replica:
        return self._heap[0][-1]

    def advance(self) -> Replica:
        _, order, turns, replica = self._heap[0]
        heapq.heapreplace(self._heap, ((turns + 1) / replica.weight, order, turns + 1, replica))
        return replica


class RoundRobin(Policy):
    """Each replica in turn, exactly by weight."""

    def choose(
        self, candidates: Sequence[Replica], request: RoutingRequest, now: float, plans: Plans
    ) -> Replica:
        return self._credits.take_turn(candidates)

    def shortlist(self, request: RoutingRequest, usable: Usable) -> list[Replica]:
        rotation, selective = self._rotations
        for _ in range(_MAX_SKIPPED):
            if usable(rotation.next):
                return [rotation.advance()]
            if rotation.next.health.healthy and not request.accepts(rotation.next):
                # Requests that only some replicas take must not upset the others' order.
                rotation = selective
            if not usable(rotation.next):
                rotation.advance()
        return []

    @cached_property
    def _rotations(self) -> tuple[_Rotation, _Rotation]:
        return _Rotation(self._replicas), _Rotation(self._replicas)


class LeastBusy(Policy):
    """The fewest requests in flight for its weight. Equals take turns."""

    def choose(
        self, candidates: Sequence[Replica], request: RoutingRequest, now: float, plans: Plans
    ) -> Replica:
        idlest: list[Replica] = []
        least = math.inf
        for replica in candidates:
            load = replica.in_flight / replica.weight
            if load < least:
                idlest, least = [replica], load
            elif load == least:
                idlest.append(replica)
        return self._credits.take_turn(idlest)

    def shortlist(self, request: RoutingRequest, usable: Usable) -> list[Replica]:
        """The idlest of a random sample, which needs no turns to be fair."""
        sample = sorted(self._sample(), key=lambda each: len(each.stats.leases) / each.weight)
        idlest = next(filter(usable, sample), None)
        return [idlest] if idlest else super().shortlist(request, usable)


class Prefix(Policy):
    """Weighted rendezvous hashing with bounded load. It has no state, so instances agree."""

    def choose(
        self, candidates: Sequence[Replica], request: RoutingRequest, now: float, plans: Plans
    ) -> Replica:
        key = request.affinity()
        load, weight = 1, 0.0
        for replica in candidates:
            load += replica.in_flight
            weight += replica.weight
        bound = _LOAD_FACTOR * load / weight
        chosen, best = candidates[0], -math.inf
        for replica in candidates:
            if replica.in_flight < bound * replica.weight + _LOAD_SLACK:
                score = math.log(_draw(key, replica.name)) / replica.weight
                if score > best:
                    chosen, best = replica, score
        return chosen

    def shortlist(self, request: RoutingRequest, usable: Usable) -> list[Replica]:
        """The replicas that follow the conversation on a hash ring."""
        points, owners = self._ring
        start = bisect(points, _draw(request.affinity(), ""))
        for first in range(start, start + _MAX_SKIPPED, _SHORTLIST):
            if found := list(filter(usable, owners[first : first + _SHORTLIST])):
                return found
        return []

    @cached_property
    def _ring(self) -> tuple[list[float], list[Replica]]:
        ring = {
            _draw(bytes([point]), replica.name): replica
            for replica in self._replicas
            for point in range(_COPIES)
        }
        points = sorted(ring)
        owners = [ring[point] for point in points]
        return points, owners + owners[:_MAX_SKIPPED]


class AdaptivePolicy(Policy):
    """`adaptive`: the replica that will answer soonest. If that one is saturated, wait for it."""

    def __init__(self, replicas: Sequence[Replica], adaptive: Adaptive) -> None:
        super().__init__(replicas)
        self._adaptive = adaptive
        self._by_name = {replica.name: replica for replica in replicas}

    def choose(
        self, candidates: Sequence[Replica], request: RoutingRequest, now: float, plans: Plans
    ) -> Replica | Wait:
        adaptive, stream, prompt = self._adaptive, request.streams, request.fingerprint()
        low = request.caller.priority == "low"
        if low:
            adaptive.allot(self._replicas, now)
            # If it can use none of the replicas that are allotted, it may not starve for that.
            low = any(self._is_allotted(replica, request) for replica in self._replicas)
        if low:
            candidates = [r for r in candidates if adaptive.loads[r.name].allowance]
        best = adaptive.best(candidates, prompt, stream, now, plans)
        if best and adaptive.has_room(chosen := self._credits.take_turn(best), stream, low, now):
            return chosen
        ready = [replica for replica in candidates if adaptive.has_room(replica, stream, low, now)]
        if not ready:
            return Wait.SATURATED
        # Low priority takes any room, so that no capacity goes unused.
        if ready := ready if low else [replica for replica in best if replica in ready]:
            return self._credits.take_turn(adaptive.best(ready, prompt, stream, now, plans))
        adaptive.plan(chosen, prompt, plans)
        return Wait.UNSUITED

    def shortlist(self, request: RoutingRequest, usable: Usable) -> list[Replica]:
        _, held = self._adaptive.cached(request.fingerprint())
        holders = (self._by_name.get(load.name) for load in held)
        return [r for r in holders if r and usable(r)] + super().shortlist(request, usable)

    def _is_allotted(self, replica: Replica, request: RoutingRequest) -> bool:
        return (
            self._adaptive.loads[replica.name].allowance > 0
            and replica.health.healthy
            and all(replica.name != tried.name for tried in request.tried)
            and request.accepts(replica)
        )


def _draw(key: bytes, name: str) -> float:
    """A number in (0, 1] that looks random and is the same in every process."""
    return (int.from_bytes(blake2b(key + name.encode(), digest_size=6).digest()) + 1) / 2**48


def make_policy(name: str, replicas: Sequence[Replica], adaptive: Adaptive) -> Policy:
    """The policy that `balance` names."""
    if name == "adaptive":
        return AdaptivePolicy(replicas, adaptive)
    simple: dict[str, Callable[[Sequence[Replica]], Policy]] = {
        "round_robin": RoundRobin,
        "least_busy": LeastBusy,
        "prefix": Prefix,
    }
    return simple[name](replicas)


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
        self._policy = make_policy(config.balance, self.weighted, state.ledger.adaptive)
        # Retries take turns of their own, so that first attempts keep their exact order.
        self._retry_policy = make_policy(config.balance, self.weighted, state.ledger.adaptive)
        self._places = {
            replica: state.fleet.places[f"replica {state.name} {replica.name}"]
            for replica in (self.weighted if self._total_limit else ())
        }

    @cached_property
    def kinds(self) -> Sequence[Replica]:
        """One replica for each different `Capabilities`. Weight 0 has no say, unless all have."""
        kinds = []
        seen: defaultdict[object, list[Capabilities]] = defaultdict(list)
        for replica in self.weighted or self._replicas:
            found = replica.capabilities
            if found and found not in (alike := seen[found.model, found.adapters]):
                alike.append(found)
                kinds.append(replica)
        return kinds

    def forget_kinds(self) -> None:
        """Call when a probe may have changed a replica's capabilities."""
        vars(self).pop("kinds", None)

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
            if isinstance(replica, Wait) or replica.health.healthy:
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
