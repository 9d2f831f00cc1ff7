"""The way of a text request: access, the cache, a generation, and then the fallback models."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gateway.access import Caller
from gateway.cache import CacheControl
from gateway.core.errors import GatewayError, RateLimited, ReplicaError, Unavailable
from gateway.core.events import Sink
from gateway.core.record import Record
from gateway.core.requests import TextRequest
from gateway.fronts.limits import check_limits
from gateway.generation.generation import Generation
from gateway.generation.model import Model
from gateway.generation.settings import apply_settings
from gateway.generation.sharing import depends_on_api
from gateway.runtime import Runtime

POOL_FAILURES = (ReplicaError, Unavailable, RateLimited)


async def admit(
    runtime: Runtime, caller: Caller, name: str, record: Record
) -> tuple[Model, str | None]:
    """The first step of every request for a model."""
    model, adapter = await runtime.find(name, caller)
    record.model = model.name
    if caller.limited:
        await caller.admit()
    return model, adapter


async def answer(
    runtime: Runtime,
    caller: Caller,
    request: TextRequest,
    control: CacheControl,
    record: Record,
    sink: Sink,
) -> None:
    """Write the whole answer to `sink`, or raise."""
    check_limits(request, runtime.config.limits)
    model, adapter = await admit(runtime, caller, request.model, record)
    settled = apply_settings(request, model.config)
    record.dropped = settled.dropped
    order = _Order(runtime, model, adapter, request, settled)
    if not model.usable:
        try:
            await model.until_usable()
        except Unavailable as error:
            return await order.produce_by_fallback(error, record, sink)
    if key := cache_key(model, settled, caller):
        return await model.cache.serve(key, record, sink, order.produce, control)
    return await order.produce(record, sink)


def cache_key(model: Model, settled: TextRequest, caller: Caller) -> str | None:
    return model.cache.key(settled, caller.name, model.served_name(), depends_on_api(settled))


def fallbacks_of(model: Model, adapter: str | None) -> Sequence[str]:
    # Another model would answer without the adapter.
    return () if adapter else model.config.fallback


async def fall_back(
    error: GatewayError,
    names: Sequence[str],
    record: Record,
    ask: Callable[[str, Sequence[str]], Awaitable[None]],
    has_written: Callable[[], bool],
) -> None:
    """`ask` gets each name, and those after it, until one has written to the client.

    If none answers, the client hears `error`: why its own model did not.
    """
    own = record.backend, record.dropped
    for tried, name in enumerate(names, start=1):
        record.fallback, record.unstorable = name, "fallback"
        try:
            return await ask(name, names[tried:])
        except GatewayError:
            if has_written():
                raise
    record.fallback = ""
    record.backend, record.dropped = own
    raise error


@dataclass(slots=True)
class _Order:
    runtime: Runtime
    model: Model
    adapter: str | None
    request: TextRequest
    settled: TextRequest  # With the model's settings applied.

    async def produce(self, record: Record, sink: Sink) -> None:
        generation = Generation(self.model, self.settled, self.adapter, record, sink)
        try:
            await generation.run(self._any_healthy(fallbacks_of(self.model, self.adapter)))
        except POOL_FAILURES as error:
            if generation.has_written:
                raise
            await self.produce_by_fallback(error, record, sink)

    async def produce_by_fallback(self, error: GatewayError, record: Record, sink: Sink) -> None:
        begun: list[Generation] = []

        async def generate(name: str, later: Sequence[str]) -> None:
            model = self.runtime.models[name]
            request = apply_settings(self.request, model.config)
            record.dropped = request.dropped
            begun.append(generation := Generation(model, request, None, record, sink))
            await model.until_usable()
            await generation.run(self._any_healthy(later))

        names = fallbacks_of(self.model, self.adapter)
        await fall_back(error, names, record, generate, lambda: any(g.has_written for g in begun))

    def _any_healthy(self, names: Sequence[str]) -> Callable[[], bool] | None:
        if not names:
            return None
        models = [self.runtime.models[name] for name in names]
        return lambda: any(model.files and model.pool.has_healthy for model in models)
