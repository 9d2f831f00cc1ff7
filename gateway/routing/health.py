"""Whether a replica should get requests, judged from its probes and its answers. No I/O."""

import enum
import logging

from gateway.core.capabilities import Capabilities
from gateway.core.errors import Outcome
from gateway.routing.stats import LatencyAverage, ReplicaStats

logger = logging.getLogger(__name__)

_FAILURES_TO_EJECT = 3
_SILENT_PROBES_TO_FREEZE = 3

# The pause before a trial request. It stays short because probes can miss a quick restart.
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 4.0
# A request that never ends holds up the next trial for this long.
_TRIAL_TIME = 60.0

# One unanswered request may be a long generation; a brief silence may be a garbage collection.
_UNANSWERED_TO_STALL = 2
_PEER_ANSWERS_TO_STALL = 4
_USUAL_WAITS_TO_STALL = 3
_SECONDS_TO_STALL = 0.5


class State(enum.IntEnum):
    """In order of promise, for when no replica is healthy."""

    HEALTHY = enum.auto()
    EJECTED = enum.auto()  # Probes pass, but requests failed.
    STALLED = enum.auto()  # Probes pass, but it produces nothing.
    UNRESPONSIVE = enum.auto()  # A probe timed out.
    LOADING = enum.auto()
    DOWN = enum.auto()
    FROZEN = enum.auto()
    STARTING = enum.auto()  # Not probed yet.


