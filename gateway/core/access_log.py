"""What is told of a request: in its response headers, log line, metrics and span."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gateway.core.errors import GatewayError
from gateway.core.events import Usage
from gateway.core.stats import GenerationStats

CacheStatus = Literal["hit", "miss", "coalesced", "bypass"]


@dataclass(slots=True)
class AccessLog:
    """One request's entry. It holds no prompt, answer or secret. Times are monotonic."""

    id: str  # The client's `x-request-id`, else our own.
    route: str  # One of a fixed set of names, such as `chat` or `embeddings`.
    started: float
    traceparent: str | None = None
    model: str = ""  # Set only once it is known to exist.
    key: str = ""  # The name of the caller's key.
    stream: bool = False
    cache: CacheStatus = "bypass"
    dropped: tuple[str, ...] = ()  # Fields left out before the cache. See `all_dropped`.
    generation: GenerationStats | None = None  # The one that it started, or follows.
    first_token: float = 0.0
    ended: float = 0.0
    status: int = 0  # As sent; 499 if the client left first.
    error: GatewayError | None = None  # Also one that came after status 200.
    finish_reason: str = ""
    usage: Usage | None = None  # As the client was told.
    cached_tokens: int = 0  # Those of the usage's prompt tokens whose inputs the cache held.

    @property
    def own_generation(self) -> GenerationStats | None:
        """The generation, if this request started it."""
        return None if self.cache == "coalesced" else self.generation

    @property
    def is_placed(self) -> bool:
        """Whether it is past the queue. Another worker's generation is taken to be."""
        if self.generation is None:
            return self.cache == "coalesced"
        return bool(self.generation.attempts) and not self.generation.waiting

    @property
    def tokens(self) -> Usage | None:
        """The usage; or, where the client was told none, what its generation was charged."""
        if self.usage or self.generation is None or self.cache == "coalesced":
            return self.usage
        return self.generation.usage

    @property
    def all_dropped(self) -> tuple[str, ...]:
        if self.generation is None or not self.generation.dropped:
            return self.dropped
        return tuple(dict.fromkeys(self.dropped + self.generation.dropped))

    def start_generation(self) -> GenerationStats:
        self.generation = GenerationStats(self.model, self.key)
        return self.generation

    def note_dropped(self, names: Sequence[str]) -> None:
        if names:
            self.dropped = tuple(dict.fromkeys((*self.dropped, *names)))
