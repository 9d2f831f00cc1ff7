"""How many retries a pool can afford."""

from collections import deque
from dataclasses import dataclass

from gateway.config.pool import RetryConfig

_WINDOW = 10


@dataclass(slots=True)
class _Second:
    end: float
    requests: int = 0
    retries: int = 0


class RetryBudget:
    def __init__(self) -> None:
        self._seconds = deque([_Second(float("-inf"))], maxlen=_WINDOW)

    def count_request(self, now: float) -> None:
        self._current(now).requests += 1

    def spend(self, config: RetryConfig, now: float) -> bool:
        current = self._current(now)
        recent = [second for second in self._seconds if second.end > now - _WINDOW]
        allowed = config.floor + config.budget * sum(second.requests for second in recent)
        if sum(second.retries for second in recent) + 1 > allowed:
            return False
        current.retries += 1
        return True

    def _current(self, now: float) -> _Second:
        if now >= self._seconds[-1].end:
            self._seconds.append(_Second(now + 1))
        return self._seconds[-1]
