"""What one worker's client connections share: a bound on their number, and the time to parse."""

import asyncio
import resource
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from gateway.config.schema import Limits

# A request takes a second socket to its replica, and probes and files need some too.
_SHARE_OF_FILES = 0.4
# A connection that has kept the gateway waiting for this long gives its place to a new one.
_PATIENCE = 1.0
_PARSING_TIME = 0.003  # In one turn of the loop.


class Member(Protocol):
    """What `Connections` needs of one connection."""

    def evict(self) -> None:
        """Close it, to make room for another."""

    def parse_more(self) -> bool:
        """Parse one slice of what it has read. True if it wants another turn."""


class Connections:
    """The open connections of one worker. `limits` gives those of the config in use."""

    def __init__(self, limits: Callable[[], Limits]) -> None:
        self.limits = limits
        self.draining = False  # If so, no connection is kept for another request.
        # Those that wait for a request or for the rest of one, and since when; oldest first.
        self.waiting: OrderedDict[Member, float] = OrderedDict()
        self._admitted: set[Member] = set()
        self._parsing: OrderedDict[Member, None] = OrderedDict()
        self._next_turn: asyncio.Handle | None = None
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_by_files = int(files * _SHARE_OF_FILES) if files > 0 else 2**31

    @property
    def most(self) -> int:
        """How many may be served at a time."""
        return min(self.limits().connections, self._most_by_files)

    def admit(self, connection: Member, now: float) -> bool:
        """Give it a place if there is one, or if an idle or slow connection can give up its own."""
        while len(self._admitted) >= self.most:
            oldest, since = next(iter(self.waiting.items()), (None, now))
            if oldest is None or now - since < _PATIENCE:
                return False
            self.discard(oldest)
            oldest.evict()
        self._admitted.add(connection)
        return True

    def discard(self, connection: Member) -> None:
        """Free the place of a connection that has closed."""
        self._admitted.discard(connection)
        self.waiting.pop(connection, None)

    def parse_in_turns(self, connection: Member) -> None:
        """Have a large read parsed in slices, which all connections take in turn."""
        self._parsing[connection] = None
        if self._next_turn is None:
            self._parse()

    def _parse(self) -> None:
        if not self._parsing:
            self._next_turn = None
            return
        self._next_turn = asyncio.get_running_loop().call_soon(self._parse)
        deadline = time.monotonic() + _PARSING_TIME
        while self._parsing and time.monotonic() < deadline:
            connection, _ = self._parsing.popitem(last=False)
            if connection.parse_more():
                self._parsing[connection] = None
