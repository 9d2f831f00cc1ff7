"""One server of a pool, and what a request asks of it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from gateway.config.models import ReplicaConfig
from gateway.core.capabilities import Capabilities
from gateway.core.http import Endpoint
from gateway.core.parameters import Json
from gateway.routing.health import Health
from gateway.routing.prefixes import Fingerprint
from gateway.routing.stats import ReplicaStats


@dataclass(frozen=True, slots=True, eq=False)
class Replica:
    """One server of a pool. A reload makes new ones, which keep their `stats` and `health`."""

    name: str  # Unique in its pool, fit for a header, and free of secrets.
    endpoint: Endpoint
    config: ReplicaConfig
    weight: float
    stats: ReplicaStats
    health: Health
    identity: tuple[object, ...]  # The settings that decide what a probe finds.

    @property
    def capabilities(self) -> Capabilities | None:
        return self.health.capabilities

    @property
    def in_flight(self) -> int:
        return len(self.stats.leases)

    def status(self) -> Json:
        """What `/admin/status` shows of it."""
        health, capabilities = self.health, self.capabilities
        draining = health.healthy and not self.weight
        return {
            "name": self.name,
            "url": self.endpoint.url,
            "address": self.endpoint.address,
            **health.status(),
            **({"state": "draining"} if draining else {}),
            "weight": self.weight,
            "in_flight": self.in_flight,
            "requests": self.stats.requests,
            "failures": self.stats.failures,
            "apis": sorted(capabilities.apis) if capabilities else [],
            "engine": capabilities.engine if capabilities else None,
            "model": capabilities.model if capabilities else None,
            "context_length": capabilities.context_length if capabilities else None,
            "adapters": sorted(capabilities.adapters) if capabilities else [],
        }


class Caller(Protocol):
    """What the pool needs to know of a key."""

    name: str
    priority: str
    max_concurrency: int | None


class RoutingRequest(Protocol):
    """What the pool needs to know of a request."""

    @property
    def tried(self) -> Collection[Replica]:
        """Where it has failed. Compare them by name: they may be from before a reload."""

    @property
    def caller(self) -> Caller: ...

    @property
    def size(self) -> int:
        """About how many bytes its prompt has."""

    @property
    def streams(self) -> bool:
        """Whether its first output is a token, and not the whole answer."""

    def accepts(self, replica: Replica, /) -> bool:
        """Asked only of replicas with capabilities. After a reload they may be the new pool's."""

    def affinity(self) -> bytes:
        """Asked only by the `prefix` policy."""

    def fingerprint(self) -> Fingerprint:
        """Asked only by the `adaptive` policy, and more than once."""

    def can_fall_back(self) -> bool:
        """Whether another model could answer it now."""
