"""What is learned about a request on its way, for its headers, log line, metrics and span."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gateway.core.errors import GatewayError
from gateway.core.events import Usage

CacheStatus = Literal["hit", "miss", "coalesced", "bypass"]
Unstorable = Literal["resumed", "fallback", "damaged"]


@dataclass(slots=True)
class Record:
    """It holds no prompt, answer or secret. Times are from `time.monotonic`."""

    id: str  # The client's `x-request-id`, else our own.
    route: str  # One of a fixed set of names, such as `chat` or `embeddings`.
    started: float
    traceparent: str | None = None
    model: str = ""  # Set only once it is known to exist.
    key: str = ""  # The name of the caller's key.
    stream: bool = False
    backend: str = ""
    fallback: str = ""  # The model that answers in place of the one asked for.
    cache: CacheStatus = "bypass"
    # Why the answer must not be stored. `damaged`: streaming broke characters in it.
    unstorable: Unstorable | None = None
    dropped: tuple[str, ...] = ()
    retries: int = 0
    resumes: int = 0
    queued: float = 0.0  # Seconds spent waiting for a free replica.
    waiting: bool = False  # From joining a queue until it has a replica.
    leader: "Record | None" = None  # The request whose generation it follows now.
    first_token: float = 0.0
    ended: float = 0.0
    status: int = 0  # As sent; 499 if the client left first.
    error: GatewayError | None = None  # Also one that came after status 200.
    finish_reason: str = ""
    usage: Usage | None = None
    cached_tokens: int = 0  # Those of the usage's prompt tokens whose inputs the cache held.

    @property
    def queued_now(self) -> bool:
        """While a leader is queued, no heartbeat may commit its followers to status 200 either."""
        return (self.leader or self).waiting

    def note_dropped(self, names: Sequence[str]) -> None:
        if names:
            self.dropped = tuple(dict.fromkeys((*self.dropped, *names)))

    def upstream_headers(self) -> tuple[tuple[str, str], ...]:
        if self.traceparent:
            return ("x-request-id", self.id), ("traceparent", self.traceparent)
        return (("x-request-id", self.id),)
