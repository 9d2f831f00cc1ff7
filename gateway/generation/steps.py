"""Turns the steps of a steered answer into requests to the replica. `chat/guiding` plans them."""

from dataclasses import replace

from gateway.chat.guiding import Steering, demands_of
from gateway.core.concurrency import off_loop_if_large
from gateway.core.events import Event, Finish, Stage, Text
from gateway.core.parameters import Json
from gateway.generation.fitting import BYTES_A_TOKEN, PreparedRequest
from gateway.generation.preparing import Translation


class Steps:
    """The progress of one choice whose request has demands: its current step, and tokens so far."""

    __slots__ = (
        "_choice",
        "_planned_for",
        "_prefix_tokens",
        "_steering",
        "_stops",
        "_translation",
        "tokens",
    )

    def __init__(self, translation: Translation, prepared: PreparedRequest, choice: int) -> None:
        assert prepared.demands
        chat = prepared.chat
        self._translation = translation
        self._choice = choice
        self._planned_for = prepared
        self._steering = Steering(
            prepared.demands,
            chat.plan.turn(chat.text) if chat else None,
            choice,
            can_guide=prepared.can_guide,
            streams=translation.request.stream,
        )
        self._stops = translation.answer_stops(prepared)  # One for all steps.
        self._prefix_tokens = self._count_prefix()
        self.tokens = 0  # Generated in the steps that are over.

    @property
    def has_next(self) -> bool:
        """Whether the current step is over, and the answer is not."""
        return self._steering.is_between_steps and not (self._stops and self._stops.stopped)

    async def advance(self, tokens: int) -> None:
        """Go on to the next step, after one that generated `tokens`."""
        self.tokens += tokens
        size = len(self._steering.step.prefix)
        self._prefix_tokens = await off_loop_if_large(size, self._count_prefix)
        self._steering.begin_step()

    def can_move_to(self, prepared: PreparedRequest) -> bool:
        """Whether another replica could take the steps that were planned for this one."""
        planned = self._planned_for
        is_alike = (prepared.chat is None) == (planned.chat is None)
        return is_alike and (prepared.can_guide or not planned.can_guide)

    def stages(self, prepared: PreparedRequest) -> list[Stage]:
        """What the events of the current step pass through."""
        step = self._steering.step
        stages = [*self._translation.stages(prepared, self._choice, step), self._steering]
        return [*stages, self._stops] if self._stops else stages

    def request(self, prepared: PreparedRequest) -> PreparedRequest:
        """`prepared`, with the prompt, the guide and the token limit of the current step."""
        step, outgoing = self._steering.step, prepared.outgoing
        fields = step.applied_to(outgoing.fields)
        if step.prefix:
            fields = fields | {"prompt": self._extended(fields["prompt"], step.prefix)}
            fields |= self._limits(prepared)
        if step.stop:
            fields = fields | {"stop": [*fields.get("stop", ()), step.stop]}
        # Only a stream can be left when the model turns out not to reason. Triton sends one anyway.
        stream = outgoing.stream or (bool(step.stop) and prepared.backend.api != "triton")
        counts_live = outgoing.continuous_usage and not self.tokens
        outgoing = replace(outgoing, fields=fields, stream=stream, continuous_usage=counts_live)
        return replace(prepared, outgoing=outgoing)

    def _extended(self, prompt: str | list[int], prefix: str) -> str | list[int]:
        if isinstance(prompt, str):
            return prompt + prefix
        tokenizer = self._translation.model.tokenizer
        assert tokenizer  # It has truncated the prompt.
        return prompt + tokenizer.encode(prefix, False)

    def _limits(self, prepared: PreparedRequest) -> Json:
        """The client's limits cover the text that was kept, and not our markup or failed tries."""
        fields, kept = prepared.outgoing.fields, min(self.tokens, self._prefix_tokens)
        limit = fields["max_tokens"] - kept
        context = self._translation.model.context_length((prepared.backend.capabilities,))
        if context and prepared.prompt_tokens is not None:
            # One more, since the joined text may split into other tokens than its parts.
            limit = min(limit, context - prepared.prompt_tokens - self._prefix_tokens - 1)
        limits = {"max_tokens": max(limit, 0)}
        if fields.get("min_tokens"):
            limits["min_tokens"] = max(min(fields["min_tokens"] - kept, limit), 0)
        return limits

    def _count_prefix(self) -> int:
        prefix, tokenizer = self._steering.step.prefix, self._translation.model.tokenizer
        if prefix and tokenizer:
            return tokenizer.count(prefix)
        return len(prefix.encode()) // BYTES_A_TOKEN


def steps_after(
    translation: Translation, prepared: PreparedRequest, raw: str, choice: int
) -> Steps | None:
    """For a plain answer that has ended in calls: its steps, if the model may have more to call.

    They are made only now, and catch up on the `raw` text, so that no token pays for them.
    """
    chat = prepared.chat
    if chat is None or not chat.plan.turn(chat.text).quotes_arguments(raw):
        return None
    demands = demands_of(translation.request, is_relayed=False, always=True)
    steps = Steps(translation, replace(prepared, demands=demands), choice)
    events: list[Event] = [Text(choice, raw), Finish(choice, "stop")]
    for stage in steps.stages(prepared):
        events = stage.feed(events)
    return steps if steps.has_next else None
