"""A pooling request: what the cache lacks goes to the replicas, in batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from gateway.backends.pooling import EncoderFiles, pooling_backend
from gateway.cache import CacheControl
from gateway.cache.model import InputKey
from gateway.cache.results import pack, result_keys, unpack
from gateway.chat.tokenizer import Tokenizer
from gateway.core.capabilities import Capabilities
from gateway.core.errors import InvalidRequest, ReplicaError
from gateway.core.events import Usage
from gateway.core.pooling import PoolingBackend, PoolingPlan, PoolingRequest, Result, Results
from gateway.core.record import Record
from gateway.generation.concurrency import all_or_first_error, off_loop_if_large
from gateway.generation.errand import ByKind, Errand
from gateway.generation.model import Model
from gateway.routing.pool import Lease

# One at work and one on its way keep a replica busy, and leave the queue to other requests.
_BATCHES_A_REPLICA = 2
# Short inputs are many to the kilobyte, and each has a cost of its own.
_BYTES_AN_INPUT = 200


class Pooling:
    def __init__(
        self, model: Model, adapter: str | None, request: PoolingRequest, size: int, record: Record
    ) -> None:
        self.model, self.adapter, self.request, self.record = model, adapter, request, record
        self.size = size + _BYTES_AN_INPUT * len(request.inputs)
        files, tokenizer = model.files, model.tokenizer
        encoder = EncoderFiles(
            tokenizer.encode_inputs if tokenizer else None,
            files.config if files else {},
            files.pooling if files else {},
            model.context_length(()),
        )
        self.backends = ByKind(
            lambda known: pooling_backend(request, known, adapter, model.config, encoder)
        )
        self.results: dict[int, Result] = {}  # By the position of their input.
        self._cache = model.cache
        self._keys: list[InputKey] = []

    async def run(self, scope: str, control: CacheControl) -> list[Result]:
        """`scope` is the name of the caller's key."""
        positions = range(len(self.request.inputs))
        try:
            if control.store:
                await self._look_up(scope, control)
            if missing := [position for position in positions if position not in self.results]:
                await self._compute(missing)
            elif usable := self._usable_backends():
                self.record.note_dropped(usable[0].dropped)
        finally:
            counts = [r.tokens for r in self.results.values() if r.tokens is not None]
            self.record.usage = Usage(sum(counts), 0) if counts else None
        results = [self.results[position] for position in positions]
        if len(sizes := {len(result.vector or ()) for result in results}) > 1:
            raise ReplicaError(
                f"The embeddings differ in size ({min(sizes)} and {max(sizes)}). The replicas hold "
                "different models, or the model has changed and needs a new `revision`."
            )
        return results

    async def _look_up(self, scope: str, control: CacheControl) -> None:
        served = self.model.served_name()
        self._keys = keys = await off_loop_if_large(
            self.size, lambda: result_keys(self._cache, self.request, scope, served)
        )
        if not keys:
            return
        values = await self._cache.get_many(keys, control)

        def read() -> dict[int, Result]:
            stored = ((start, unpack(value)) for start, value in enumerate(values) if value)
            return {start + n: r for start, results in stored for n, r in enumerate(results)}

        self.results = await off_loop_if_large(self.size, read)
        self.record.cached_tokens = sum(result.tokens or 0 for result in self.results.values())
        if len(self.results) == len(self.request.inputs):
            self.record.cache = "hit"
        elif any(key.lookup and key.lookup.answered for key in keys):
            self.record.cache = "miss"

    async def _compute(self, missing: list[int]) -> None:
        usable = self._usable_backends()
        size = min((backend.batch_size for backend in usable), default=len(missing))
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        at_once = min(_BATCHES_A_REPLICA, self.model.config.max_concurrency or _BATCHES_A_REPLICA)
        workers, queue = min(at_once * len(usable), len(batches)), iter(batches)
        if workers > 1:
            await all_or_first_error([self._work_through(queue) for _ in range(workers)])
        else:
            await self._work_through(queue)
        if self._keys and self.request.has_pairs:
            self._cache.put(self._keys[0], pack([self.results[n] for n in missing]))

    async def _work_through(self, queue: Iterator[list[int]]) -> None:
        for positions in queue:
            results = await _Batch(self, positions).results()
            self.results.update(zip(positions, results, strict=True))
            # At once, so that a client who retries after a failure sends only the rest.
            if self._keys and not self.request.has_pairs:
                for position, result in zip(positions, results, strict=True):
                    self._cache.put(self._keys[position], pack([result]))

    def _usable_backends(self) -> list[PoolingBackend]:
        """One for each replica that can serve the request."""
        kinds = (replica.capabilities for replica in self.model.pool.replicas if replica.weight)
        backends = (self.backends.get(known) for known in kinds if known)
        return [backend for backend in backends if not isinstance(backend, InvalidRequest)]


class _Batch(Errand[tuple[PoolingBackend, PoolingPlan]]):
    def __init__(self, whole: Pooling, positions: list[int]) -> None:
        inputs = [whole.request.inputs[position] for position in positions]
        self._request = request = replace(whole.request, inputs=inputs, positions=positions)
        self._size = whole.size if request.form != "text" else sum(map(_length, inputs))
        self._results = Results([])

        def plan(known: Capabilities) -> tuple[PoolingBackend, PoolingPlan]:
            backend = whole.backends.get(known)
            if isinstance(backend, InvalidRequest):
                raise backend
            return backend, backend.plan(request)

        super().__init__(whole.model, whole.adapter, whole.record, ByKind(plan))

    async def results(self) -> list[Result]:
        # Tokenising comes first, so that `accepts` is quick while balancing.
        kinds = self.model.capabilities()
        await off_loop_if_large(self._size, lambda: [self._plans.get(known) for known in kinds])
        await self.perform()
        if any(result.tokens is None for result in self._results.each):
            await off_loop_if_large(self._size, self._count_tokens)
        return self._results.each

    async def carry_out(self, lease: Lease, plan: tuple[PoolingBackend, PoolingPlan]) -> None:
        backend, steps = plan
        self.record.note_dropped(backend.dropped)
        responses = [await self.ask(lease, request, backend.failure) for request in steps.requests]
        # Numbers are read far faster than text is tokenised.
        size = sum(len(response.body) for response in responses) // 8
        self._results = await off_loop_if_large(size, lambda: steps.decode(responses))

    def _count_tokens(self) -> None:
        """Servers report one total. Each input gets its share, to be told again from the cache."""
        request, total = self._request, self._results.tokens
        tokenizer = self.model.tokenizer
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
