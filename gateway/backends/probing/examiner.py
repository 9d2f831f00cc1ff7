"""Evidence of a replica's load and progress: its own metrics, or a one-token generation."""

import math
from collections.abc import Awaitable, Callable, Iterator
from urllib.parse import quote, urlsplit

import orjson

from gateway.backends.documents import AnswerReader
from gateway.backends.failures import ABSENT
from gateway.backends.probing.asking import Asker
from gateway.core.backend import Backend, BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.engines import EngineMetrics, MetricNames
from gateway.core.errors import InvalidRequest, ReplicaError, ReplicaTimeout
from gateway.core.http import Endpoint, HttpRequest, ReplicaDeadline, Transport, fetch
from gateway.core.parameters import Json

# After these statuses it is no use to ask again.
_NOT_SERVED = (*ABSENT, 400, 401, 403)


class MetricsReader:
    """Finds the page that has one replica's metrics, and remembers if there is none."""

    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._useless: set[str] = set()

    def forget(self) -> None:
        """The replica may have restarted with other flags."""
        self._useless.clear()

    async def read(self, capabilities: Capabilities) -> EngineMetrics | None:
        names = capabilities.traits.metrics
        if names is None or capabilities.asleep:  # Asking would wake it.
            return None
        for page in names.pages:
            if page in self._useless:
                continue
            response = await self._asker.send(page.format(model=quote(capabilities.model, safe="")))
            if response.status == 200:
                # Some engines list no series before their first request, so this page stays.
                return parse_metrics(bytes(response.body), names, capabilities.model)
            if response.status not in _NOT_SERVED:
                raise ReplicaError(f"The replica's metrics page has the status {response.status}.")
            self._useless.add(page)
        return None


def metrics_endpoint(endpoint: Endpoint, port: int | None) -> Endpoint:
    """Where a replica serves its metrics. A port of their own is not sent the replica's secrets."""
    if port is None:
        return endpoint
    url = urlsplit(endpoint.url)
    host = url.netloc.rpartition(":")[0] if url.port else url.netloc
    return Endpoint(f"{url.scheme}://{host}:{port}", endpoint.address, (), endpoint.connect_timeout)


def parse_metrics(page: bytes, names: MetricNames, model: str) -> EngineMetrics | None:
    """The figures on a page, or None if it has none of them.

    A page is mostly histograms, so this searches for the few series instead of parsing them all.
    """
    page = b"\n" + page
    progress = [_total(page, name, model) for name in names.progress]
    counted = [count for count in progress if count is not None]
    metrics = EngineMetrics(
        waiting=_total(page, names.waiting, model),
        running=_total(page, names.running, model),
        progress=sum(counted) if counted else None,
        cache_tokens=_cache_tokens(page, names, model),
    )
    return None if metrics == EngineMetrics() else metrics


def _total(page: bytes, series: str | None, model: str) -> float | None:
    """The sum over ranks. Where a server has several models, only this model's samples count."""
    samples = list(_samples(page, series)) if series else []
    own = [sample for sample in samples if f'"{model}"'.encode() in sample[0]]
    return sum(value for _, value in own or samples) if samples else None


def _cache_tokens(page: bytes, names: MetricNames, model: str) -> float | None:
    if not names.cache_labels:
        return _total(page, names.cache_tokens, model)
    sizes = [
        math.prod(_label(labels, name) for name in names.cache_labels)
        for labels, _ in _samples(page, names.cache_tokens or "")
    ]
    return sum(sizes) or None


def _label(labels: bytes, name: str) -> int:
    value = (b"," + labels[1:]).partition(f',{name}="'.encode())[2].partition(b'"')[0]
    return int(value) if value.isdigit() and len(value) < 16 else 0


def _samples(page: bytes, series: str) -> Iterator[tuple[bytes, float]]:
    """The labels and the value of each sample of `name`, or of `name{label="value"}`."""
    name, _, wanted = series.encode().rstrip(b"}").partition(b"{")
    end = 0
    while (start := page.find(b"\n" + name, end)) >= 0:
        start += 1 + len(name)
        end = page.find(b"\n", start)
        end = len(page) if end < 0 else end
        line = page[start:end]
        labels, _, rest = line.rpartition(b"}")
        if line[:1] not in (b"{", b" ") or wanted not in labels:
            continue
        try:
            value = float(rest.split()[0])
        except (ValueError, IndexError):
            continue
        if 0 <= value < math.inf:
            yield labels, value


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

    async def read_progress(self, capabilities: Capabilities) -> float | None:
        metrics = await self._read_metrics(capabilities)
        return metrics.progress if metrics else None

    async def send_canary(self, capabilities: Capabilities, timeout: float) -> None:
        if backend := self._find_backend(capabilities, "chat"):
            try:
                return await self._generate(backend, timeout)
            except InvalidRequest:
                pass  # A server of embeddings may have the routes for text, and refuse them.
        return await self._embed(capabilities, timeout)

    async def _generate(self, backend: Backend, timeout: float) -> None:
        api = "chat" if backend.kind == "chat" else "completions"
        outgoing = BackendRequest({**_PROMPTS[backend.kind], "max_tokens": 1}, api, stream=False)
        backend.screen(outgoing)
        encoded = backend.encode(outgoing)
        encoded.request.headers += _HEADERS
        reader = AnswerReader(backend, encoded, _MAX_EVENT, lambda events: None)
        try:
            async with ReplicaDeadline(timeout):
                await self._transport.send(self._endpoint, encoded.request, reader)
        except TimeoutError:
            raise ReplicaTimeout(f"The replica made no token within {timeout:g} s.") from None
        reader.on_end()

    async def _embed(self, capabilities: Capabilities, timeout: float) -> None:
        pooling = capabilities.traits.pooling
        if pooling and (path := pooling.paths.get("embed")):
            body = orjson.dumps({"model": capabilities.model, "input": "Hi"})
            request = HttpRequest("POST", capabilities.path(path), body, headers=_HEADERS)
            if (await fetch(self._transport, self._endpoint, request, timeout)).status == 200:
                return
        raise ReplicaError("The replica takes no canary.")
