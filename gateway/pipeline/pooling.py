"""Requests for embeddings, classes and scores: what the cache lacks goes out in batches."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

from gateway.backends.pooling import EncoderFiles, pooling_backend
from gateway.cache import CacheControl
from gateway.cache.model import InputKey
from gateway.cache.results import pack, result_keys, unpack
from gateway.config.models import ModelConfig
from gateway.core.access_log import AccessLog
from gateway.core.capabilities import Capabilities
from gateway.core.concurrency import (
    all_or_first_error,
    is_heavy,
    off_loop_if_large,
)
from gateway.core.errors import GatewayError, InvalidRequest, ReplicaError
from gateway.core.events import Usage
from gateway.core.http import HttpRequest, HttpResponse
from gateway.core.parameters import KNOWN, Json
from gateway.core.pooling import PoolingBackend, PoolingPlan, PoolingRequest, Result, Results, Task
from gateway.core.stats import GenerationStats
from gateway.fronts import pooling
from gateway.models.catalog import Target
from gateway.models.tokenizer import Tokenizer
from gateway.pipeline.fields import POOLING_FIELDS, apply_settings, estimate_tokens
from gateway.pipeline.lifecycle import Execute, Operation
from gateway.upstream.attempt import Attempt
from gateway.upstream.context import RequestContext
from gateway.upstream.planned import PlannedTask, Plans, RouteAbsent

# One at work and one on its way keep a replica busy, and leave the queue to other requests.
_BATCHES_A_REPLICA = 2
# Short inputs are many to the kilobyte, and each has a cost of its own.
_BYTES_AN_INPUT = 200
_FOR_GENERATING = KNOWN - {
    "truncate_prompt_tokens",
    "add_special_tokens",
    "priority",
    "cache_salt",
    "user",
}
# The defaults that only some tasks take.
_TASKS_OF = {
    "dimensions": ("embed", "pooling"),
    "encoding_format": ("embed", "pooling"),
    "top_n": ("rerank",),
}


class PoolingOperation(Operation):
    """A pooling task on some inputs.

    It never falls back: another model's vectors, labels or scores would pass for this one's.
    """

    guarded = POOLING_FIELDS

    request: PoolingRequest

    def __init__(
        self, task: Task, model: str, fields: Json, size: int, control: CacheControl
    ) -> None:
        super().__init__(model, fields)
        self.work = self._size = size  # `work` tells whether a step is worth a thread.
        self._task = task
        self._control = control
        self._results: dict[int, Result] = {}  # By the position of their input.
        self._keys: list[InputKey] = []
        self._backends: Plans[PoolingBackend] | None = None

    @cached_property
    def _estimate(self) -> int:
        return estimate_tokens(self._size, _media(self.fields))

    def expected_tokens(self, config: ModelConfig) -> int:
        return self._estimate

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        model = target.model
        fields, dropped = apply_settings(self.fields, model.config, self._suits)
        decode = partial(pooling.decode, self._task, self.model, fields, model.limits)
        self.request, self._presentation = await off_loop_if_large(self._size, decode)
        self.work += _BYTES_AN_INPUT * len(self.request.inputs)
        return dropped

    async def through_cache(
        self, context: RequestContext, log: AccessLog, execute: Execute
    ) -> None:
        try:
            if self._control.store:
                await self._look_up(context, log)
            if len(self._results) < len(self.request.inputs):
                await execute(log.start_generation())
            elif usable := self._usable_backends(context.target):
                log.note_dropped(usable[0].dropped)
        finally:
            log.usage = _usage(self._results.values())

    async def execute(self, context: RequestContext, stats: GenerationStats) -> None:
        model = context.target.model
        missing = [n for n in range(len(self.request.inputs)) if n not in self._results]
        usable = self._usable_backends(context.target)
        size = min((backend.batch_size for backend in usable), default=len(missing))
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        at_once = min(_BATCHES_A_REPLICA, model.config.max_concurrency or _BATCHES_A_REPLICA)
        workers = min(at_once * len(usable), len(batches))
        work = partial(self._work_through, iter(batches), context, stats)
        try:
            await (all_or_first_error([work() for _ in range(workers)]) if workers > 1 else work())
        except GatewayError:
            stats.usage = _usage(self._results[n] for n in missing if n in self._results)
            raise
        stats.usage = _usage(self._results[n] for n in missing)
        if self._keys and self.request.has_pairs:
            model.cache.put(self._keys[0], pack([self._results[n] for n in missing]))

    def used_tokens(self) -> Usage:
        return Usage(self._estimate, 0)

    async def answer(self) -> bytes:
        """The encoded answer, once the lifecycle has ended."""
        results = [self._results[position] for position in range(len(self.request.inputs))]
        sizes = [len(result.vector or ()) for result in results]
        if len(set(sizes)) > 1:
            raise ReplicaError(
                f"The embeddings differ in size ({min(sizes)} and {max(sizes)}). The replicas hold "
                "different models, or the model has changed and needs a new `revision`."
            )
        encode = partial(pooling.encode, self.request, self._presentation, results)
        return await off_loop_if_large(self.work + sum(sizes), encode)

    def backends(self, target: Target) -> Plans[PoolingBackend]:
        """The way to each kind of replica."""
        if self._backends is None:
            model, request = target.model, self.request
            files, tokenizer = model.files, model.tokenizer
            encoder = EncoderFiles(
                tokenizer.encode_inputs if tokenizer else None,
                files.config if files else {},
                files.pooling if files else {},
                model.context_length(()),
            )
            self._backends = Plans(
                lambda capabilities: pooling_backend(
                    request, capabilities, target.adapter, model.config, encoder
                )
            )
        return self._backends

    def _suits(self, name: str, fields: Json) -> bool:
        return name not in _FOR_GENERATING and self._task in _TASKS_OF.get(name, (self._task,))

    async def _look_up(self, context: RequestContext, log: AccessLog) -> None:
        model = context.target.model
        request = replace(self.request, model=context.target.name)  # An alias shares the entries.
        make = partial(result_keys, model.cache, request, context.caller.name, model.served_name())
        self._keys = keys = await off_loop_if_large(self.work, make)
        if not keys:
            return
        values = await model.cache.get_many(keys, self._control)

        def read() -> dict[int, Result]:
            stored = ((start, unpack(value)) for start, value in enumerate(values) if value)
            return {start + n: r for start, results in stored for n, r in enumerate(results)}

        self._results = await off_loop_if_large(self.work, read)
        log.cached_tokens = sum(result.tokens or 0 for result in self._results.values())
        if len(self._results) == len(request.inputs):
            log.cache = "hit"
        elif any(key.lookup and key.lookup.answered for key in keys):
            log.cache = "miss"

    async def _work_through(
        self, queue: Iterator[list[int]], context: RequestContext, stats: GenerationStats
    ) -> None:
        for positions in queue:
            results = await _Batch(self, positions, context, stats).results()
            self._results.update(zip(positions, results, strict=True))
            # At once, so that a client who retries after a failure sends only the rest.
            if self._keys and not self.request.has_pairs:
                for position, result in zip(positions, results, strict=True):
                    context.target.model.cache.put(self._keys[position], pack([result]))

    def _usable_backends(self, target: Target) -> list[PoolingBackend]:
        """One for each replica that can serve the request."""
        backends = map(self.backends(target).get, target.model.capabilities())
        return [backend for backend in backends if not isinstance(backend, InvalidRequest)]


class _Batch(PlannedTask[tuple[PoolingBackend, PoolingPlan]]):
    """Some of a request's inputs, which go to one replica together."""

    def __init__(
        self,
        whole: PoolingOperation,
        positions: list[int],
        context: RequestContext,
        stats: GenerationStats,
    ) -> None:
        inputs = [whole.request.inputs[position] for position in positions]
        self._request = request = replace(whole.request, inputs=inputs, positions=positions)
        self._size = (
            whole.work if request.form != "text" or is_heavy() else sum(map(_length, inputs))
        )
        self._results = Results([])

        def plan(capabilities: Capabilities) -> tuple[PoolingBackend, PoolingPlan]:
            backend = whole.backends(context.target).get(capabilities)
            if isinstance(backend, InvalidRequest):
                raise backend
            return backend, backend.plan(request)

        super().__init__(context, stats, Plans(plan))

    async def results(self) -> list[Result]:
        # Tokenising comes first, so that `accepts` is quick while balancing.
        kinds = self.context.target.model.capabilities()
        await off_loop_if_large(
            self._size, lambda: [self.plans.get(capabilities) for capabilities in kinds]
        )
        await self.perform()
        if any(result.tokens is None for result in self._results.each):
            await off_loop_if_large(self._size, self._count_tokens)
        return self._results.each

    async def carry_out(self, attempt: Attempt, plan: tuple[PoolingBackend, PoolingPlan]) -> None:
        backend, steps = plan
        self.stats.note_dropped(backend.dropped)
        responses = [await self._send(attempt, request, *plan) for request in steps.requests]
        # Numbers are read far faster than text is tokenised.
        size = sum(len(response.body) for response in responses) // 8
        self._results = await off_loop_if_large(size, lambda: steps.decode(responses))

    async def _send(
        self, attempt: Attempt, request: HttpRequest, backend: PoolingBackend, plan: PoolingPlan
    ) -> HttpResponse:
        """Try the plan's other path if the usual one is absent, and remember which it was."""
        capabilities = attempt.lease.replica.capabilities
        if capabilities and plan.other_path:
            first, second = request, replace(request, path=plan.other_path)
            if request.path in capabilities.absent:
                first, second = second, first
            try:
                return await self.ask(attempt, first, backend.failure)
            except RouteAbsent:
                capabilities.absent.add(first.path)
                capabilities.absent.discard(second.path)
                request = second
        return await self.ask(attempt, request, backend.failure)

    def _count_tokens(self) -> None:
        """Servers report one total. Each input gets its share, to be told again from the cache."""
        request, total = self._request, self._results.tokens
        tokenizer = self.context.target.model.tokenizer
        if total is not None and (request.has_pairs or len(request.inputs) == 1):
            counts = [total] + [0] * (len(request.inputs) - 1)  # They are cached together.
        elif request.form == "tokens" or (tokenizer and request.form == "text"):
            counts = _counted(request, tokenizer)
        elif total is not None:
            counts = [len(str(item).encode()) for item in request.inputs]
        else:
            return
        if total is not None:
            counts = _shares(total, counts)
        for result, count in zip(self._results.each, counts, strict=True):
            result.tokens = count


