"""The small requests that probing is made of."""

from dataclasses import dataclass
from typing import Any

import orjson

from gateway.backends.documents import parse_leniently
from gateway.backends.failures import ABSENT, lacks_route, openai_failure
from gateway.core.errors import ReplicaError, ReplicaNotReady
from gateway.core.http import Endpoint, HttpRequest, HttpResponse, Transport, fetch
from gateway.core.parameters import Json

_REFUSED = (401, 403)


@dataclass(frozen=True, slots=True)
class Wanted:
    """What the config asks of a replica."""

    api: str
    engine: str
    name: str
    name_is_set: bool  # Whether `model` gives the name. If not, it is the one that clients use.
    stand_in: str = ""  # The model that has answered for that name so far.


class Asker:
    """Sends the requests of one probe to one server."""

    def __init__(self, transport: Transport, endpoint: Endpoint, timeout: float) -> None:
        self.url = endpoint.url
        # The first 401 or 403. It is the cause only if no other route answers, because hosted
        # APIs also give it for a path that they lack.
        self.refusal: ReplicaError | None = None
        self._transport = transport
        self._endpoint = endpoint
        self._timeout = timeout

    async def send(self, path: str, body: Json | None = None) -> HttpResponse:
        """A GET, or a POST if there is a body."""
        request = HttpRequest("GET", path)
        if body is not None:
            request = HttpRequest("POST", path, orjson.dumps(body))
        response = await fetch(self._transport, self._endpoint, request, self._timeout)
        if response.status in _REFUSED:
            self.refusal = self.refusal or _failure(response)
        return response

    async def require(self, path: str, *, unless_refused: bool = False) -> Any:
        """The JSON at a path, or None if the server has no such thing. Its failure is raised."""
        response = await self.send(path)
        if _is_failure(response) or (response.status in _REFUSED and not unless_refused):
            raise _failure(response)
        return _json(response)

    async def require_health(self, path: str) -> None:
        """Raise if a health route reports trouble. A server may lack the route."""
        response = await self.send(path)
        if response.status == 503:
            raise ReplicaNotReady(f"The replica is not ready (503 at {path}).", retry_after=1)
        if _is_failure(response):
            raise _failure(response)

    async def optional(self, path: str, body: Json | None = None) -> Any:
        """The JSON at a path, or None for any other answer."""
        return _json(await self.send(path, body))


def shows_route(response: HttpResponse) -> bool:
    """Whether the answer to an empty POST comes from a route of an API."""
    if response.status == 200:
        return _json(response) is not None  # A web site may answer every path with a page.
    is_error = response.status >= 400 and response.status not in _REFUSED
    return is_error and not lacks_route(response.status, bytes(response.body))


def _is_failure(response: HttpResponse) -> bool:
    return response.status == 429 or (response.status >= 500 and response.status not in ABSENT)


def _failure(response: HttpResponse) -> ReplicaError:
    error = openai_failure(response.status, bytes(response.body))
    return error if isinstance(error, ReplicaError) else ReplicaError(error.message)


def _json(response: HttpResponse) -> Any:
    try:
        return parse_leniently(bytes(response.body)) if response.status == 200 else None
    except ReplicaError:
        return None
