"""The choices that one request to a replica generates, through all the attempts it takes."""

from dataclasses import replace

from gateway.backends.engines import ENGINES, Engine
from gateway.backends.failures import mentions_missing_template
from gateway.core.backend import BackendRequest
from gateway.core.errors import DamagedStream, InvalidRequest, NoChatTemplate, ReplicaError
from gateway.core.events import (
    Backpressure,
    ChoiceEvent,
    Event,
    Extra,
    Finish,
    Logprobs,
    Sink,
    Usage,
)
from gateway.core.parameters import is_neutral
from gateway.core.record import Record
from gateway.generation.assignment import PreparedRequest
from gateway.generation.attempt import Attempt, Overdue
from gateway.generation.choice import Choice
from gateway.generation.translation import Translation
from gateway.generation.usage import UsageTally, count_generated
from gateway.routing.affinity import affinity_key
from gateway.routing.pool import Lease, Replica

# With these, the prompt plus the text so far would not lead to the same answer.
_UNSOUND_TO_RESUME = (
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "logprobs", "prompt_logprobs", "seed", "presence_penalty"),
    *("frequency_penalty", "use_beam_search", "best_of", "suffix", "prompt_embeds", "echo"),
    *("truncate_prompt_tokens", "json_schema", "grammar", "regex", "n_predict"),
)


