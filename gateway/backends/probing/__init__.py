"""Finds out what a replica speaks and holds, and whether it is well. It changes nothing there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gateway.backends.documents import WRONG_SHAPE
from gateway.backends.probing import openai, triton
from gateway.backends.probing.asking import Asker, Wanted
from gateway.backends.probing.examiner import MetricsReader, metrics_endpoint
from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.core.capabilities import Capabilities
from gateway.core.engines import ENGINES, EngineMetrics
from gateway.core.errors import KeyRefused, ReplicaError
from gateway.core.http import Endpoint, Transport


class ReplicaProber:
    """Probes one replica, in whichever family of APIs it speaks. See `Prober` for the methods."""

    def __init__(
        self,
        transport: Transport,
        name: str,
        model: ModelConfig,
        endpoint: Endpoint,
        replica: ReplicaConfig,
    ) -> None:
        self._asker = Asker(transport, endpoint, model.health.timeout)
        metrics_at = metrics_endpoint(endpoint, replica.metrics_port)
        self._metrics = MetricsReader(Asker(transport, metrics_at, model.health.timeout))
        given_name = replica.model or model.model
        api, engine = replica.api or model.api, replica.engine or model.engine
        self._wanted = Wanted(api, engine, given_name or name, name_is_set=bool(given_name))

    async def identify(self) -> Capabilities:
        self._metrics.forget()
        asker, wanted = self._asker, self._wanted
        asker.refusal = None
        is_triton = wanted.api in ("triton", "kserve") or (
            wanted.api == "auto"
            and wanted.engine != "auto"
            and ENGINES[wanted.engine].protocol == "triton"
        )
        with _odd_answers():
            listing = None if is_triton else await openai.find_listing(asker)
            may_be_triton = is_triton or (listing is None and wanted.api == "auto")
            if may_be_triton and (found := await self._identify_triton(is_triton)):
                return found
            if is_triton:
                raise openai.unrecognised()
            listing = listing or await openai.describe_unlisted(asker)
            return await openai.identify(asker, listing, wanted)

    async def check(self, known: Capabilities) -> Capabilities:
        self._asker.refusal = None
        if known.match == "only_model":
            # It goes on answering when the server gets a second model.
            self._wanted = replace(self._wanted, stand_in=known.listed_as)
        with _odd_answers():
            if known.traits.protocol == "triton":
                found = known if await triton.check(self._asker, known) else None
            else:
                found = await openai.check(self._asker, known, self._wanted)
        found = found or await self.identify()
        return known if found == known else found

    async def read_metrics(self, capabilities: Capabilities) -> EngineMetrics | None:
        return await self._metrics.read(capabilities)

    async def _identify_triton(self, is_triton: bool) -> Capabilities | None:
        asker, wanted = self._asker, self._wanted
        try:
            found = await triton.identify(asker, wanted)
        except KeyRefused:
            if is_triton:
                raise
            return None
        if found is None or found.metadata is None:
            return found
        is_named = found.model == wanted.name
        return replace(found, match="name" if is_named else "only_model", listed_as=found.model)


async def held_models(transport: Transport, endpoint: Endpoint, timeout: float) -> list[str]:
    """The names of the models on a server, loaded or not, without their adapters. It loads none."""
    asker = Asker(transport, endpoint, timeout)
    with _odd_answers():
        listing = await openai.find_listing(asker)
        if listing is None and (names := await triton.list_models(asker)) is not None:
            return names
        if listing := listing or await openai.describe_unlisted(asker):
            return [entry["id"] for entry in listing.models]
    raise asker.refusal or openai.unrecognised()


@contextmanager
def _odd_answers() -> Iterator[None]:
    try:
        yield
    except WRONG_SHAPE as error:
        raise ReplicaError(f"The server describes itself in an unknown way ({error!r}).") from None
