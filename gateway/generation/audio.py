"""Relays an audio request, and its answer as it comes."""

import asyncio
from typing import Protocol

from gateway.backends.audio import reported_usage, whole_events
from gateway.backends.engines import ENGINES
from gateway.backends.failures import openai_failure
from gateway.core.audio import AudioBody
from gateway.core.capabilities import Capabilities
from gateway.core.errors import ReplicaError, ReplicaTimeout, Unsupported
from gateway.core.events import Backpressure
from gateway.core.http import HttpRequest
from gateway.core.parameters import Json
from gateway.core.record import Record
from gateway.generation.errand import ByKind, Errand, WholeResponse
from gateway.generation.model import Model
from gateway.routing.pool import Lease

EVENTS = b"text/event-stream"
_WHOLE = (b"application/json", b"text/plain")


class Outlet(Protocol):
    """Takes one `whole`; or a `start`, any `write`s, and an `end`."""

    def whole(self, headers: dict[bytes, bytes], body: bytes) -> None: ...

    def start(self, headers: dict[bytes, bytes]) -> None: ...

    def write(self, data: bytes) -> Backpressure: ...

    def end(self, data: bytes) -> None: ...


class AudioRelay(Errand[str]):
    """The plan for a replica is the model's name on it."""

    def __init__(
        self,
        model: Model,
        adapter: str | None,
        record: Record,
        path: str,
        body: AudioBody,
        fields: Json,
        outlet: Outlet,
    ) -> None:
        def name_on(known: Capabilities) -> str:
            if known.engine not in ENGINES:
                raise Unsupported(
                    f"The model '{model.name}' does not serve audio: Triton has no {path}.",
                    param="model",
                )
            return adapter or known.model

        super().__init__(model, adapter, record, ByKind(name_on))
        self._path, self._body, self._fields, self._outlet = path, body, fields, outlet
        self._answer: _Answer | None = None

    @property
    def has_written(self) -> bool:
        return self._answer is not None and self._answer.has_written

    async def recover(self, error: ReplicaError) -> bool:
        return not self.has_written

    async def carry_out(self, lease: Lease, plan: str) -> None:
        data = self._body.written(plan, self._fields)
        request = HttpRequest("POST", self._path, data, self._body.content_type)
        timeouts = self.model.config.timeouts
        try:
            # Nothing need come of an unstreamed request until all of its work is done.
            async with asyncio.timeout(timeouts.first_token if self.record.stream else None) as due:
                self._answer = answer = _Answer(self, lease, self._outlet, due)
                try:
                    await self.exchange(lease, request, answer)
                finally:
                    answer.due = None
        except TimeoutError:
            setting = "idle" if self.has_written else "first_token"
            patience = getattr(timeouts, setting)
            raise ReplicaTimeout(
                f"The replica sent nothing for {patience:g} s (timeouts.{setting})."
            ) from None
        self.check_status(request, answer, openai_failure)
        if answer.has_written:
            self._outlet.end(bytes(answer.body))
        else:
            self.record.usage = reported_usage(answer.body)
            self._outlet.whole(answer.headers, bytes(answer.body))


class _Answer(WholeResponse):
    """Keeps an error or a transcript, so that another replica can be tried; passes on the rest."""

    def __init__(
        self, relay: AudioRelay, lease: Lease, outlet: Outlet, due: asyncio.Timeout
    ) -> None:
        super().__init__(lease, relay.model.limits.max_answer)
        self.has_written = False
        self.due: asyncio.Timeout | None = due
        self._outlet = outlet
        self._record = relay.record
        self._idle = relay.model.config.timeouts.idle
        self._max_event = relay.model.limits.max_event

    def on_body(self, data: bytes) -> Backpressure:
        super().on_body(data)
        content_type = self.headers.get(b"content-type", b"")
        if self.status != 200 or content_type.startswith(_WHOLE):
            return None
        if content_type.startswith(EVENTS):
            data = self._events()
        else:
            self.body.clear()
        if not data:
            return None
        if not self.has_written:
            self.has_written = True
            self.lease.produced()
            self._outlet.start(self.headers)
        backlog = self._outlet.write(data)
        # While a slow client has reading paused, the silence is not the replica's.
        self._expect_more(None if backlog else self._idle)
        if backlog:
            backlog.add_done_callback(lambda _: self._expect_more(self._idle))
        return backlog

    def _events(self) -> bytes:
        """Only whole ones are passed on, so that an error event can follow any of them."""
        events = whole_events(self.body)
        if len(self.body) > self._max_event:
            raise ReplicaError(
                f"An event is larger than {self._max_event} bytes (limits.max_event)."
            )
        for line in events.splitlines() if b'"usage"' in events else ():
            self._record.usage = reported_usage(line.removeprefix(b"data:")) or self._record.usage
        return events

    def _expect_more(self, seconds: float | None) -> None:
        if self.due and not self.due.expired():
            self.due.reschedule(seconds and asyncio.get_running_loop().time() + seconds)
