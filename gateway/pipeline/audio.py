"""Requests for a transcript or for speech: relayed by the model's name, and never cached."""

import random
from functools import cached_property, partial
from typing import Protocol

from gateway.backends.audio import AudioReader, AudioSink
from gateway.backends.failures import openai_failure
from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.errors import Unsupported
from gateway.core.events import Usage
from gateway.core.http import Body, HttpRequest
from gateway.core.large_json import dump
from gateway.core.parameters import Json
from gateway.core.stats import GenerationStats
from gateway.models.catalog import Target
from gateway.pipeline.fields import BYTES_A_TOKEN, apply_settings
from gateway.pipeline.lifecycle import Operation
from gateway.upstream.attempt import Attempt
from gateway.upstream.context import RequestContext
from gateway.upstream.planned import PlannedTask, Plans

# What a transcript is expected to take. A recording's size says little about that.
_USUAL_TRANSCRIPT = 256


class AudioBody(Protocol):
    """A request's body, which is passed on unread but for its fields."""

    content_type: str
    fields: Json  # A form's are its texts, and True for each file.

    def written(self, model: str, fields: Json) -> Body:
        """The body for that model. `fields` may leave out, replace or add to its own."""


class AudioOperation(Operation):
    """An `action` of the audio API: transcriptions, translations or speech."""

    falls_back = True

    def __init__(self, action: str, model: str, body: AudioBody, sink: AudioSink) -> None:
        super().__init__(model, body.fields)
        self.path = f"/v1/audio/{action}"
        self.body = body
        self.sink = sink
        self.settled = body.fields
        self.reader: AudioReader | None = None  # That of the latest attempt.
        streams = body.fields.get("stream") in (True, "true", "True", "TRUE", "1")
        self.stream = streams or body.fields.get("stream_format") == "sse"
        self._speaks = action == "speech"

    @property
    def committed(self) -> bool:
        return self.reader is not None and self.reader.producing

    def conversation(self) -> bytes:
        """Each request stands alone. Its fields would not tell one recording from another."""
        return random.randbytes(16)

    def expected_tokens(self, config: ModelConfig) -> int:
        return self._spoken_tokens if self._speaks else _USUAL_TRANSCRIPT

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        self.settled, dropped = apply_settings(self.fields, target.model.config, lambda *_: True)
        return dropped

    async def execute(self, context: RequestContext, stats: GenerationStats) -> None:
        await _Relay(self, context, stats).perform()
        stats.usage = self.reader.usage if self.reader else None

    def used_tokens(self) -> Usage:
        """The text that was spoken or heard stands for the work."""
        if self._speaks:
            return Usage(self._spoken_tokens, 0)
        return Usage(0, self.reader.size // BYTES_A_TOKEN if self.reader else 0)

    @cached_property
    def _spoken_tokens(self) -> int:
        return len(dump(self.fields.get("input"))) // BYTES_A_TOKEN + 1


class _Relay(PlannedTask[str]):
    """Sends the request to a replica. The plan for a replica is the model's name on it."""

    def __init__(
        self, operation: AudioOperation, context: RequestContext, stats: GenerationStats
    ) -> None:
        target = context.target

        def name_on(capabilities: Capabilities) -> str:
            if capabilities.traits.protocol == "triton":
                raise Unsupported(
                    f"The model '{target.model.name}' does not serve audio: "
                    f"Triton has no {operation.path}.",
                    param="model",
                )
            return capabilities.name_for(target.adapter)

        super().__init__(context, stats, Plans(name_on))
        self._operation = operation

    async def carry_out(self, attempt: Attempt, plan: str) -> None:
        operation, limits = self._operation, self.context.target.model.limits
        data = await off_loop_if_heavy(partial(operation.body.written, plan, operation.settled))
        capabilities = attempt.lease.replica.capabilities
        path = capabilities.path(operation.path) if capabilities else operation.path
        request = HttpRequest("POST", path, data, operation.body.content_type)
        operation.reader = reader = AudioReader(operation.sink, limits.max_answer, limits.max_event)
        attempt.send(request, reader, stream=operation.stream)
        try:
            await attempt.wait()
        finally:
            self.committed = reader.producing
        self.check_status(operation.path, reader, openai_failure)
        reader.finish()

    def can_fall_back(self) -> bool:
        return not self._operation.committed and super().can_fall_back()
