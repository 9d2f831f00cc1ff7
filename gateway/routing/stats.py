"""What passes between the gateway and its replicas. These counts outlive reloads."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.routing.lease import Lease

_SILENCE_MEMORY = 300.0
_MAX_SILENCE = 120.0
# A pool is quick once this many answers in a row have each taken less than this many seconds.
_QUICK_ANSWERS, _QUICK = 32, 1.0


@dataclass(slots=True, weakref_slot=True, eq=False)
class ReplicaStats:
    """One replica's traffic. Reads are counted, not timed, to spare each token a clock."""

    leases: "set[Lease]" = field(default_factory=set)
    requests: int = 0
    failures: int = 0
    reads: int = 0  # Any bytes. A server whose engine hangs still sends headers.
    outputs: int = 0  # Tokens and whole answers.


@dataclass(slots=True)
class AnswerHistory:
    """How promptly a pool begins its answers, and how long its sound replicas can be silent."""

    answers: int = 0
    usual_wait: float = 0.0
    _quick_answers: int = 0
    _silence: float = 0.0
    _silence_at: float = 0.0

    def record(self, wait: float) -> None:
        """Record the seconds until an answer's first output."""
        self.usual_wait += (wait - self.usual_wait) * (0.2 if self.answers else 1)
        self.answers += 1

    @property
    def is_quick(self) -> bool:
        """Whether its latest answers were all too short to be taken for a hang."""
        return self._quick_answers >= _QUICK_ANSWERS

    def record_duration(self, seconds: float) -> None:
        """Record the seconds that a whole answer took."""
        self._quick_answers = self._quick_answers + 1 if seconds < _QUICK else 0

    def record_silence(self, seconds: float, now: float) -> None:
        """Record that a replica looked hung for this long, and turned out to be at work."""
        if seconds >= self.longest_silence(now):
            self._silence, self._silence_at = min(seconds, _MAX_SILENCE), now

    def longest_silence(self, now: float) -> float:
        """The longest silence that one of its replicas has lately recovered from."""
        return self._silence if now - self._silence_at < _SILENCE_MEMORY else 0.0
