"""One model's answer to one request: fanned out where need be, and resumed where it breaks."""

from functools import partial

from gateway.chat.fitting import for_strict_template
from gateway.core.attachments import with_notes
from gateway.core.concurrency import all_or_first_error, off_loop_if_heavy
from gateway.core.errors import (
    HistoryRefused,
    InvalidRequest,
    ReplicaError,
    Unavailable,
    UnreadableAttachment,
)
from gateway.core.events import Backpressure, Event, Sink
from gateway.core.memory import footprint
from gateway.core.requests import TextRequest
from gateway.core.stats import GenerationStats
from gateway.generation.choices import Choice, ChoiceGroup
from gateway.generation.preparing import Translation
from gateway.generation.usage import UsageSum
from gateway.upstream.context import RequestContext
from gateway.upstream.failover import run_with_failover

_CHARACTERS_A_TOKEN = 4
_MAX_REWRITES = 3  # One for attachments, and two for the order of the messages.


class Generation:
    """Generates all the choices of a request on its target, and writes their events to `sink`."""

    __slots__ = (
        "_choices",
        "_held",
        "_prompts",
        "_request",
        "_singles",
        "_sink",
        "_whole",
        "committed",
        "context",
        "stats",
        "usage",
    )

    def __init__(
        self, context: RequestContext, stats: GenerationStats, request: TextRequest, sink: Sink
    ) -> None:
        self.context = context
        self.stats = stats
        self.committed = False  # Whether the sink has had anything.
        self._sink = sink
        self._begin(request)

    def _begin(self, request: TextRequest) -> None:
        self.usage = UsageSum()
        self._request = request
        self._whole = Translation(self.context.target, request)
        self._singles: dict[int, Translation] = {}
        self._prompts = request.prompt_count
        self._choices = [Choice(index) for index in range(request.n * self._prompts)]
        self._held: list[Event] = []

    async def run(self) -> None:
        """Return once the sink has the whole answer."""
        self.stats.progress = self._progress
        for _ in range(_MAX_REWRITES):
            try:
                return await self._generate()
            except (UnreadableAttachment, HistoryRefused) as refusal:
                # Only now, because a replica of the pool might have taken it as it was.
                if self.committed or not await off_loop_if_heavy(partial(self._rewrite, refusal)):
                    raise
        return await self._generate()

    def _rewrite(self, refusal: InvalidRequest) -> bool:
        """Begin again with a history that the model may take. False if there is none."""
        request = self._request
        if request.kind != "chat":
            return False
        if isinstance(refusal, HistoryRefused):
            fields = request.fields | {"messages": for_strict_template(request.messages)}
        else:
            fields, dropped = with_notes(request.fields) or (request.fields, ())
            self.stats.note_dropped(dropped)
        if fields == request.fields:
            return False
        self._begin(request.with_fields(fields))
        return True

    async def _generate(self) -> None:
        groups = await self.plan()
        if len(groups) == 1:
            await self._run(groups[0])
        else:
            await all_or_first_error([self._run(group) for group in groups])
        if usage := await self.usage.total(self._whole, self._prompts):
            self.stats.usage = usage
            self._held.append(usage)
        self.committed = True
        if self._held:
            self._sink.write(self._held)

    def estimate_answer(self) -> int:
        """The tokens generated so far, going by the length of the text."""
        return sum(
            choice.earlier_tokens
            + sum(max(len(piece) // _CHARACTERS_A_TOKEN, 1) for piece in choice.pieces)
            for choice in self._choices
        )

    def _progress(self) -> int:
        """At least so many tokens have been generated."""
        return sum(choice.earlier_tokens + len(choice.pieces) for choice in self._choices)

    async def plan(self) -> list[ChoiceGroup]:
        """One group, unless a replica lacks `n` or prompt lists, or choices take steps."""
        choices = self._choices
        if len(choices) == 1 or self._every_replica_takes_it_whole():
            await self._whole.prepare()
            return [ChoiceGroup(self, self._whole, choices)]
        return await self._groups_for(choices)

    def write(self, events: list[Event]) -> Backpressure:
        """An unstreamed answer is held to the end, so that a fallback can still replace it."""
        if not self._request.stream:
            self._held += events
            return None
        self.committed = True
        return self._sink.write(events)

    async def _run(self, group: ChoiceGroup) -> None:
        failure = None
        try:
            await run_with_failover(group)
        except ReplicaError as error:
            shared = len(group.choices) > 1 and group.committed
            if not shared or not await group.prepare_to_resume(error):
                raise
            failure = error
        if len(group.choices) > 1 and (rest := [c for c in group.choices if not c.finished]):
            await self._finish_one_by_one(rest, group, failure)

    async def _finish_one_by_one(
        self, choices: list[Choice], shared: ChoiceGroup, failure: ReplicaError | None
    ) -> None:
        """For choices that a replica left out, or was in the middle of when it failed."""
        if self._request.fields.get("prompt_embeds"):
            raise ReplicaError("The replica did not answer every prompt.")
        groups = await self._groups_for(choices)
        for group in groups:
            group.tried = list(shared.tried) if failure else []
        try:
            await all_or_first_error([self._run(group) for group in groups])
        except Unavailable as error:
            raise failure or error from None

    def _every_replica_takes_it_whole(self) -> bool:
        if self._whole.may_take_steps():
            return False
        needed = {"n"} if self._request.n > 1 else set()
        if self._prompts > 1:
            needed.add("prompts")
        backends = self._whole.backends()
        return bool(self._request.fields.get("prompt_embeds")) or (
            bool(backends) and all(needed <= backend.handles for backend in backends)
        )

    async def _groups_for(self, choices: list[Choice]) -> list[ChoiceGroup]:
        """A group, and so a request to a replica, for each choice."""
        if current := footprint.get():
            await current.fan_out(len(choices))
        return [await self._group_for(choice) for choice in choices]

    async def _group_for(self, choice: Choice) -> ChoiceGroup:
        request, number = self._request, choice.index // self._request.n
        translation = self._whole if self._prompts == 1 else self._singles.get(number)
        if translation is None:
            single = request.with_fields(request.fields | {"prompt": request.prompts[number]})
            single.continuous_usage = False
            translation = Translation(self.context.target, single)
            self._singles[number] = translation
        await translation.prepare()
        return ChoiceGroup(self, translation, [choice])
