"""Ways to choose one of the replicas that could take a request."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from hashlib import blake2b
from typing import Protocol

from gateway.routing.replica import Replica, RoutingRequest

# Credits closer than this are equal, so that rounding does not reorder the turns.
_ROUNDING = 1e-6

# A conversation leaves its replica when that has this multiple of its share of the load, plus
# a few requests, without which a nearly idle pool would scatter its conversations.
_LOAD_FACTOR = 1.25
_LOAD_SLACK = 2


class Policy(Protocol):
    def choose(self, candidates: Sequence[Replica], request: RoutingRequest) -> Replica:
        """There is at least one candidate, and every weight is positive."""


class RoundRobin:
    """Each request credits its candidates with their shares of it; the one owed most pays for it.

    So a replica gets the sum of its shares, even where the candidates differ between requests.
    """

    def __init__(self) -> None:
        self._credits: defaultdict[Replica, float] = defaultdict(float)

    def choose(self, candidates: Sequence[Replica], request: RoutingRequest) -> Replica:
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


class LeastBusy:
    """The fewest requests in flight for its weight. Equals take turns."""

    def __init__(self) -> None:
        self._turns = RoundRobin()

    def choose(self, candidates: Sequence[Replica], request: RoutingRequest) -> Replica:
        idlest: list[Replica] = []
        least = math.inf
        for replica in candidates:
            load = replica.in_flight / replica.weight
            if load < least:
                idlest, least = [replica], load
            elif load == least:
                idlest.append(replica)
        return self._turns.choose(idlest, request)


class Prefix:
    """Weighted rendezvous hashing with bounded load. It has no state, so instances agree."""

    def choose(self, candidates: Sequence[Replica], request: RoutingRequest) -> Replica:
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


def _draw(key: bytes, name: str) -> float:
    """A number in (0, 1] that looks random and is the same in every process."""
    return (int.from_bytes(blake2b(key + name.encode(), digest_size=6).digest()) + 1) / 2**48


POLICIES: Mapping[str, Callable[[], Policy]] = {
    "round_robin": RoundRobin,
    "least_busy": LeastBusy,
    "prefix": Prefix,
}
