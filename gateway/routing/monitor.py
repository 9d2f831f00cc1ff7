"""Probes one replica, over and over, and tells its health what came of it."""

import asyncio
import logging
import random
from collections.abc import Callable
from weakref import WeakSet

from gateway.core.capabilities import Capabilities, Prober
from gateway.core.errors import (
    GatewayError,
    ReplicaBusy,
    ReplicaNotReady,
    ReplicaTimeout,
    ReplicaUnreachable,
    WrongModel,
)
from gateway.core.redaction import redact
from gateway.routing.health import Health, State
from gateway.routing.replica import Replica
from gateway.routing.watchdog import Examiner, Watchdog, WatchedPool

logger = logging.getLogger(__name__)

# A replica that fails its probes is asked at least this often, so that its return is noticed.
_RECHECK = 1.0
_TIMER_RESOLUTION = 0.001
# Probes a second, by all workers together, of pools that nobody uses.
_IDLE_PROBE_RATE = 25
_IDLE_AFTER = 60.0


class ProbeBudget:
    """Keeps the cost of an idle gateway the same, however many replicas and workers it has."""

    def __init__(self) -> None:
        self.replicas: WeakSet[Health] = WeakSet()
        self.workers = 1

    @property
    def idle_period(self) -> float:
        """The seconds between two probes of an unused replica that keep within the budget."""
        return len(self.replicas) * self.workers / _IDLE_PROBE_RATE


class Pacer:
    """Times one pool's periodic work: as configured while it is in use, else within the budget."""

    def __init__(
        self, budget: ProbeBudget, clock: Callable[[], float], has_queue: Callable[[], bool]
    ) -> None:
        self.budget = budget
        self._clock = clock
        self._has_queue = has_queue
        self._used_at = float("-inf")
        self._resting: dict[object, asyncio.Future[None]] = {}

    async def rest(self, owner: object, began: float, interval: Callable[[], float]) -> None:
        """Wait until the period that `began` is over."""
        loop = asyncio.get_running_loop()
        spread = random.uniform(0.5, 1.5)  # What started together must not stay together.
        while (
            left := began + self._period(interval(), spread) - self._clock()
        ) > _TIMER_RESOLUTION:
            alarm = self._resting[owner] = loop.create_future()
            timer = loop.call_later(left, self.wake, owner)
            try:
                await alarm
            finally:
                timer.cancel()
                self._resting.pop(owner, None)

    def wake(self, owner: object) -> None:
        """Have the owner's period worked out again."""
        if (alarm := self._resting.get(owner)) and not alarm.done():
            alarm.set_result(None)

    def note_use(self) -> None:
        """Go back to the configured rate."""
        was_idle, self._used_at = self._is_idle, self._clock()
        if was_idle:
            for owner in self._resting:
                self.wake(owner)

    @property
    def _is_idle(self) -> bool:
        return self._clock() - self._used_at > _IDLE_AFTER and not self._has_queue()

    def _period(self, interval: float, spread: float) -> float:
        stretched = self.budget.idle_period
        if stretched > interval and self._is_idle:
            return max(interval, spread * stretched)
        return interval


class Monitor:
    """One replica's probes, and its watchdog."""

    def __init__(
        self,
        replica: Replica,
        prober: Prober,
        interval: float,
        clock: Callable[[], float],
        on_probed: Callable[[Replica], None],
        admit: Callable[[Replica, Capabilities], bool],
        examiner: Examiner,
    ) -> None:
        """`admit` judges the model that a probe has found, as `Agreement.admit` does."""
        self.replica = replica
        self.watchdog: Watchdog | None = None
        self._prober = prober
        self._admit = admit
        self._admitted = False
        self._examiner = examiner
        self._interval = interval
        self._clock = clock
        self._on_probed = on_probed
        self._pool: WatchedPool | None = None
        self._loop: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[None] | None = None
        self._reads = replica.stats.reads
        self._outputs = replica.stats.outputs

    def start(self, pool: WatchedPool, pacer: Pacer) -> None:
        """Begin probing and watching, unless that has begun."""
        if self._loop is None:
            self._pool = pool
            self.watchdog = Watchdog(
                self.replica, self._examiner, pool, self._clock, self._on_probed
            )
            self._loop = asyncio.create_task(self._repeat(pacer))

    def stop(self) -> list[asyncio.Task[None]]:
        """Stop probing and watching. Returns the tasks that are still winding down."""
        watchdog, self.watchdog = self.watchdog, None
        own = [task for task in (self._loop, self._probe) if task and task.cancel()]
        return own + (watchdog.stop() if watchdog else [])

    def probe(self) -> asyncio.Task[None]:
        """The probe under way, or else a new one."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._probe_once())
        return self._probe

    async def _repeat(self, pacer: Pacer) -> None:
        health = self.replica.health
        if pacer.budget.idle_period > self._interval:
            # A reload must not probe a large fleet all at once.
            await pacer.rest(self.replica.name, health.probed_at, self._period)
        while True:
            began = self._clock()
            await asyncio.wait([self.probe()])
            await pacer.rest(self.replica.name, began, self._period)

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
            if found is not health.capabilities or not self._admitted:
                self._admitted = self._admit(self.replica, found)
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
        health.probed_at = began
        self._outputs = stats.outputs
        health.review(self._clock())
        self._on_probed(self.replica)
        is_new = known is None and health.passes_probes
        if is_new and self.watchdog and self._pool and self._pool.has_alternative:
            await self.watchdog.read_progress()  # To learn whether it has counters.

    def _report(self, error: GatewayError, began: float) -> None:
        health, stats = self.replica.health, self.replica.stats
        now = self._clock()
        # A host that has lost power lets the connection time out. A prompt refusal is different:
        # it may come from a server that is shutting down, and still finishing its requests.
        unanswered = isinstance(error, ReplicaTimeout) or (
            isinstance(error, ReplicaUnreachable)
            and now - began >= 0.9 * self.replica.endpoint.connect_timeout
        )
        # Some servers answer nothing else while they generate.
        at_work = stats.reads != self._reads or (
            stats.leases and health.silence.length(now) < health.silence.excusable(now)
        )
        if isinstance(error, WrongModel):
            health.lost_model(error.message)
        elif isinstance(error, ReplicaNotReady):
            state = State.DRAINING if self._is_leaving() else State.LOADING
            health.probe_failed(state, error.message)
        elif unanswered and not at_work:
            health.probe_timed_out(began, now, error.message)
        elif unanswered or (isinstance(error, ReplicaBusy) and stats.outputs != self._outputs):
            health.probe_excused()
        else:
            absence = State.LOADING if isinstance(error, ReplicaBusy) else State.DOWN
            health.probe_failed(absence, error.message)

    def _is_leaving(self) -> bool:
        """Whether a replica that is not ready is shutting down, and not starting."""
        health, known = self.replica.health, self.replica.health.known
        if known is None:
            return health.state is State.DRAINING
        return known.traits.drains or bool(self.replica.stats.leases)
