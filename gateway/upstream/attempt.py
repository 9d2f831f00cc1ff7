"""One try on one replica: its deadlines, its size limit and its back-pressure."""

import asyncio
import contextlib
from typing import Protocol

from gateway.core.errors import ReplicaError, ReplicaTimeout
from gateway.core.events import Backpressure
from gateway.core.http import OWN_STALL, Exchange, HttpRequest, HttpResponse, Receiver, fetch
from gateway.core.stats import AttemptStats
from gateway.routing.pool import Lease
from gateway.upstream.context import RequestContext

# A replica that is about to end by itself gets this long, for its usage and its connection's sake.
_LINGER = 0.05
# A read of this size has batched enough, and a pause after it would only slow the stream.
_FULL_READ = 32_768


class Overdue(ReplicaTimeout):
    """The answer was flowing, but took longer than `timeouts.total`. Another would, too."""


class Reader(Receiver, Protocol):
    """Makes sense of a replica's bytes. It knows their framing, which the attempt does not."""

    producing: bool  # Whether output has come, and not only headers or keep-alives.

    def on_end(self) -> None:
        """The body has ended cleanly."""


class Attempt:
    """A request's turn on the replica of `lease`: one HTTP exchange, or a few in a row."""

    __slots__ = (
        "_backpressure",
        "_cancel",
        "_context",
        "_ends",
        "_exchange",
        "_heard",
        "_interval",
        "_loop",
        "_model",
        "_reader",
        "_room",
        "_stood_still",
        "_stream",
        "_timer",
        "lease",
        "stats",
    )

    def __init__(self, context: RequestContext, lease: Lease, stats: AttemptStats) -> None:
        self.lease = lease
        self.stats = stats
        self._context = context
        self._model = context.target.model
        self._loop = asyncio.get_running_loop()

    def send(
        self,
        request: HttpRequest,
        reader: Reader,
        *,
        stream: bool = False,
        interval: float = 0,
        cancel: HttpRequest | None = None,
    ) -> None:
        """Begin an exchange; `wait` must follow. Output is read at most once in `interval`.

        A `stream` owes its first output within `timeouts.first_token`. Any other answer may be
        silent until all of its work is done. `cancel` is sent if the exchange ends early.
        """
        model, timeouts = self._model, self._model.config.timeouts
        self._reader, self._stream, self._interval = reader, stream, interval
        self._cancel = cancel
        self._room = model.limits.max_answer
        self._stood_still = False
        self._backpressure: Backpressure = None
        self._heard = self._loop.time()
        self._ends = self._heard + timeouts.total
        request.headers += self._context.upstream_headers()
        self._exchange: Exchange = model.transport.send(self.lease.replica.endpoint, request, self)
        first_check = min(timeouts.total, timeouts.first_token, timeouts.idle)
        self._timer = self._loop.call_later(first_check, self._check_deadlines)
        self.lease.on_frozen = self._leave_frozen

    async def wait(self) -> None:
        """Return at the clean end of the answer, or once `stop` has ended it."""
        try:
            await self._exchange
            self._cancel = None
            self._reader.on_end()
        except _Stopped:
            pass
        finally:
            self.stats.produced |= self._reader.producing
            self._timer.cancel()
            if self._cancel:
                self._model.in_background(self._send_cancel(self._cancel))
            self.lease.on_frozen = None
            del self._reader, self._exchange  # They refer back to this.

    async def fetch(self, request: HttpRequest) -> HttpResponse:
        """One exchange whose answer is kept whole, whatever its status."""
        response = _WholeResponse(self._model.limits.max_answer)
        self.send(request, response)
        await self.wait()
        return response

    def stop(self, *, at_once: bool) -> None:
        """End the exchange without an error: nothing more is needed from the replica."""
        if at_once:
            self._exchange.abort(_Stopped())
        else:
            self._timer.cancel()
            self._timer = self._loop.call_later(_LINGER, self._exchange.abort, _Stopped())

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.stats.status = status
        self.lease.heard()
        self._reader.on_head(status, headers)

    def on_body(self, data: bytes) -> Backpressure:
        self.lease.heard()
        self._room -= len(data)
        if self._room < 0:
            limit = self._model.limits.max_answer
            raise ReplicaError(f"The answer is larger than {limit} bytes (limits.max_answer).")
        reader = self._reader
        self._backpressure = backpressure = reader.on_body(data)
        if not reader.producing:
            return backpressure
        if not self.stats.produced:
            self.stats.produced = True
            self.lease.produced()
        self._heard = self._loop.time()
        if self._interval and backpressure is None and len(data) < _FULL_READ:
            backpressure = self._loop.create_future()
            self._loop.call_later(self._interval, backpressure.set_result, None)
            self._heard += self._interval
        return backpressure

    async def _send_cancel(self, request: HttpRequest) -> None:
        model, endpoint = self._model, self.lease.replica.endpoint
        with contextlib.suppress(ReplicaError):  # Then the work ends at its limit.
            await fetch(model.transport, endpoint, request, model.config.timeouts.idle)

    def _leave_frozen(self) -> None:
        self._exchange.abort(ReplicaTimeout("The replica has stopped responding."))

    def _check_deadlines(self) -> None:
        """One timer, set again when it rings early, costs less than one for each token."""
        timeouts, now = self._model.config.timeouts, self._loop.time()
        if self._backpressure is not None:
            # The silence was ours: reading has been paused for a slow client.
            self._heard = now
            self._backpressure = None if self._backpressure.done() else self._backpressure
        producing = self._reader.producing
        setting = "idle" if producing else "first_token" if self._stream else "total"
        patience = getattr(timeouts, setting)
        overdue = now - min(self._ends, self._heard + patience)
        self._stood_still = overdue > OWN_STALL and not self._stood_still
        if self._stood_still:
            # This process could not listen. The answer may be in the socket, or the request unsent.
            self._heard, self._ends = now, max(self._ends, now + min(overdue, patience))
        if now >= self._ends - 0.001:
            late = Overdue if producing else ReplicaTimeout
            message = f"The replica did not finish within {timeouts.total:g} s (timeouts.total)."
            self._exchange.abort(late(message))
        elif now >= self._heard + patience - 0.001:
            message = f"The replica sent no token for {patience:g} s (timeouts.{setting})."
            self._exchange.abort(ReplicaTimeout(message))
        else:
            due = min(self._ends, self._heard + patience, now + timeouts.idle)
            self._timer = self._loop.call_later(due - now, self._check_deadlines)


class _WholeResponse(HttpResponse):
    """A `Reader` that only collects."""

    producing = False

    def on_end(self) -> None:
        pass


class _Stopped(Exception):
    """Ends an exchange that is no longer needed."""
