"""Gets evidence that a replica's engine works, where its health route would say so anyway."""

from collections.abc import Awaitable, Callable

import orjson

from gateway.backends.framing import AnswerReader
from gateway.core.backend import Backend, BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.engines import EngineMetrics
from gateway.core.errors import InvalidRequest, ReplicaError, ReplicaTimeout
from gateway.core.http import Endpoint, HttpRequest, ReplicaDeadline, Transport, fetch
from gateway.core.parameters import Json

# By this an operator can tell canaries from clients' requests in a replica's log.
_HEADERS = (("x-request-id", "gateway-canary"),)
_PROMPTS: dict[str, Json] = {
    "chat": {"messages": [{"role": "user", "content": "Hi"}]},
    "completion": {"prompt": "Hi"},
}
_MAX_EVENT = 2**20


class ReplicaExaminer:
    """One replica's progress counters and canaries. See `Examiner` for the methods."""

    def __init__(
        self,
        transport: Transport,
        find_backend: Callable[[Capabilities, str], Backend | None],
        endpoint: Endpoint,
        read_metrics: Callable[[Capabilities], Awaitable[EngineMetrics | None]],
    ) -> None:
        self._transport = transport
        self._find_backend = find_backend
        self._endpoint = endpoint
        self._read_metrics = read_metrics

    async def read_progress(self, known: Capabilities) -> float | None:
        metrics = await self._read_metrics(known)
        return metrics.progress if metrics else None

    async def send_canary(self, known: Capabilities, timeout: float) -> None:
        if backend := self._find_backend(known, "chat"):
            try:
                return await self._generate(backend, timeout)
            except InvalidRequest:
                pass  # A server of embeddings may have the routes for text, and refuse them.
        return await self._embed(known, timeout)

    async def _generate(self, backend: Backend, timeout: float) -> None:
        api = "chat" if backend.kind == "chat" else "completions"
        job = BackendRequest({**_PROMPTS[backend.kind], "max_tokens": 1}, api, stream=False)
        backend.screen(job)
        encoded = backend.encode(job)
        encoded.request.headers += _HEADERS
        reader = AnswerReader(backend, encoded, _MAX_EVENT, lambda events: None)
        try:
            async with ReplicaDeadline(timeout):
                await self._transport.send(self._endpoint, encoded.request, reader)
        except TimeoutError:
            raise ReplicaTimeout(f"The replica made no token within {timeout:g} s.") from None
        reader.on_end()

    async def _embed(self, known: Capabilities, timeout: float) -> None:
        pooling = known.traits.pooling
        if pooling and (path := pooling.paths.get("embed")):
            body = orjson.dumps({"model": known.model, "input": "Hi"})
            request = HttpRequest("POST", known.path(path), body, headers=_HEADERS)
            if (await fetch(self._transport, self._endpoint, request, timeout)).status == 200:
                return
        raise ReplicaError("The replica takes no canary.")
