"""A request's choices, through all the attempts that they take."""

from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Protocol

from gateway.backends.documents import AnswerReader
from gateway.backends.failures import mentions_missing_template
from gateway.chat.guiding import UnmetDemand
from gateway.core.backend import Backend, BackendRequest, Decoder
from gateway.core.concurrency import is_heavy, off_loop_if_heavy
from gateway.core.errors import DamagedStream, InvalidRequest, NoChatTemplate, ReplicaError
from gateway.core.events import (
    Arguments,
    Backpressure,
    CallStart,
    ChoiceEvent,
    Event,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Sink,
    Stage,
    Text,
    Usage,
)
from gateway.core.parameters import is_neutral
from gateway.core.stats import GenerationStats
from gateway.generation.fitting import PreparedRequest
from gateway.generation.preparing import Translation
from gateway.generation.resuming import (
    NotContinued,
    Partial,
    Seam,
    can_resume,
    confirm_prompt,
    continue_request,
    is_at_limit,
)
from gateway.generation.steps import Steps, steps_after
from gateway.generation.usage import UsageSum, count_generated
from gateway.routing.pool import Replica
from gateway.routing.prefixes import Fingerprint, affinity_key
from gateway.upstream.attempt import Attempt, Overdue
from gateway.upstream.context import RequestContext
from gateway.upstream.failover import UpstreamTask

