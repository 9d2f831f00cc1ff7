"""The phases of a request: resolve, admit, settings, cache, execute or fall back, and account."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from gateway.access import Caller, Reservation
from gateway.config.models import ModelConfig
from gateway.core.access_log import AccessLog
from gateway.core.concurrency import is_heavy, off_loop_if_heavy
from gateway.core.errors import GatewayError, RateLimited, ReplicaError, Unavailable
from gateway.core.events import Usage
from gateway.core.large_json import digest, keep_in_slices
from gateway.core.parameters import Json
from gateway.core.stats import GenerationStats
from gateway.models.catalog import Target
from gateway.pipeline.fields import MODEL_FIELDS, remove_doubles
from gateway.runtime import Runtime
from gateway.upstream.context import RequestContext

Execute = Callable[[GenerationStats], Awaitable[None]]

# After these, another model may do better.
_POOL_FAILURES = (ReplicaError, Unavailable, RateLimited)


class Operation(ABC):
    """One request, of one kind. The lifecycle asks it for all that its kind decides."""

    __slots__ = ("fields", "model")

    falls_back = False  # Whether another model's answer will do.
    guarded = MODEL_FIELDS  # The fields that the gateway checks or sets.

    def __init__(self, model: str, fields: Json) -> None:
        self.model = model  # The name that the client asked for.
        self.fields = fields  # As the client sent them.

    @property
    def committed(self) -> bool:
        """Whether the client has had a part of the answer."""
        return False

    def conversation(self) -> bytes:
        """A digest of what all requests of one conversation have in common."""
        return digest(self.fields)

    def screen(self, config: ModelConfig) -> tuple[str, ...]:
        """Take out what could override a guarded field, and name it. May refuse the request."""
        return remove_doubles(self.fields, self.guarded, config)

    @abstractmethod
    def expected_tokens(self, config: ModelConfig) -> int:
        """An estimate of what it will cost, to reserve on admission."""

    @abstractmethod
    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        """Apply this model's settings, in place of any other's. Returns the fields left out."""

    def through_cache(
        self, context: RequestContext, log: AccessLog, execute: Execute
    ) -> Awaitable[None]:
        """Answer from the cache, and `execute` for what it lacks. By default it holds nothing."""
        return execute(log.start_generation())

    @abstractmethod
    def execute(self, context: RequestContext, stats: GenerationStats) -> Awaitable[None]:
        """Have the target's replicas answer. Sets `stats.usage` if the tokens were counted."""

    @abstractmethod
    def used_tokens(self) -> Usage | None:
        """An estimate of what replicas have done so far, for when nobody counted."""


class Lifecycle:
    """One request's way through the phases. `run` has their order."""

    __slots__ = ("_log", "_operation", "_reservation", "_runtime", "_unsettled", "context")

    def __init__(self, runtime: Runtime, operation: Operation, log: AccessLog) -> None:
        self._runtime = runtime
        self._operation = operation
        self._log = log
        self._reservation: Reservation | None = None

    async def run(self, caller: Caller) -> None:
        """Return once the answer is whole, or raise `GatewayError`."""
        if is_heavy():
            await off_loop_if_heavy(partial(keep_in_slices, self._operation.fields))
        await self.resolve(caller)
        # A heavy request is measured now, off the loop, so that accounting for it is quick.
        if caller.limited or is_heavy():
            await self._admit(caller)
        try:
            await self.apply_settings()
            model = self.context.target.model
            if not model.usable:
                with contextlib.suppress(Unavailable):  # `_execute` meets it again, and falls back.
                    await model.until_usable()
            if model.files:
                await self._operation.through_cache(self.context, self._log, self._execute)
            else:
                await self._execute(self._log.start_generation())
        finally:
            if self._reservation:
                self._reservation.settle(0)  # No replica worked for it.

    async def resolve(self, caller: Caller) -> None:
        """Find the model and adapter from every way of naming them, and check the key's rights."""
        catalog, operation, log = self._runtime.catalog, self._operation, self._log
        target = await catalog.find(operation.model, caller, operation.conversation)
        log.model = target.model.name
        if is_heavy():
            doubles = await off_loop_if_heavy(partial(operation.screen, target.model.config))
        else:
            doubles = operation.screen(target.model.config)
        if doubles:
            log.note_dropped(doubles)
        target = catalog.narrow(target, caller, operation.fields)
        if target.fallbacks and not operation.falls_back:
            target = replace(target, fallbacks=())
        self.context = RequestContext(log.id, log.traceparent, caller, target)

    async def _admit(self, caller: Caller) -> None:
        """Count the request against the key's limits, and reserve what it is expected to cost."""
        config = self.context.target.model.config
        expected = await off_loop_if_heavy(partial(self._operation.expected_tokens, config))
        self._reservation = await caller.admit(expected)

    async def apply_settings(self) -> None:
        """Apply the model's `defaults`, `drop_params` and the like."""
        self._unsettled = self._log.dropped
        if dropped := await self._operation.apply_settings(self.context.target):
            self._log.note_dropped(dropped)

    async def _execute(self, stats: GenerationStats) -> None:
        """Have the model answer, or else a fallback model; and account for it, however it ends."""
        # A shared generation outlives the request that started it, so it takes over the bill.
        reservation, self._reservation = self._reservation, None
        model, metrics = self.context.target.model, self._runtime.state.metrics
        metrics.generation_started(stats)
        failed = False
        try:
            if not model.usable:
                await model.until_usable()
            await self._operation.execute(self.context, stats)
        except GatewayError as error:
            failed = True
            if self._operation.committed or not isinstance(error, _POOL_FAILURES):
                raise
            if not await self._fall_back(stats):
                raise  # The client hears why its own model did not answer.
        finally:
            tokens = self._account(stats, failed and not stats.fallback)
            metrics.generation_ended(stats)
            if reservation:
                reservation.settle(tokens)

    async def _fall_back(self, stats: GenerationStats) -> bool:
        """Ask each fallback model in turn. False if none answers."""
        operation, log = self._operation, self._log
        own = stats.backend, stats.dropped, log.dropped
        for target in self.context.target.fallback_targets():
            stats.fallback, stats.unstorable = target.name, "fallback"
            try:
                log.dropped, stats.dropped = self._unsettled, await operation.apply_settings(target)
                await target.model.until_usable()
                await operation.execute(replace(self.context, target=target), stats)
            except GatewayError:
                if operation.committed:
                    raise
            else:
                return True
        stats.fallback = ""
        stats.backend, stats.dropped, log.dropped = own
        return False

    def _account(self, stats: GenerationStats, failed: bool) -> int:
        """The one rule for charging: the tokens that the answering model's replicas worked on.

        Where nobody counted them they are estimated, or leaving early would get round a limit.
        A request that failed before any output costs nothing.
        """
        if stats.usage is None:
            model = stats.fallback or stats.model
            attempts = (attempt for attempt in stats.attempts if attempt.model == model)
            if any(attempt.produced or not (failed or attempt.error) for attempt in attempts):
                stats.usage = self._operation.used_tokens()
                stats.estimated = stats.usage is not None
        return stats.usage.prompt_tokens + stats.usage.completion_tokens if stats.usage else 0
