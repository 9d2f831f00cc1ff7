"""One model's answer to one request: fanned out where need be, and resumed where it breaks."""

from collections.abc import Callable

from gateway.core.errors import ReplicaError, Unavailable
from gateway.core.events import Backpressure, Event, Sink
from gateway.core.record import Record
from gateway.core.requests import TextRequest
from gateway.generation.choice import Choice
from gateway.generation.concurrency import all_or_first_error
from gateway.generation.failover import run_with_failover
from gateway.generation.model import Model
from gateway.generation.part import ChoiceGroup
from gateway.generation.translation import Translation
from gateway.generation.usage import UsageTally


class Generation:
    __slots__ = (
        "_has_fallback",
        "_held",
        "_model",
        "_prompts",
        "_record",
        "_request",
        "_singles",
        "_sink",
        "_tally",
        "_whole",
        "has_written",
    )

    def __init__(
        self, model: Model, request: TextRequest, adapter: str | None, record: Record, sink: Sink
    ) -> None:
        self._model = model
        self._request = request
        self._record = record
        self._sink = sink
        self._whole = Translation(model, request, adapter)
        self._singles: dict[int, Translation] = {}
        self._prompts = request.prompt_count
        self._tally = UsageTally()
        self._held: list[Event] = []
        self.has_written = False

    async def run(self, has_fallback: Callable[[], bool] | None = None) -> None:
        """`has_fallback` tells whether another model could answer now."""
        self._has_fallback = has_fallback
        parts = await self.plan()
        if len(parts) == 1:
            await self._run(parts[0])
        else:
            await all_or_first_error([self._run(part) for part in parts])
        if usage := await self._tally.total(self._whole, self._prompts):
            self._held.append(usage)
        self.has_written = True
        if self._held:
            self._sink.write(self._held)

    async def plan(self) -> list[ChoiceGroup]:
        """One part, unless a replica lacks `n` or prompt lists."""
        n = self._request.n
        choices = [Choice(index) for index in range(n * self._prompts)]
        if len(choices) == 1 or self._every_replica_takes_it_whole():
            await self._whole.prepare()
            return [self._part(self._whole, choices)]
        return [await self._part_for(choice) for choice in choices]

    def write(self, events: list[Event]) -> Backpressure:
        """An unstreamed answer is held to the end, so that a fallback can still replace it."""
        if not self._request.stream:
            self._held += events
            return None
        self.has_written = True
        return self._sink.write(events)

    async def _run(self, part: ChoiceGroup) -> None:
        failure = None
        may_fall_back = self._may_fall_back if self._has_fallback else None
        try:
            await run_with_failover(self._model.pool, part, self._record, may_fall_back)
        except ReplicaError as error:
            shared = len(part.choices) > 1 and part.committed
            if not shared or not await part.prepare_to_resume(error):
                raise
            failure = error
        if len(part.choices) > 1 and (rest := [c for c in part.choices if not c.finished]):
            await self._finish_one_by_one(rest, part, failure)

    def _may_fall_back(self) -> bool:
        return not self.has_written and self._has_fallback is not None and self._has_fallback()

    async def _finish_one_by_one(
        self, choices: list[Choice], shared: ChoiceGroup, failure: ReplicaError | None
    ) -> None:
        """For choices that a replica left out, or was in the middle of when it failed."""
        if self._request.fields.get("prompt_embeds"):
            raise ReplicaError("The replica did not answer every prompt.")
        parts = [await self._part_for(choice) for choice in choices]
        for part in parts:
            part.tried = list(shared.tried) if failure else []
        try:
            await all_or_first_error([self._run(part) for part in parts])
        except Unavailable as error:
            raise failure or error from None

    def _every_replica_takes_it_whole(self) -> bool:
        needed = {"n"} if self._request.n > 1 else set()
        if self._prompts > 1:
            needed.add("prompts")
        backends = self._whole.backends()
        return bool(self._request.fields.get("prompt_embeds")) or (
            bool(backends) and all(needed <= backend.handles for backend in backends)
        )

    async def _part_for(self, choice: Choice) -> ChoiceGroup:
        request, number = self._request, choice.index // self._request.n
        translation = self._whole if self._prompts == 1 else self._singles.get(number)
        if translation is None:
            single = request.with_fields(request.fields | {"prompt": request.prompts[number]})
            single.continuous_usage = False
            translation = Translation(self._model, single, self._whole.adapter)
            self._singles[number] = translation
        await translation.prepare()
        return self._part(translation, [choice])

    def _part(self, translation: Translation, choices: list[Choice]) -> ChoiceGroup:
        return ChoiceGroup(translation, choices, self._tally, self._record, self)
