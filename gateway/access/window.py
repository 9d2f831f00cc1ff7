"""What was used in the last minute."""

from collections import deque

MINUTE = 60


class Window:
    """Use is counted by the whole second, and forgotten a minute after that second began."""

    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque()  # Pairs of a second and its use, oldest first.
        self._total = 0

    def add(self, amount: int, now: float) -> None:
        self._total += amount
        if self._seconds and self._seconds[-1][0] == int(now):
            self._seconds[-1][1] += amount
        else:
            self._forget(now)
            self._seconds.append([int(now), amount])

    def wait(self, limit: int | None, now: float) -> float:
        """Seconds until the use is below `limit`; 0 if it is now."""
        if limit is None or self._total < limit:
            return 0
        self._forget(now)
        left, until = self._total, now
        for second, amount in self._seconds:
            if left < limit:
                break
            left, until = left - amount, second + MINUTE
        return until - now

    def _forget(self, now: float) -> None:
        while self._seconds and self._seconds[0][0] + MINUTE <= now:
            self._total -= self._seconds.popleft()[1]
