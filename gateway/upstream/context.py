"""Who asks, and where the request may go."""

from dataclasses import dataclass

from gateway.access import Caller
from gateway.core.http import Headers
from gateway.models.catalog import Target


@dataclass(slots=True)
class RequestContext:
    """What is decided before any work begins. Nobody changes it; a fallback model gets a copy."""

    id: str
    traceparent: str | None
    caller: Caller
    target: Target

    def upstream_headers(self) -> Headers:
        """The headers that tie a replica's logs and spans to the request."""
        if self.traceparent:
            return ("x-request-id", self.id), ("traceparent", self.traceparent)
        return (("x-request-id", self.id),)
