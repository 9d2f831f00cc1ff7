"""Probes one replica, over and over, and tells its health what came of it."""

import asyncio
import logging
from collections.abc import Callable

from gateway.core.capabilities import Prober
from gateway.core.errors import GatewayError, ReplicaBusy, ReplicaTimeout, ReplicaUnreachable
from gateway.core.redaction import redact
from gateway.routing.health import State
from gateway.routing.replica import Replica

logger = logging.getLogger(__name__)

# A replica that fails its probes is asked at least this often, so that its return is noticed.
_RECHECK = 1.0
_TIMER_RESOLUTION = 0.001


class Monitor:
    def __init__(
        self,
        replica: Replica,
        prober: Prober,
        interval: float,
        clock: Callable[[], float],
        on_probed: Callable[[Replica], None],
    ) -> None:
        self.replica = replica
        self._prober = prober
        self._interval = interval
        self._clock = clock
        self._on_probed = on_probed
        self._loop: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[None] | None = None
        self._reads = replica.stats.reads
        self._outputs = replica.stats.outputs

    def start(self) -> None:
        if self._loop is None:
            self._loop = asyncio.create_task(self._repeat(self.probe()))

    def stop(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are still winding down."""
        return [task for task in (self._loop, self._probe) if task and task.cancel()]

    def probe(self) -> asyncio.Task[None]:
        """The probe under way, or else a new one."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_once())
        return self._probe

    async def _repeat(self, probe: asyncio.Task[None]) -> None:
        time = asyncio.get_running_loop().time
        while True:
            began = time()
            await asyncio.wait([probe])
            while (left := began + self._period - time()) > _TIMER_RESOLUTION:
                await asyncio.sleep(min(left, _RECHECK))
            probe = self.probe()

    @property
    def _period(self) -> float:
        if self.replica.health.passes_probes:
            return self._interval
        return min(self._interval, _RECHECK)

    async def _probe_once(self) -> None:
        health, stats = self.replica.health, self.replica.stats
        known = health.known
        began = self._clock()
        self._reads = stats.reads
        try:
            found = await (self._prober.check(known) if known else self._prober.identify())
        except GatewayError as error:
            redact(error, self.replica.endpoint)
            self._report(error, began)
        except Exception as error:
            message = f"The probe failed with {type(error).__name__}."
            if message != health.last_error:
                logger.exception("Probing %s failed.", self.replica.name)
            health.probe_failed(State.DOWN, message)
        else:
            health.probe_passed(found, identified=known is None)
        self._outputs = stats.outputs
        health.review(self._clock())
        self._on_probed(self.replica)

    def _report(self, error: GatewayError, began: float) -> None:
        health, stats = self.replica.health, self.replica.stats
        now = self._clock()
        # A host that has lost power lets the connection time out. A prompt refusal is different:
        # it may come from a server that is shutting down, and still finishing its requests.
        unanswered = isinstance(error, ReplicaTimeout) or (
            isinstance(error, ReplicaUnreachable)
            and now - began >= 0.9 * self.replica.endpoint.connect_timeout
        )
        if unanswered and stats.reads == self._reads:
            health.probe_timed_out(began, now, error.message)
        elif unanswered or (isinstance(error, ReplicaBusy) and stats.outputs != self._outputs):
            health.probe_excused()
        else:
            absence = State.LOADING if isinstance(error, ReplicaBusy) else State.DOWN
            health.probe_failed(absence, error.message)
