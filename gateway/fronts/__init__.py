"""The APIs that clients speak, and what a front provides for one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from gateway.core.errors import GatewayError
from gateway.core.events import Event, Reply
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest


class Encoder(Protocol):
    """Writes the answer to one request: either `whole`, or a stream.

    A stream is any number of `feed` and `heartbeat` calls, then one `finish` or `fail`. Whichever
    comes first also writes the API's opening events.
    """

    def whole(self, reply: Reply) -> bytes: ...

    def feed(self, events: list[Event]) -> bytes: ...

    def heartbeat(self) -> bytes: ...

    def finish(self) -> bytes: ...

    def fail(self, error: GatewayError) -> bytes: ...


@dataclass(frozen=True, slots=True)
class Front:
    """One API. `decode` takes the parsed body, which it may change, or raises `InvalidRequest`."""

    decode: Callable[[Json], tuple[TextRequest, Encoder]]
    error_body: Callable[[GatewayError], Json]