# Another replica would do the same.
_FINAL = (Overdue, UnmetDemand, NotContinued)
# With only these fields, a replica's stream adds up to its whole answer.
_SAME_WHEN_STREAMED = frozenset(
    {
        *("messages", "prompt", "max_tokens", "max_completion_tokens", "min_tokens", "stop"),
        *("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "ignore_eos", "user"),
        *("presence_penalty", "frequency_penalty", "repetition_penalty", "response_format"),
        *("chat_template_kwargs", "reasoning_effort"),
    }
)
# An answer of so few tokens is never silent for long.
_SHORT_ANSWER = 16


class Choice:
    """One of a request's answers. It outlives attempts, so another replica can continue it."""

    __slots__ = (
        "_opaque",
        "_thoughts",
        "blanks",
        "finished",
        "index",
        "is_parsed",
        "pieces",
        "reasoning",
        "seen",
        "spent",
        "stages",
        "steps",
        "stopped",
        "text",
    )

    def __init__(self, index: int) -> None:
        self.index = index
        self.text = ""  # The raw text from replicas that have failed.
        self.reasoning = ""  # What their chat routes gave apart from it.
        self.spent = 0  # The tokens in both.
        self.blanks = 0  # Those of them that are white space at the end.
        self.is_parsed = False  # Whether it comes from a chat route, and not as raw text.
        self.steps: Steps | None = None  # Set if the answer has demands to meet.
        self.start([])

    @property
    def earlier_tokens(self) -> int:
        """The tokens from replicas that have failed, and from steps that are over."""
        return self.spent + (self.steps.tokens if self.steps else 0)

    @property
    def has_next_step(self) -> bool:
        """If so, `finished` is said only of the current step."""
        return self.steps is not None and self.steps.has_next

    def start(self, stages: list[Stage]) -> None:
        self.stages = stages
        self.pieces: list[str] = []  # The raw text from the current replica.
        self._thoughts = 0  # How many of them, from the first, are reasoning.
        self._opaque = False
        self.seen = False
        self.finished = False
        self.stopped = False  # Whether a stop string of ours finished it, ahead of the replica.

    def feed(self, event: Event) -> list[Event]:
        self.seen = True
        if type(event) is Text:
            self.pieces.append(event.text)
        elif type(event) is not Finish:
            self._note(event)
        events = [event]
        for stage in self.stages:
            events = stage.feed(events)
        if (events and type(events[-1]) is Finish) or (self.steps and self.steps.has_next):
            self.finished = True
            self.stopped = type(event) is not Finish
        return events

    def partial(self) -> Partial:
        """All that replicas have written of it."""
        text = self.text + "".join(self.pieces[self._thoughts :])
        return Partial(text, self.reasoning + "".join(self.pieces[: self._thoughts]), self._opaque)

    def keep_partial(self, tokens: int) -> None:
        """Keep what a failed replica had generated."""
        partial, written = self.partial(), self.pieces[self._thoughts :]
        blanks = len(list(takewhile(str.isspace, reversed(written))))
        self.blanks = min(blanks, tokens) + (self.blanks if blanks == len(written) else 0)
        self.text, self.reasoning = partial.text, partial.reasoning
        self.pieces.clear()
        self._thoughts = 0
        self.spent += tokens

    def reopen(self, *, trim: bool) -> int:
        """Get ready for a chat route to continue it. Returns the tokens that will come again."""
        had = self.text
        if self.stages and isinstance(self.stages[0], Seam):
            had += self.stages[0].space
            del self.stages[0]
        again, self.blanks = self.blanks if trim else 0, 0
        self.text = self.text.rstrip() if trim else self.text
        self.spent -= again
        self.stages.insert(0, Seam(had[len(self.text) :], has_text=bool(had)))
        return again

    def _note(self, event: Event) -> None:
        if type(event) is Reasoning:
            if self._thoughts == len(self.pieces) and not self.text:
                self._thoughts += 1
            elif event.text.isspace():
                return
            else:
                self._opaque = True
            self.pieces.append(event.text)
        elif type(event) is Arguments:
            self.pieces.append(event.text)
        elif type(event) is CallStart:
            self._opaque = True
        elif type(event) is Extra and event.place == "message":
            self._opaque |= any(event.fields.values())


class Owner(Sink, Protocol):
    """The generation that a group of choices belongs to, and writes to."""

    context: RequestContext
    stats: GenerationStats
    usage: UsageSum
    committed: bool


class ChoiceGroup(UpstreamTask):
    """The choices that one request to a replica generates.

    Until its first content goes to the sink it can start afresh; after that, only resume.
    """

    __slots__ = (
        "_attempt",
        "_held",
        "_n",
        "_overran",
        "_owner",
        "_prepared",
        "_reported",
        "_streams",
        "choices",
        "committed",
        "translation",
    )

    def __init__(self, owner: Owner, translation: Translation, choices: list[Choice]) -> None:
        super().__init__(owner.context, owner.stats)
        self.translation = translation
        self.choices = choices
        self._owner = owner
        self._n = translation.request.n
        self.committed = choices[0].seen
        self._held: list[Event] = []
        self._reported: Usage | None = None
        self._streams = False  # Whether the replica does, whatever the client asked for.
        self._overran = False  # Whether its stream went on past a stop string of ours.
        self._prepared: PreparedRequest | None = None

    @property
    def refusal(self) -> InvalidRequest | None:
        return self.translation.refusal

    @property
    def size(self) -> int:
        return self.translation.request.size

    @property
    def streams(self) -> bool:
        # Triton is asked for a stream wherever it can give one, whatever the client wants.
        kinds = self.translation.model.pool.kinds
        first = kinds[0].capabilities if kinds else None
        if first and first.traits.protocol == "triton":
            return first.decoupled
        return self.translation.request.stream

    def fingerprint(self) -> Fingerprint:
        return self.translation.fingerprint()

    def accepts(self, replica: Replica) -> bool:
        prepared = self.translation.prepared_for(replica)
        if prepared is None:
            return False
        if self.committed:
            steps = self.choices[0].steps
            if (steps and not steps.can_move_to(prepared)) or _strips_space(prepared.backend):
                return False
            return self._can_resume(self._for_step(prepared))
        return self._n == 1 or len(self.choices) == 1 or "n" in prepared.backend.handles

    def affinity(self) -> bytes:
        return affinity_key(self.translation.request)

    def backend_request(self, prepared: PreparedRequest) -> BackendRequest:
        """The prepared request, cut down to these choices and to what is left to generate."""
        choice, outgoing = self.choices[0], self._for_step(prepared).outgoing
        if len(self.choices) > 1 or (self._n == 1 and not self.committed):
            return outgoing
        fields = {name: value for name, value in outgoing.fields.items() if name != "n"}
        if fields.get("seed") is not None and fields["seed"] != -1:
            fields["seed"] = (fields["seed"] + choice.index % self._n + 2**63) % 2**64 - 2**63
        if self.committed:
            continue_request(prepared, fields, choice.partial(), choice.spent)
        return replace(outgoing, fields=fields, continuous_usage=False)

    async def run(self, attempt: Attempt) -> None:
        self._attempt, replica = attempt, attempt.lease.replica
        prepared = self.translation.prepared_for(replica)
        assert prepared
        if not self.committed:
            self._start(prepared)
        elif prepared.backend.kind == "chat":
            return await self._continue_chat(prepared)
        try:
            await self._run_step(prepared)
            while self.choices[0].has_next_step:
                await self._advance(prepared)
                await self._run_step(prepared)
        except NoChatTemplate:
            capabilities, fields = replica.capabilities, prepared.outgoing.fields
            proven = prepared.backend.kind == "chat" and not mentions_missing_template(fields)
            if not (proven and capabilities and self.translation.model.rule_out_chat(capabilities)):
                raise
            await self.translation.prepare()
            if not self.accepts(replica) and self.refusal:
                raise self.refusal from None
            await self.run(attempt)

    async def recover(self, error: ReplicaError) -> bool:
        if not self.committed:
            return not isinstance(error, _FINAL)
        return len(self.choices) == 1 and await self.prepare_to_resume(error)

    async def prepare_to_resume(self, error: ReplicaError) -> bool:
        """Keep what the failed replica had generated. False if it cannot be continued."""
        if isinstance(error, _FINAL) or not (self._prepared and self._can_resume(self._prepared)):
            return False
        if any(choice.pieces for choice in self.choices):
            del self.tried[:-1]
        self.stats.unstorable = self.stats.unstorable or "resumed"
        reported = self._reported if len(self.choices) == 1 else None
        if reported:
            self._count_prompt(reported)
        for choice in self.choices:
            tokens = await count_generated(self.translation, choice.pieces)
            if reported and self.translation.model.tokenizer:
                # A report includes tokens whose text the replica held back, as the start of a
                # stop string or a character. The next replica generates those again.
                tokens = min(tokens, reported.completion_tokens)
            elif reported:
                tokens = reported.completion_tokens
            self._owner.usage.add_unreported(tokens)
            choice.keep_partial(tokens)
        return True

    def can_fall_back(self) -> bool:
        return not self._owner.committed and super().can_fall_back()

    def _can_resume(self, prepared: PreparedRequest) -> bool:
        is_chat = prepared.backend.kind == "chat"
        return all(
            choice.is_parsed == is_chat and can_resume(prepared, choice.partial())
            for choice in self.choices
        )

    async def _continue_chat(self, prepared: PreparedRequest) -> None:
        continuation = prepared.backend.capabilities.traits.continuation
        self._owner.usage.take_back(
            self.choices[0].reopen(trim=bool(continuation and continuation.trims))
        )
        outgoing = self.backend_request(prepared)
        await confirm_prompt(self._attempt, prepared, outgoing.fields)
        try:
            await self._exchange(prepared, outgoing)
        except InvalidRequest as error:
            raise NotContinued("refused to continue", quoting=error.message) from None

    def _needs_stream(self, prepared: PreparedRequest, outgoing: BackendRequest) -> bool:
        """Whether to stream an unstreamed answer, since only tokens show the replica at work."""
        health, target = self._attempt.lease.replica.health, self.context.target
        if health.has_counters or health.pool.is_quick:
            return False
        engine, fields = prepared.backend.capabilities.traits, outgoing.fields
        limit = fields.get("max_completion_tokens") or fields.get("max_tokens") or -1
        return (
            bool(target.fallbacks or len(target.model.pool.replicas) > 1)
            and engine.protocol == "openai"
            and (engine.streams_usage or health.streams_usage)
            and len(self.choices) == 1
            and not 0 < limit <= _SHORT_ANSWER
            and all(n in _SAME_WHEN_STREAMED or is_neutral(n, value) for n, value in fields.items())
        )

    def _start(self, prepared: PreparedRequest) -> None:
        """Begin the answers afresh."""
        self._held.clear()
        for choice in self.choices:
            choice.is_parsed = prepared.backend.kind == "chat"
            if choice.steps:
                self._owner.usage.take_back(choice.steps.tokens)
            if prepared.demands:
                choice.steps = Steps(self.translation, prepared, choice.index)
                choice.start(choice.steps.stages(prepared))
            else:
                choice.steps = None
                choice.start(self.translation.stages(prepared, choice.index))

    def _for_step(self, prepared: PreparedRequest) -> PreparedRequest:
        """The request for the current step. Most answers are one step, which changes nothing."""
        choice = self.choices[0]
        if prepared.demands is None and choice.steps is None:
            return prepared
        return (choice.steps or Steps(self.translation, prepared, choice.index)).request(prepared)

    async def _advance(self, prepared: PreparedRequest) -> None:
        """Get ready for the next step. It goes to the same replica, which has the prompt cached."""
        (choice,) = self.choices
        assert choice.steps
        if self._reported:
            tokens = self._reported.completion_tokens
        else:
            tokens = await count_generated(self.translation, choice.pieces)
        await choice.steps.advance(choice.spent + tokens)
        choice.text = choice.reasoning = ""
        choice.spent = choice.blanks = 0
        choice.start(choice.steps.stages(prepared))

    async def _run_step(self, prepared: PreparedRequest) -> None:
        outgoing, choice = self.backend_request(prepared), self.choices[0]
        try:
            await self._exchange(prepared, outgoing)
        except DamagedStream as damage:
            goes_on = self.committed or choice.earlier_tokens > 0
            delivered = "".join(choice.pieces) if goes_on else ""
            if not goes_on:
                self._start(prepared)
            whole = replace(outgoing, fields=damage.fields, never_stream=True, delivered=delivered)
            await self._exchange(prepared, whole)

    async def _exchange(self, prepared: PreparedRequest, outgoing: BackendRequest) -> None:
        self._prepared, self._reported = self._for_step(prepared), None
        if prepared.dropped:
            self.stats.note_dropped(prepared.dropped)
        if (self.committed or self.choices[0].steps) and is_at_limit(outgoing.fields):
            # A failed replica or an earlier step had reached the limit.
            return await self._conclude(outgoing)
        decoder = await self._send(prepared, outgoing)
        try:
            await self._attempt.wait()
        except ReplicaError:
            if not all(choice.finished for choice in self.choices):
                raise
        finally:
            if decoder.damaged:
                self.stats.unstorable = self.stats.unstorable or "damaged"
        if decoder.expects_finish and {c.finished for c in self.choices if c.seen} != {True}:
            raise ReplicaError("The replica's stream ended before the answer did.")
        return await self._conclude(outgoing)

    async def _send(self, prepared: PreparedRequest, outgoing: BackendRequest) -> Decoder:
        """Apart from the wait, so that a long stream does not keep the request's bytes."""
        model, backend = self.translation.model, prepared.backend
        for_evidence = not outgoing.stream and self._needs_stream(prepared, outgoing)
        asked = replace(outgoing, stream=True) if for_evidence else outgoing
        if is_heavy():
            encoded = await off_loop_if_heavy(partial(backend.encode, asked))
        else:
            encoded = backend.encode(asked)
        reader = AnswerReader(backend, encoded, model.limits.max_event, self._take)
        interval = model.stream_interval if outgoing.stream else 0
        self._streams = encoded.stream
        owes_token = encoded.stream and not for_evidence
        self._attempt.send(
            encoded.request, reader, stream=owes_token, interval=interval, cancel=encoded.cancel
        )
        return encoded.decoder

    def _take(self, events: list[Event]) -> Backpressure:
        passed: list[Event] = []
        for event in events:
            if type(event) is Text:
                passed += self._feed(event)
            elif isinstance(event, Usage):
                self._reported = event
                if self._prepared and self._prepared.outgoing.continuous_usage and self._is_alone():
                    passed.append(event)
            elif type(event) is Extra and event.place in ("envelope", "top"):
                passed.append(event)
            else:
                passed += self._feed(event)
        if self.committed:
            return self._owner.write(passed) if passed else None
        self._held += passed
        if not self.translation.request.stream or all(map(_is_preamble, passed)):
            return None
        self.committed = True
        passed, self._held = self._held, []
        return self._owner.write(passed)

    def _feed(self, event: ChoiceEvent) -> list[Event]:
        choices, position = self.choices, event.choice
        if type(position) is not int or not 0 <= position < len(choices):
            raise ReplicaError(f"The replica sent a choice that was not asked for: {position!r}.")
        choice = choices[position]
        if choice.finished:
            if type(event) is not Finish and self._all_stopped():
                self._overran |= self._streams and type(event) is Text and bool(event.text)
                self._attempt.stop(at_once=True)
            return []
        event.choice = choice.index
        events = choice.feed(event)
        if choice.finished:
            self._look_for_more_calls(choice, events)
            if choice.stopped and self._all_stopped():
                self._attempt.stop(at_once=False)
        return events

    def _look_for_more_calls(self, choice: Choice, events: list[Event]) -> None:
        """Take the finish out of `events`, if a plain answer turns out to need a further step."""
        if not (events and type(last := events[-1]) is Finish and last.reason == "tool_calls"):
            return
        if last.matched is None and not choice.steps and len(self.choices) == 1 and self._prepared:
            raw = choice.partial().text
            choice.steps = steps_after(self.translation, self._prepared, raw, choice.index)
            if choice.steps:
                events.pop()

    def _all_stopped(self) -> bool:
        choices = self.choices
        return all(c.finished for c in choices) and any(c.stopped for c in choices)

    def _is_alone(self) -> bool:
        request = self.translation.request
        return len(self.choices) == request.n == 1 and not self.choices[0].spent

    async def _conclude(self, outgoing: BackendRequest) -> None:
        """Settle the counts, and the finish reason where the replica gives none."""
        reported, events = self._reported, self._held
        if self._overran and self.translation.model.tokenizer:
            reported = None  # It is there only if it came in the same read, and counts too much.
        # A server that ignores `n` or a prompt list leaves choices untouched, for another group.
        answered = [choice for choice in self.choices if choice.seen] or self.choices[:1]
        if reported:
            self._count_prompt(reported)
            self._owner.usage.add(reported)
            self._attempt.lease.replica.health.streams_usage |= outgoing.stream
        for choice in answered:
            if reported and choice.finished:
                continue
            if reported and len(answered) == 1:
                tokens = reported.completion_tokens
            else:
                tokens = await count_generated(self.translation, choice.pieces)
            if not reported:
                self._owner.usage.add_unreported(tokens)
                self._owner.usage.complete &= (
                    self.translation.model.tokenizer is not None or choice.has_next_step
                )
            if not choice.finished:
                fields = outgoing.fields
                limit = fields.get("max_completion_tokens") or fields.get("max_tokens")
                is_cut = is_at_limit(fields) or (limit is not None and tokens >= limit)
                events += choice.feed(Finish(choice.index, "length" if is_cut else "stop"))
                self._look_for_more_calls(choice, events)
        if events and (self.committed or not self.choices[0].has_next_step):
            self._held = []
            self._owner.write(events)

    def _count_prompt(self, reported: Usage) -> None:
        first, *others = self.choices
        numbers = [first.index // self._n]
        if others:
            numbers = sorted({c.index // self._n for c in self.choices if c.seen}) or numbers
        # A resumed choice's prompt includes what had been generated.
        tokens = max(reported.prompt_tokens - first.spent, 0)
        self._owner.usage.add_prompts(numbers, tokens)


def _strips_space(backend: Backend) -> bool:
    """Whether it drops the space that begins its text, which would join two words on resuming."""
    steps = backend.capabilities.steps
    return bool(steps and steps.keeps_spaces is False and "token_ids" not in backend.handles)


def _is_preamble(event: Event) -> bool:
    if isinstance(event, Extra):
        return event.place != "message"
    return isinstance(event, Usage | Logprobs)
