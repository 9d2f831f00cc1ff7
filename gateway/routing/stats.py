"""What passes between the gateway and its replicas. These counts outlive reloads."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.routing.lease import Lease


@dataclass(slots=True, weakref_slot=True, eq=False)
class ReplicaStats:
    """One replica's. Counting, where a timestamp might be expected, spares each token a clock."""

    leases: "set[Lease]" = field(default_factory=set)
    requests: int = 0
    failures: int = 0
    reads: int = 0  # Any bytes. A server whose engine hangs still sends headers.
    outputs: int = 0  # Tokens and whole answers.


@dataclass(slots=True)
class LatencyAverage:
    """How promptly a replica, or a whole pool, begins its answers."""

    answers: int = 0
    usual_wait: float = 0.0

    def record(self, wait: float) -> None:
        self.usual_wait += (wait - self.usual_wait) * (0.2 if self.answers else 1)
        self.answers += 1
