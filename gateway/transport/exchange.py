"""One request as its sender sees it, which is the same for both transports."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any

from gateway.core.errors import ReplicaUnreachable
from gateway.core.events import Backpressure
from gateway.core.http import Receiver
from gateway.transport.response import Head


class ReplicaExchange:
    """Implements `Exchange`. It is under way for as long as it has a receiver."""

    __slots__ = ("_error", "_waiter", "hang_up", "receiver", "resent")

    def __init__(self, receiver: Receiver) -> None:
        self.receiver: Receiver | None = receiver
        # Stops whatever works on the exchange at the moment: a connection, or the task opening one.
        self.hang_up: Callable[[], object] | None = None
        self.resent = False  # Whether its first connection was taken for stale.
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __await__(self) -> Generator[Any, None, None]:
        if self.receiver is not None:
            self._waiter = asyncio.Future()
            try:
                yield from self._waiter
            except BaseException:
                self.abort()
                raise
        if self._error is not None:
            raise self._error

    def deliver(self, head: Head | None, body: bytes) -> Backpressure:
        try:
            if head is not None and self.receiver is not None:
                self.receiver.on_head(*head)
            if body and self.receiver is not None:
                return self.receiver.on_body(body)
        except Exception as error:
            self.abort(error)
        return None

    def abort(self, error: BaseException | None = None) -> None:
        if self.receiver is None:
            return
        self.receiver = None
        self._error = error
        hang_up, self.hang_up = self.hang_up, None
        if hang_up is not None:
            hang_up()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def finish(self, error: BaseException | None = None) -> None:
        """End the exchange from the transport's side, which sees to the connection itself."""
        self.hang_up = None
        if isinstance(error, ReplicaUnreachable):
            error.died_on_it = self.resent
        self.abort(error)