def _usage(results: Iterable[Result]) -> Usage | None:
    counts = [result.tokens for result in results if result.tokens is not None]
    return Usage(sum(counts), 0) if counts else None


def _media(value: object) -> list[str]:
    """The images and recordings among the inputs, which come as data URLs in many shapes."""
    if isinstance(value, str):
        return [value] if value.startswith("data:") else []
    if isinstance(value, list) and not (value and isinstance(value[0], int)):
        return [medium for item in value for medium in _media(item)]
    return _media(list(value.values())) if isinstance(value, dict) else []


def _length(item: Any) -> int:
    return len(item) if isinstance(item, str) else sum(map(len, item))


def _counted(request: PoolingRequest, tokenizer: Tokenizer | None) -> list[int]:
    if request.form == "tokens" or tokenizer is None:
        return [len(ids) for ids in request.inputs]
    if request.has_pairs:
        return [len(tokenizer.encode_inputs([pair], None)[0].ids) for pair in request.inputs]
    special = request.fields.get("add_special_tokens") is not False
    counts = [tokenizer.count(text, special) for text in request.inputs]
    kept = request.fields.get("truncate_prompt_tokens") or 0
    return [min(count, kept) for count in counts] if kept > 0 else counts


def _shares(total: int, weights: list[int]) -> list[int]:
    """Whole numbers in proportion to the weights, which add up to the total."""
    if not any(weights):
        weights = [1] * len(weights)
    whole = sum(weights)
    marks = (total * running // whole for running in accumulate(weights, initial=0))
    return [end - start for start, end in pairwise(marks)]
