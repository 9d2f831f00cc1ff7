"""The way back to one client, writable straight from a replica's socket callback."""

from typing import Protocol

from gateway.core.events import Backpressure

Headers = list[tuple[bytes, bytes]]

# The scope key under which a server offers its own wire.
WRITER = "gateway.wire"


class ResponseWriter(Protocol):
    """Takes one `respond`, or `start`, any `write`s and an `end` or `cut`. None of them raises."""

    left: bool  # Whether the client has gone.

    def whole_body(self) -> bytes | None:
        """The request's body if all of it is here; else it has to be received."""

    def cancel_on_leave(self) -> None:
        """Cancel the request's task when the client goes. Call it once the body is read."""

    def respond(self, status: int, headers: Headers, body: bytes) -> None: ...

    def start(self, status: int, headers: Headers) -> None:
        """The head goes out with the first write."""

    def write(self, data: bytes) -> Backpressure: ...

    def end(self, data: bytes = b"") -> None: ...

    def cut(self) -> None:
        """End so that the client sees a broken response, for bodies with no error event."""
