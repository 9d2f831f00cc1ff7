"""Settings of a pool's health checks, queue and retries."""

from typing import Annotated

from pydantic import Field

from gateway.config.values import Delay, Duration, Section


class HealthConfig(Section):
    """How replicas are probed, and when one is taken out."""

    interval: Duration = 2
    """Time between two probes of a replica, and between two lookups of its host name."""
    timeout: Duration = 3
    """How long a probe waits for its answer."""


class QueueConfig(Section):
    """How requests wait for a replica."""

    size: Annotated[int, Field(ge=0)] = 1024
    """Requests that each key may have waiting for a place on a replica. More get a 429."""
    timeout: Duration = 60
    """The longest wait in the queue, after which a request gets a 429."""
    wait_for_replica: Delay = 10
    """How long a request is held while no replica is up and no fallback can answer."""


class RetryConfig(Section):
    """How often a request may go to another replica."""

    budget: Annotated[float, Field(ge=0)] = 0.2
    """Retries allowed, as a share of the requests of the last 10 seconds."""
    floor: Annotated[int, Field(ge=0)] = 10
    """Retries allowed in 10 seconds on top of that share, so that a quiet pool has some."""
