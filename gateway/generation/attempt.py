"""One exchange with one replica: the pump from its socket to the stages, and its deadlines."""

import asyncio
from collections.abc import Callable

from gateway.core.backend import Backend, EncodedRequest
from gateway.core.errors import ReplicaError, ReplicaTimeout
from gateway.core.events import Backpressure, Event, Extra, Usage
from gateway.core.http import Exchange
from gateway.core.sse import EventReader
from gateway.generation.model import Model
from gateway.routing.pool import Lease

# A replica that is about to end by itself gets this long, for its usage and its connection's sake.
_LINGER = 0.05


class Overdue(ReplicaTimeout):
    """The answer was flowing, but took longer than `timeouts.total`. Another would, too."""


class Attempt:
    __slots__ = (
        "_backend",
        "_backlog",
        "_body",
        "_decode",
        "_ends",
        "_exchange",
        "_heard",
        "_lease",
        "_loop",
        "_model",
        "_producing",
        "_reader",
        "_room",
        "_status",
        "_stream",
        "_take",
        "_timer",
    )

    def __init__(
        self,
        model: Model,
        lease: Lease,
        backend: Backend,
        take: Callable[[list[Event]], Backpressure],
    ) -> None:
        self._model = model
        self._lease = lease
        self._backend = backend
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._room = model.limits.max_answer
        self._reader: EventReader | None = None
        self._body: list[bytes] = []
        self._backlog: Backpressure = None
        self._producing = False

    async def run(self, upstream: EncodedRequest) -> None:
        """Returns at the clean end of the answer, or once `wind_down` has ended it."""
        self._stream = upstream.stream
        self._decode = upstream.decoder.decode
        timeouts = self._model.config.timeouts
        self._heard = self._loop.time()
        self._ends = self._heard + timeouts.total
        first_check = timeouts.total
        if upstream.stream:
            first_check = min(first_check, timeouts.first_token, timeouts.idle)
        endpoint = self._lease.replica.endpoint
        self._exchange: Exchange = self._model.transport.send(endpoint, upstream.request, self)
        del upstream.request  # A stream may stay open for long.
        self._timer = self._loop.call_later(first_check, self._check_deadlines)
        self._lease.on_frozen = self._leave_frozen
        try:
            await self._exchange
            self._deliver(self._last_events() + upstream.decoder.finish())
        except _WoundDown:
            pass
        finally:
            self._timer.cancel()
            self._lease.on_frozen = None
            del self._take, self._exchange  # They refer back to this.

    def wind_down(self, *, at_once: bool) -> None:
        """Nothing more is needed from the replica."""
        if at_once:
            self._exchange.abort(_WoundDown())
        else:
            self._timer.cancel()
            self._timer = self._loop.call_later(_LINGER, self._exchange.abort, _WoundDown())

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status
        self._lease.heard()
        if self._stream and status == 200:
            content_type = headers.get(b"content-type", b"")
            if b"application/json" not in content_type and b"html" not in content_type:
                self._reader = EventReader(self._model.limits.max_event)

    def on_body(self, data: bytes) -> Backpressure:
        self._lease.heard()
        self._room -= len(data)
        if self._room < 0:
            limit = self._model.limits.max_answer
            raise ReplicaError(f"The answer is larger than {limit} bytes (limits.max_answer).")
        if self._reader is None:
            self._body.append(data)
            return None
        events: list[Event] = []
        try:
            for document in self._reader.feed(data):
                events += self._decode(document)
        finally:
            # What came before an error counts, as it would have in a read of its own.
            self._backlog = self._deliver(events)
        if self._producing:
            self._heard = self._loop.time()
        return self._backlog

    def _last_events(self) -> list[Event]:
        if self._reader is not None:
            unfinished = self._reader.unfinished
            return self._decode(unfinished) if unfinished else []
        body = b"".join(self._body)
        if self._status != 200:
            raise self._backend.failure(self._status, body)
        if body.startswith(b"data:"):
            # Events, under a content type that says otherwise.
            documents = EventReader(self._model.limits.max_event).feed(body + b"\n\n")
            return [event for document in documents for event in self._decode(document)]
        if not body:
            raise ReplicaError("The replica's answer is empty.")
        return self._decode(body)

    def _deliver(self, events: list[Event]) -> Backpressure:
        if not events:
            return None
        if not self._producing and not all(isinstance(e, Extra | Usage) for e in events):
            self._producing = True
            self._lease.produced()
        return self._take(events)

    def _leave_frozen(self) -> None:
        self._exchange.abort(ReplicaTimeout("The replica has stopped responding."))

    def _check_deadlines(self) -> None:
        """One timer, set again when it rings early, costs less than one for each token."""
        timeouts, now = self._model.config.timeouts, self._loop.time()
        if self._backlog is not None:
            # The silence was ours: reading has been paused for a slow client.
            self._heard = now
            self._backlog = None if self._backlog.done() else self._backlog
        setting = "idle" if self._producing else "first_token"
        patience = getattr(timeouts, setting) if self._stream else timeouts.total
        if now >= self._ends - 0.001:
            late = Overdue if self._producing else ReplicaTimeout
            message = f"The replica did not finish within {timeouts.total:g} s (timeouts.total)."
            self._exchange.abort(late(message))
        elif now >= self._heard + patience - 0.001:
            message = f"The replica sent no token for {patience:g} s (timeouts.{setting})."
            self._exchange.abort(ReplicaTimeout(message))
        else:
            due = min(self._ends, self._heard + patience, now + timeouts.idle)
            self._timer = self._loop.call_later(due - now, self._check_deadlines)


class _WoundDown(Exception):
    pass
