"""Finds out what a replica speaks and holds, and whether it is well. It never generates."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.backends.documents import WRONG_SHAPE
from gateway.backends.probing import openai, triton
from gateway.backends.probing.asking import Asker
from gateway.backends.probing.metrics import MetricsReader
from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.core.capabilities import Capabilities
from gateway.core.engines import ENGINES, EngineMetrics
from gateway.core.errors import ReplicaError
from gateway.core.http import Endpoint, Transport

_UNRECOGNISED = "The server lists no models, in OpenAI's API or in Triton's."


class ReplicaProber:
    def __init__(
        self,
        transport: Transport,
        name: str,
        model: ModelConfig,
        endpoint: Endpoint,
        replica: ReplicaConfig,
    ) -> None:
        self._asker = Asker(transport, endpoint, model.health.timeout)
        self._metrics = MetricsReader(self._asker)
        self._api = replica.api or model.api
        self._engine = replica.engine or model.engine
        self._name = replica.model or model.model or name
        self._name_is_set = bool(replica.model or model.model)

    async def identify(self) -> Capabilities:
        self._metrics.forget()
        asker = self._asker
        settings = (self._api, self._engine, self._name, self._name_is_set)
        is_triton = self._api in ("triton", "kserve") or (
            self._api == "auto"
            and self._engine != "auto"
            and ENGINES[self._engine].protocol == "triton"
        )
        with _odd_answers():
            listing = None if is_triton else await openai.list_models(asker)
            if listing is not None or not (is_triton or self._api == "auto"):
                return await openai.identify(asker, listing or [], *settings)
            if found := await triton.identify(asker, *settings):
                return found
            if not is_triton and (found := await openai.identify(asker, [], *settings)).apis:
                return found
        raise ReplicaError(f"{_UNRECOGNISED} Check the URL, and `api`, `engine` and `model`.")

    async def check(self, known: Capabilities) -> Capabilities:
        if known.traits.protocol == "triton":
            with _odd_answers():
                is_current = await triton.check(self._asker, known)
            return known if is_current else await self.identify()
        with _odd_answers():
            await openai.check_health(self._asker, known.engine)
            listing = await openai.list_models(self._asker)
            if not listing:
                return known
            if self._engine == "auto" and openai.recognise(listing) != known.engine:
                return await self.identify()
            found = openai.with_listing(known, listing, self._name, self._name_is_set)
        return known if found == known else found

    async def read_metrics(self, known: Capabilities) -> EngineMetrics | None:
        return await self._metrics.read(known)


async def held_models(transport: Transport, endpoint: Endpoint, timeout: float) -> list[str]:
    """The names of the models on a server, without their adapters."""
    asker = Asker(transport, endpoint, timeout)
    with _odd_answers():
        if (listing := await openai.list_models(asker)) is not None:
            return [entry["id"] for entry in listing if not entry.get("parent")]
        if (names := await triton.list_models(asker)) is not None:
            return names
    raise ReplicaError(_UNRECOGNISED)


@contextmanager
def _odd_answers() -> Iterator[None]:
    try:
        yield
    except WRONG_SHAPE as error:
        raise ReplicaError(f"The server describes itself in an unknown way ({error!r}).") from None