class Health:
    def __init__(self, label: str, stats: ReplicaStats, pool_pace: LatencyAverage) -> None:
        self.state = State.STARTING
        self.healthy = False
        self.capabilities: Capabilities | None = None
        self.last_error = ""
        self.busy = False  # Whether it has refused a request since it last took one.
        self.recoveries = 0  # How often it has turned healthy.
        self._label = label
        self._stats = stats
        self._pool_pace = pool_pace
        self._latency = LatencyAverage()

        # Why it must be identified before it serves again, if it must.
        self._absence: State | None = State.STARTING
        self._silent_probes = 0
        self._last_silent_probe = float("-inf")

        self._failures = 0
        self._ejected = False
        self._pause = _FIRST_PAUSE
        self._trial_at = 0.0

        self._stalled = False
        self._outputs_seen = stats.outputs
        self._unanswered = 0  # Requests sent since its last output.
        self._silent_since = 0.0
        self._pool_answers_then = 0

    @property
    def passes_probes(self) -> bool:
        return self.state <= State.STALLED

    @property
    def failing(self) -> bool:
        return not self.passes_probes or self._failures >= _FAILURES_TO_EJECT

    @property
    def known(self) -> Capabilities | None:
        """Its capabilities, unless it has been away and may now be another server."""
        return self.capabilities if self._absence is None else None

    def admits(self, now: float) -> bool:
        """Whether it is healthy or due for a trial request."""
        self._notice_output(now)
        return self.healthy or (self.passes_probes and now >= self._trial_at)

    def review(self, now: float) -> None:
        """Apply the rule for stalling, which no single event sets off."""
        self._notice_output(now)
        if (
            self._unanswered >= _UNANSWERED_TO_STALL
            and self._pool_pace.answers - self._pool_answers_then >= _PEER_ANSWERS_TO_STALL
            and now - self._silent_since >= self._patience
            and not self._stalled
        ):
            self.last_error = "It produces nothing while other replicas answer."
            self._stall(now)
            self._update()

    def probe_passed(self, capabilities: Capabilities, *, identified: bool) -> None:
        if capabilities != self.capabilities:
            self.capabilities = capabilities
        self._silent_probes = 0
        if identified:
            # It may have restarted, which earns it a trial at once.
            self._absence = None
            self._failures = 0
            self._pause = _FIRST_PAUSE
            self._trial_at = 0.0
        self._update()

    def probe_failed(self, absence: State, error: str) -> None:
        self._absence = absence
        self._silent_probes = 0
        self.last_error = error
        self._update()

    def probe_timed_out(self, began: float, now: float, error: str) -> None:
        """Nothing else came from the replica either."""
        if began < self._last_silent_probe:
            return  # During a reload, two pools report the same silence.
        self._last_silent_probe = now
        self._silent_probes += 1
        frozen = self._silent_probes >= _SILENT_PROBES_TO_FREEZE
        if self._absence is State.STARTING or (frozen and self._absence is None):
            self._absence = State.UNRESPONSIVE
        self.last_error = error
        self._update()

    def probe_excused(self) -> None:
        """The probe came to nothing, but the replica is at work on requests."""
        self._silent_probes = 0
        if self._absence is State.UNRESPONSIVE and self.capabilities is not None:
            self._absence = None
        self._update()

    def request_sent(self, now: float) -> None:
        if not self._unanswered:
            self._silent_since = now
            self._pool_answers_then = self._pool_pace.answers
            self._outputs_seen = self._stats.outputs
        self._unanswered += 1
        if not self.healthy:
            self._trial_at = now + _TRIAL_TIME

    def answer_began(self, sent: float, now: float, *, trial: bool) -> None:
        self._latency.record(now - sent)
        self._pool_pace.record(now - sent)
        self.busy = False
        self._notice_output(now)
        if trial and self._ejected:
            # Until an answer is whole, one more failure ejects it again.
            self._ejected = False
            self._failures = _FAILURES_TO_EJECT - 1
            self._update()

    def answer_ended(self) -> None:
        if not self._ejected:
            self._failures = 0
            self._pause = _FIRST_PAUSE

    def request_lost(
        self, outcome: Outcome, error: str, sent: float, now: float, *, trial: bool
    ) -> None:
        """A request ended without a whole answer, through whoever's fault."""
        self._notice_output(now)
        in_silence = self._unanswered > 0 and sent >= self._silent_since
        if in_silence and outcome is Outcome.TIMED_OUT:
            self._stalled = True
        elif in_silence and now - sent < self._patience:
            self._unanswered -= 1  # It was given no time to answer.

        if outcome in (Outcome.NEUTRAL, Outcome.BUSY):
            self.busy |= outcome is Outcome.BUSY
            if trial:
                self._trial_at = now
        else:
            self.last_error = error or f"A request ended as {outcome.value}."
            self._stats.failures += 1
            if outcome is Outcome.UNREACHABLE:
                self._absence = State.DOWN
            else:
                self._count_failure(now, trial)
        if self._stalled:
            self._stall(now)
        self._update()

    @property
    def _patience(self) -> float:
        latency = self._latency if self._latency.answers else self._pool_pace
        return max(_SECONDS_TO_STALL, _USUAL_WAITS_TO_STALL * latency.usual_wait)

    def _count_failure(self, now: float, trial: bool) -> None:
        self._failures += 1
        if self._ejected and trial:
            self._failures = max(self._failures, _FAILURES_TO_EJECT)
        elif self._ejected or self._failures < _FAILURES_TO_EJECT:
            return
        self._ejected = True
        self._trial_at = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _stall(self, now: float) -> None:
        # Requests that still wait there are as good as a trial.
        self._stalled = True
        self._trial_at = now + (_TRIAL_TIME if self._stats.leases else _LONGEST_PAUSE)

    def _notice_output(self, now: float) -> None:
        if self._stats.outputs != self._outputs_seen:
            self._outputs_seen = self._stats.outputs
            self._unanswered = 0
            if self._stalled:
                self._stalled = False
                self._trial_at = now
                self._update()

    def _update(self) -> None:
        state = self._judge()
        if state is self.state:
            return
        self.state = state
        self.healthy = state is State.HEALTHY
        if self.healthy:
            self.recoveries += 1
            logger.info("%s is healthy.", self._label)
        else:
            logger.warning("%s is %s: %s", self._label, state.name.lower(), self.last_error)

    def _judge(self) -> State:
        if self._silent_probes >= _SILENT_PROBES_TO_FREEZE:
            return State.FROZEN
        if self._absence is not None:
            return self._absence
        if self._silent_probes:
            return State.UNRESPONSIVE
        if self._stalled:
            return State.STALLED
        return State.EJECTED if self._ejected else State.HEALTHY
