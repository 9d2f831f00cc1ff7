"""The seam between the gateway and the network."""

import asyncio
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Protocol

from gateway.core.errors import ReplicaError, ReplicaTimeout
from gateway.core.events import Backpressure

Headers = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Endpoint:
    """Where one replica listens. Compared by identity, so it is a cheap key."""

    url: str  # Scheme, host, port and any path prefix; no credentials, `/v1` or final slash.
    address: str | None = None  # The IP address to dial, if not the URL's host.
    headers: Headers = field(default=(), repr=False)  # Sent with every request; may hold secrets.
    connect_timeout: float = 2.0
    # Sent with every request. It may hold a secret, so it is moved here from the URL.
    query: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        url, _, query = self.url.partition("?")
        object.__setattr__(self, "url", url)
        object.__setattr__(self, "query", query or self.query)


@dataclass(slots=True)
class HttpRequest:
    method: str
    path: str  # Percent-encoded, and appended to the endpoint's URL.
    body: bytes = b""
    content_type: str = "application/json"
    headers: Headers = ()


class Receiver(Protocol):
    """Called straight from the socket. If it raises, the exchange is aborted with that error."""

    def on_head(self, status: int, headers: dict[bytes, bytes], /) -> None:
        """Header names are in lower case."""

    def on_body(self, data: bytes, /) -> Backpressure:
        """Take all the body that one read brought. A backlog pauses reading until it clears."""


class Exchange(Protocol):
    """One request under way."""

    def __await__(self) -> Generator[Any, None, None]:
        """Wait for the clean end of the body. Cancelling the waiter closes the connection.

        Raises `ReplicaUnreachable` without a connection, and `ReplicaError` if it broke.
        """

    def abort(self, error: BaseException | None = None) -> None:
        """Close the connection now; the waiter gets `error`, or returns if there is none.

        Safe from inside a receiver, twice, and after the end. The receiver is not called again.
        """


class Transport(Protocol):
    def send(self, endpoint: Endpoint, request: HttpRequest, receiver: Receiver) -> Exchange: ...

    async def close(self) -> None: ...


class HttpResponse:
    """A receiver that keeps the whole body."""

    def __init__(self, max_size: int) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self._max_size = max_size

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status = status
        self.headers = headers

    def on_body(self, data: bytes) -> Backpressure:
        self.body += data
        if len(self.body) > self._max_size:
            raise ReplicaError(f"The replica's answer is larger than {self._max_size} bytes.")
        return None


async def fetch(
    transport: Transport,
    endpoint: Endpoint,
    request: HttpRequest,
    timeout: float,
    max_size: int = 16 * 2**20,
) -> HttpResponse:
    response = HttpResponse(max_size)
    try:
        async with asyncio.timeout(timeout):
            await transport.send(endpoint, request, response)
    except TimeoutError:
        raise ReplicaTimeout(f"The replica did not answer within {timeout:g} s.") from None
    return response
