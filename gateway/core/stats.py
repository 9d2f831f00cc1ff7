"""What a generation did: its attempts, its waits and its tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gateway.core.events import Usage

Unstorable = Literal["resumed", "fallback", "damaged"]


@dataclass(slots=True)
class AttemptStats:
    """One try on one replica. Times are from `time.monotonic`."""

    model: str
    replica: str
    started: float
    ended: float = 0.0
    status: int = 0  # The replica's HTTP status; 0 if none came.
    produced: bool = False  # Whether any output came.
    error: str = ""  # What went wrong, in the gateway's words. It never holds a prompt.
    detail: str = ""  # The same with the replica's own text, which may quote a prompt.


@dataclass(slots=True, eq=False)
class GenerationStats:
    """The work that replicas did for one answer.

    It belongs to the generation, not to a request: identical requests share one generation, which
    goes on when the client that started it leaves.
    """

    model: str  # The model that was asked.
    key: str  # The name of the key that pays.
    attempts: list[AttemptStats] = field(default_factory=list)
    backend: str = ""  # The replica that gave the answer, or the error.
    fallback: str = ""  # The model that answers in place of the one asked.
    dropped: tuple[str, ...] = ()  # Fields that the replicas did not get.
    # Why the answer must not be stored. `damaged`: streaming broke characters in it.
    unstorable: Unstorable | None = None
    retries: int = 0
    resumes: int = 0
    queued: float = 0.0  # Seconds spent waiting for a free replica.
    waiting: bool = False  # From joining a queue until it has a replica.
    usage: Usage | None = None  # Set at the end.
    estimated: bool = False  # Whether `usage` is a guess, since nobody counted.
    progress: Callable[[], int] | None = None  # While it runs: the tokens generated so far.

    def note_dropped(self, names: Sequence[str]) -> None:
        if names:
            self.dropped = tuple(dict.fromkeys((*self.dropped, *names)))
