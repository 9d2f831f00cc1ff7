"""The seam between the gateway and the network."""

import asyncio
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from gateway.core.errors import ReplicaError, ReplicaTimeout
from gateway.core.events import Backpressure

Headers = tuple[tuple[str, str], ...]

# A timer that rings this many seconds late shows that the process has stood still.
OWN_STALL = 0.1
_SLICES = 4
_PORTION = 60 * 2**10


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
class Pieces:
    """A large body that is never joined: that would take long, and bodies may share pieces."""

    pieces: list[bytes | memoryview]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def portions(self) -> Iterator[bytes]:
        """The body in parts of a size that is quick to write."""
        gathered, size = [], 0
        for piece in self.pieces:
            for start in range(0, len(piece), _PORTION):
                gathered.append(part := memoryview(piece)[start : start + _PORTION])
                if (size := size + len(part)) >= _PORTION:
                    yield b"".join(gathered)
                    gathered, size = [], 0
        if gathered:
            yield b"".join(gathered)


Body = bytes | Pieces


@dataclass(slots=True)
class HttpRequest:
    """A request to a replica, without its address."""

    method: str
    path: str  # Percent-encoded, and appended to the endpoint's URL.
    body: Body = b""
    content_type: str = "application/json"
    headers: Headers = ()


class Receiver(Protocol):
    """Called straight from the socket. If it raises, the exchange is aborted with that error."""

    def on_head(self, status: int, headers: dict[bytes, bytes], /) -> None:
        """Header names are in lower case."""

    def on_body(self, data: bytes, /) -> Backpressure:
        """Take all the body that one read brought. Backpressure pauses reading until it clears."""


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
    """An HTTP client that pushes each answer to a receiver as it arrives."""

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


class ReplicaDeadline:
    """Like `asyncio.timeout`, but it does not count time in which this process stood still.

    After a stall, timers ring before sockets are read, and a sound replica would get the blame.
    So the time is served in slices, and a slice that ends late does not count.
    """

    def __init__(self, seconds: float) -> None:
        self._slice = seconds / _SLICES
        self._left, self._excuses = _SLICES, _SLICES
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> "ReplicaDeadline":
        await self._timeout.__aenter__()
        self._begin_slice()
        return self

    async def __aexit__(self, *error: Any) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(*error)

    def lift(self) -> None:
        """Let the rest take as long as it needs."""
        self._timer.cancel()

    def _begin_slice(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._slice, self._end_slice, loop.time() + self._slice)

    def _end_slice(self, due: float) -> None:
        now = asyncio.get_running_loop().time()
        if now - due > OWN_STALL and self._excuses:
            self._excuses -= 1
        else:
            self._left -= 1
        if self._left:
            self._begin_slice()
        else:
            self._timeout.reschedule(now)


async def fetch(
    transport: Transport,
    endpoint: Endpoint,
    request: HttpRequest,
    timeout: float,
    max_size: int = 16 * 2**20,
) -> HttpResponse:
    """Send a request, and return its whole answer."""
    response = HttpResponse(max_size)
    try:
        async with ReplicaDeadline(timeout):
            await transport.send(endpoint, request, response)
    except TimeoutError:
        raise ReplicaTimeout(f"The replica did not answer within {timeout:g} s.") from None
    return response
