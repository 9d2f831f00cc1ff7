"""The small requests that probing is made of."""

from typing import Any

import orjson

from gateway.backends.documents import parse_leniently
from gateway.backends.failures import openai_failure
from gateway.core.errors import ReplicaError
from gateway.core.http import Endpoint, HttpRequest, HttpResponse, Transport, fetch
from gateway.core.parameters import Json

ABSENT = (404, 405, 501)


class Asker:
    def __init__(self, transport: Transport, endpoint: Endpoint, timeout: float) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._timeout = timeout

    async def send(self, path: str, body: Json | None = None) -> HttpResponse:
        request = HttpRequest("GET", path)
        if body is not None:
            request = HttpRequest("POST", path, orjson.dumps(body))
        return await fetch(self._transport, self._endpoint, request, self._timeout)

    async def require(self, path: str) -> Any:
        """The JSON at a path, or None if the server has no such thing. Its failure is raised."""
        response = await self.send(path)
        if response.status >= 500 and response.status not in ABSENT:
            raise _failure(response)
        if response.status in (401, 403, 429):
            raise _failure(response)
        return _json(response)

    async def optional(self, path: str, body: Json | None = None) -> Any:
        """The JSON at a path, or None for any other answer."""
        return _json(await self.send(path, body))


def _failure(response: HttpResponse) -> ReplicaError:
    error = openai_failure(response.status, bytes(response.body))
    return error if isinstance(error, ReplicaError) else ReplicaError(error.message)


def _json(response: HttpResponse) -> Any:
    try:
        return parse_leniently(bytes(response.body)) if response.status == 200 else None
    except ReplicaError:
        return None