class ChoiceGroup:
    """Until its first content goes to the sink it can start afresh; after that, only resume."""

    __slots__ = (
        "_assignment",
        "_attempt",
        "_committed",
        "_held",
        "_n",
        "_record",
        "_reported",
        "_sink",
        "_tally",
        "choices",
        "translation",
        "tried",
    )

    def __init__(
        self,
        translation: Translation,
        choices: list[Choice],
        tally: UsageTally,
        record: Record,
        sink: Sink,
    ) -> None:
        self.translation = translation
        self.choices = choices
        self.tried: list[Replica] = []
        self._tally = tally
        self._record = record
        self._sink = sink
        self._n = translation.request.n
        self._committed = choices[0].seen
        self._held: list[Event] = []
        self._reported: Usage | None = None
        self._assignment: PreparedRequest | None = None

    @property
    def refusal(self) -> InvalidRequest | None:
        return self.translation.refusal

    def accepts(self, replica: Replica) -> bool:
        assignment = self.translation.assignment(replica)
        if assignment is None:
            return False
        if self._committed and len(self.choices) == 1:
            return _can_resume(assignment)
        return self._n == 1 or len(self.choices) == 1 or "n" in assignment.backend.handles

    def affinity(self) -> bytes:
        return affinity_key(self.translation.request)

    def job(self, assignment: PreparedRequest) -> BackendRequest:
        """The assignment's job, cut down to this part's choices and to what is left to generate."""
        choice, job = self.choices[0], assignment.job
        if len(self.choices) > 1 or (self._n == 1 and not self._committed):
            return job
        fields = {name: value for name, value in job.fields.items() if name != "n"}
        if fields.get("seed") is not None and fields["seed"] != -1:
            fields["seed"] = (fields["seed"] + choice.index % self._n + 2**63) % 2**64 - 2**63
        if self._committed:
            prompt = fields["prompt"]
            fields["prompt"] = (prompt if isinstance(prompt, str) else prompt[0]) + choice.text
            if fields.get("max_tokens") is None and (default := _engine(assignment).default_limit):
                fields["max_tokens"] = default
            for limit in ("max_tokens", "min_tokens"):
                if fields.get(limit):
                    fields[limit] = max(fields[limit] - choice.spent, 0)
        return replace(job, fields=fields, continuous_usage=False)

    async def run(self, lease: Lease) -> None:
        assignment = self.translation.assignment(lease.replica)
        assert assignment
        job = self.job(assignment)
        self._record.resumes += self._committed
        try:
            await self._attempt_with(assignment, job, lease)
        except DamagedStream:
            await self._attempt_with(assignment, replace(job, never_stream=True), lease)
        except NoChatTemplate:
            known = lease.replica.capabilities
            proven = assignment.backend.kind == "chat" and not mentions_missing_template(job.fields)
            if not (proven and known and self.translation.model.rule_out_chat(known)):
                raise
            await self.translation.prepare()
            if not self.accepts(lease.replica) and self.refusal:
                raise self.refusal from None
            await self.run(lease)

    async def recover(self, error: ReplicaError) -> bool:
        if not self._committed:
            return not isinstance(error, Overdue)
        return len(self.choices) == 1 and await self.prepare_to_resume(error)

    async def prepare_to_resume(self, error: ReplicaError) -> bool:
        if isinstance(error, Overdue) or not (self._assignment and _can_resume(self._assignment)):
            return False
        if any(choice.pieces for choice in self.choices):
            del self.tried[:-1]
        self._record.unstorable = self._record.unstorable or "resumed"
        reported = self._reported if len(self.choices) == 1 else None
        if reported:
            self._count_prompt(reported)
        for choice in self.choices:
            tokens = await count_generated(self.translation, choice)
            if reported and self.translation.model.tokenizer:
                # A report includes tokens whose text the replica held back, as the start of a
                # stop string or a character. The next replica generates those again.
                tokens = min(tokens, reported.completion_tokens)
            elif reported:
                tokens = reported.completion_tokens
            self._tally.add_unreported(tokens)
            choice.bank(tokens)
        return True

    @property
    def committed(self) -> bool:
        return self._committed

    async def _attempt_with(
        self, assignment: PreparedRequest, job: BackendRequest, lease: Lease
    ) -> None:
        self._assignment, self._reported = assignment, None
        if assignment.dropped:
            self._record.note_dropped(assignment.dropped)
        if not self._committed:
            self._held.clear()
            for choice in self.choices:
                choice.start(self.translation.stages(assignment, choice.index))
        elif job.fields.get("max_tokens") == 0:
            # The failed replica had reached the limit, and only its finish was lost.
            return await self._conclude(job)
        upstream = assignment.backend.encode(job)
        upstream.request.headers = self._record.upstream_headers()
        decoder = upstream.decoder
        self._attempt = Attempt(self.translation.model, lease, assignment.backend, self._take)
        try:
            await self._attempt.run(upstream)
        except ReplicaError:
            if not all(choice.finished for choice in self.choices):
                raise
        finally:
            if decoder.damaged:
                self._record.unstorable = self._record.unstorable or "damaged"
        begun = [choice for choice in self.choices if choice.seen]
        if decoder.expects_finish and not (begun and all(choice.finished for choice in begun)):
            raise ReplicaError("The replica's stream ended before the answer did.")
        return await self._conclude(job)

    def _take(self, events: list[Event]) -> Backpressure:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Usage):
                self._reported = event
                if self._assignment and self._assignment.job.continuous_usage and self._is_alone():
                    passed.append(event)
            elif type(event) is Extra and event.place in ("envelope", "top"):
                passed.append(event)
            else:
                passed += self._feed(event)
        if self._committed:
            return self._sink.write(passed) if passed else None
        self._held += passed
        if not self.translation.request.stream or all(map(_is_preamble, passed)):
            return None
        self._committed = True
        passed, self._held = self._held, []
        return self._sink.write(passed)

    def _feed(self, event: ChoiceEvent) -> list[Event]:
        choices, position = self.choices, event.choice
        if type(position) is not int or not 0 <= position < len(choices):
            raise ReplicaError(f"The replica sent a choice that was not asked for: {position!r}.")
        choice = choices[position]
        if choice.finished:
            if type(event) is not Finish and self._all_stopped():
                self._attempt.wind_down(at_once=True)
            return []
        event.choice = choice.index
        events = choice.feed(event)
        if choice.stopped and self._all_stopped():
            self._attempt.wind_down(at_once=False)
        return events

    def _all_stopped(self) -> bool:
        choices = self.choices
        return all(c.finished for c in choices) and any(c.stopped for c in choices)

    def _is_alone(self) -> bool:
        request = self.translation.request
        return len(self.choices) == request.n == 1 and not self.choices[0].text

    async def _conclude(self, job: BackendRequest) -> None:
        """Settle the counts, and the finish reason where the replica gives none."""
        reported, events = self._reported, self._held
        # A server that ignores `n` or a prompt list leaves choices untouched, for another part.
        answered = [choice for choice in self.choices if choice.seen] or self.choices[:1]
        if reported:
            self._count_prompt(reported)
            self._tally.add(reported)
        for choice in answered:
            if reported and choice.finished:
                continue
            if reported and len(answered) == 1:
                tokens = reported.completion_tokens
            else:
                tokens = await count_generated(self.translation, choice)
            if not reported:
                self._tally.add_unreported(tokens)
                self._tally.complete &= self.translation.model.tokenizer is not None
            if not choice.finished:
                limit = job.fields.get("max_completion_tokens") or job.fields.get("max_tokens")
                is_cut = limit is not None and tokens >= limit
                events += choice.feed(Finish(choice.index, "length" if is_cut else "stop"))
        if events:
            self._sink.write(events)

    def _count_prompt(self, reported: Usage) -> None:
        numbers = sorted({choice.index // self._n for choice in self.choices if choice.seen})
        # A resumed choice's prompt includes what had been generated.
        tokens = max(reported.prompt_tokens - self.choices[0].spent, 0)
        self._tally.add_prompts(numbers or [self.choices[0].index // self._n], tokens)


def _is_preamble(event: Event) -> bool:
    if isinstance(event, Extra):
        return event.place != "message"
    return isinstance(event, Usage | Logprobs)


def _engine(assignment: PreparedRequest) -> Engine:
    return ENGINES.get(assignment.backend.capabilities.engine, ENGINES["generic"])


def _can_resume(assignment: PreparedRequest) -> bool:
    fields = assignment.job.fields
    prompt = fields.get("prompt")
    is_text = isinstance(prompt, str) or (isinstance(prompt, list) and isinstance(prompt[0], str))
    return (
        assignment.backend.kind == "completion"
        and _engine(assignment).raw
        and is_text
        and all(is_neutral(name, fields.get(name)) for name in _UNSOUND_TO_RESUME)
    )
