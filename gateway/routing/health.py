"""Whether a replica should get requests, judged from its probes and its answers. No I/O."""

import enum
import logging
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from gateway.core.capabilities import Capabilities
from gateway.core.errors import Outcome
from gateway.core.parameters import Json
from gateway.routing.stats import AnswerHistory, ReplicaStats

if TYPE_CHECKING:
    from gateway.routing.lease import Lease

logger = logging.getLogger(__name__)

_FAILURES_TO_EJECT = 3
_SILENT_PROBES_TO_FREEZE = 3
_ERRORS_KEPT = 5

# The pause before a trial request. It stays short because probes can miss a quick restart.
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 4.0
# A request that never ends holds up the next trial for this long.
_TRIAL_TIME = 60.0

# A request counts as unanswered once it has waited this long, and three times as long as usual.
_SHORTEST_WAIT = 0.5
_USUAL_WAITS = 3

# A slow prefill, in bytes of prompt a second, and the most silence that it excuses.
_PREFILL_RATE = 10_000
_LONGEST_PREFILL = 60.0

SILENCE_TO_STALL = 12.0
STALLED_TO_MOVE = 2.0


class State(enum.IntEnum):
    """A replica's condition, in order of promise for when none is healthy."""

    HEALTHY = enum.auto()
    SUSPECT = enum.auto()  # Silent, and perhaps only busy. It is shown as healthy.
    EJECTED = enum.auto()  # Probes pass, but requests failed.
    STALLED = enum.auto()  # Probes pass, but its engine hangs.
    UNRESPONSIVE = enum.auto()  # A probe timed out.
    DRAINING = enum.auto()  # It finishes its requests, and asks for no more.
    LOADING = enum.auto()
    DOWN = enum.auto()
    FROZEN = enum.auto()
    STARTING = enum.auto()  # Not probed yet.


class Silence:
    """For how long a replica has owed output and shown no sign of work."""

    __slots__ = ("_answers_then", "_outputs", "_pool", "_stats", "ends", "since", "unanswered")

    def __init__(self, stats: ReplicaStats, pool: AnswerHistory) -> None:
        self.since = 0.0
        self.ends = 0  # How many silences have ended, to tell one from the next.
        self.unanswered = 0  # Requests sent meanwhile, also those whose clients gave up.
        self._stats = stats
        self._pool = pool
        self._outputs = stats.outputs
        self._answers_then = 0

    @property
    def is_owed_output(self) -> bool:
        return bool(self.unanswered or self._stats.leases)

    @property
    def peer_answers(self) -> int:
        """The answers that other replicas have begun meanwhile."""
        return self._pool.answers - self._answers_then

    @property
    def fair_wait(self) -> float:
        """How long a request must have waited for its silence to mean anything."""
        return max(_SHORTEST_WAIT, _USUAL_WAITS * self._pool.usual_wait)

    @property
    def is_broken(self) -> bool:
        """Whether output has come since it began."""
        return self._stats.outputs != self._outputs

    def length(self, now: float) -> float:
        """Its seconds so far, or 0 if the replica owes nothing."""
        return now - self.since if self.is_owed_output and not self.is_broken else 0.0

    def excusable(self, now: float) -> float:
        """The silence that the work in hand, or the pool's past, would explain."""
        sizes = (lease.request.size for lease in self._stats.leases if not lease.producing)
        prefill = min(max(sizes, default=0) / _PREFILL_RATE, _LONGEST_PREFILL)
        return max(prefill, self._pool.longest_silence(now))

    def add_request(self, now: float) -> None:
        if not self.unanswered and len(self._stats.leases) <= 1:
            self.since, self._answers_then = now, self._pool.answers
        self.unanswered += 1

    def end(self, now: float) -> None:
        """Start counting afresh."""
        self.since, self._answers_then = now, self._pool.answers
        self._outputs = self._stats.outputs
        self.unanswered = 0
        self.ends += 1


class Health:
    """One replica's state. Its monitor, its watchdog and its leases report what they see."""

    def __init__(self, label: str, stats: ReplicaStats, pool: AnswerHistory) -> None:
        self.state = State.STARTING
        self.healthy = False
        self.capabilities: Capabilities | None = None
        self.last_error = ""
        self.busy = False  # Whether it has refused a request since it last took one.
        self.recoveries = 0  # How often it has turned healthy, or restarted.
        self.silence = Silence(stats, pool)
        self.pool = pool
        self.probed_at = -math.inf
        self.stalled_at = -math.inf
        self.has_counters = False  # Whether its metrics show the engine's progress.
        self.streams_usage = False  # Whether one of its streams has been seen to report usage.
        # Each is called when a request is sent. There are two during a reload.
        self.watchers: list[Callable[[], None]] = []
        self._label = label
        self._stats = stats
        self._errors: list[Json] = []  # The latest first.
        self._since = time.time()

        # Why it must be identified before it serves again, if it must.
        self._absence: State | None = State.STARTING
        self._silent_probes = 0
        self._last_silent_probe = -math.inf

        self._failures = 0
        self._unavailable_at = -math.inf
        self._ejected = False
        self._pause = _FIRST_PAUSE
        self._trial_at = 0.0

        self._hang: State | None = None  # Suspect or stalled.
        self._awaits_canary = False  # If so, no client's request is risked as a trial.

    @property
    def passes_probes(self) -> bool:
        return self.state <= State.STALLED

    @property
    def failing(self) -> bool:
        """Whether its probes fail, or enough requests in a row to eject it."""
        return not self.passes_probes or self._failures >= _FAILURES_TO_EJECT

    @property
    def is_near_ejection(self) -> bool:
        return self._failures >= _FAILURES_TO_EJECT - 1

    @property
    def known(self) -> Capabilities | None:
        """Its capabilities, unless it has been away and may now be another server."""
        return self.capabilities if self._absence is None else None

    def status(self) -> Json:
        """Its state and since when, and its latest errors. Times are in seconds since 1970."""
        shown = _shown(self.state)
        return {
            "state": shown.name.lower(),
            "healthy": shown is State.HEALTHY,
            "since": self._since,
            "suspect": self.state is State.SUSPECT,
            "last_error": self.last_error,
            "errors": [dict(error) for error in self._errors],
        }

    def admits(self, now: float) -> bool:
        """Whether it is healthy or due for a trial request."""
        self.review(now)
        if self._hang is State.SUSPECT or self._awaits_canary:
            return False
        return self.healthy or (self.passes_probes and now >= self._trial_at)

    def should_leave(self, lease: "Lease", now: float) -> bool:
        """Whether one of its requests had better go to another replica."""
        sent = lease.sent
        if now - sent < lease.patience and not lease.producing:
            return False
        if self.state is not State.STALLED:
            return self.state is State.FROZEN
        if sent > self.stalled_at:
            return now - sent >= SILENCE_TO_STALL + STALLED_TO_MOVE  # A trial gets a fair chance.
        return now - self.stalled_at >= STALLED_TO_MOVE

    def review(self, now: float) -> None:
        """Notice output. Tokens are only counted as they pass, so that they cost little."""
        if self.silence.is_broken:
            self.showed_progress(now)

    # What the monitor reports.

    def probe_passed(self, capabilities: Capabilities, *, identified: bool) -> None:
        """Record a good probe. It `identified` the server if it asked afresh what that is."""
        if capabilities != self.capabilities:
            self.capabilities = capabilities
        self._silent_probes = 0
        if identified:
            # It may have restarted, which earns it a trial at once.
            self.recoveries += self._ejected
            self._absence = None
            self._failures = 0
            self._pause = _FIRST_PAUSE
            self._trial_at = 0.0
        self._update()

    def probe_failed(self, absence: State, error: str) -> None:
        """Record a probe that found it down, loading or draining."""
        self._absence = absence
        self._silent_probes = 0
        self._note_error(error)
        self._update()

    def lost_model(self, error: str) -> None:
        """Record that it holds another model. Unlike one that is down, it is no last resort."""
        self.capabilities = None
        self.probe_failed(State.DOWN, error)

    def probe_timed_out(self, began: float, now: float, error: str) -> None:
        """Record a probe timeout during which no request received data."""
        if began < self._last_silent_probe:
            return  # During a reload, two pools report the same silence.
        self._last_silent_probe = now
        self._silent_probes += 1
        frozen = self._silent_probes >= _SILENT_PROBES_TO_FREEZE
        if self._absence is State.STARTING or (frozen and self._absence is None):
            self._absence = State.UNRESPONSIVE
        self._note_error(error)
        self._update()

    def probe_excused(self) -> None:
        """Record a probe that came to nothing while the replica was at work on requests."""
        self._silent_probes = 0
        if self._absence is State.UNRESPONSIVE and self.capabilities is not None:
            self._absence = None
        self._update()

    # What the watchdog reports.

    def showed_progress(self, now: float) -> None:
        """Record that its engine works: a token came, or a counter moved."""
        self.silence.end(now)
        if self._hang is not None:
            if self._hang is State.STALLED:
                self._trial_at = now
            self._hang, self._awaits_canary = None, False
            self._update()

    def suspect(self) -> None:
        """Let other replicas have the new requests, until this one shows progress."""
        if self._hang is None:
            self._hang = State.SUSPECT
            self.silence.unanswered += 1  # The canary.
            self._update()

    def stall(self, now: float, error: str, *, awaits_canary: bool) -> None:
        """Take it out as hung. Without a canary, a trial request is its way back."""
        if self._hang is not State.STALLED:
            self._hang, self.stalled_at = State.STALLED, now
            self._note_error(error)
            self._plan_trial(now)
        self._awaits_canary = awaits_canary
        self._update()

    # What leases report.

    def request_sent(self, now: float) -> None:
        """Record a new lease, which is a trial unless the replica is healthy."""
        if self.silence.is_broken:
            self.showed_progress(now)
        self.silence.add_request(now)
        if not self.healthy:
            self._trial_at = now + _TRIAL_TIME
        for wake in self.watchers:
            wake()

    def answer_began(self, sent: float, now: float, *, trial: bool) -> None:
        """Record a request's first output."""
        self.pool.record(now - sent)
        self.busy = False
        if self._hang is not None or 0 < self._silent_probes < _SILENT_PROBES_TO_FREEZE:
            self.pool.record_silence(now - max(sent, self.silence.since), now)
        self.showed_progress(now)
        if trial and self._ejected:
            # Until an answer is whole, one more failure ejects it again.
            self._ejected = False
            self._failures = _FAILURES_TO_EJECT - 1
            self._update()

    def answer_ended(self, seconds: float) -> None:
        """Record a whole answer, which ends a run of failures."""
        self.pool.record_duration(seconds)
        if not self._ejected:
            self._failures = 0
            self._pause = _FIRST_PAUSE

    def request_lost(
        self, outcome: Outcome, error: str, sent: float, now: float, *, trial: bool
    ) -> None:
        """Record a request that ended without a whole answer, through whoever's fault."""
        self.review(now)
        silence = self.silence
        if silence.unanswered and sent >= silence.since:
            if outcome is Outcome.TIMED_OUT:
                self.stall(now, error, awaits_canary=self._awaits_canary)
            elif outcome is not Outcome.NEUTRAL or now - sent < silence.fair_wait:
                silence.unanswered -= 1  # It answered with an error, or was given no time.

        if outcome in (Outcome.NEUTRAL, Outcome.BUSY):
            self.busy |= outcome is Outcome.BUSY
            if trial:
                self._trial_at = now
        else:
            self._note_error(error or f"A request ended as {outcome.value}.")
            if outcome is Outcome.UNREACHABLE:
                self._absence = State.DOWN
            else:
                self._count_failure(now, trial)
        if self._hang is State.STALLED:
            self._plan_trial(now)
        self._update()

    # What failover reports.

    def was_unavailable(self, error: str, now: float) -> None:
        """Record a 503. It counts as a failure, unless work that was taken shows a full queue."""
        self._note_error(error)
        if not any(
            lease.producing or lease.sent <= self._unavailable_at for lease in self._stats.leases
        ):
            self._unavailable_at = now
            self._count_failure(now, trial=now >= self._trial_at)
            self._update()

    def pardon(self) -> None:
        """Forget its failures in a row, since it has shown that it works."""
        self._failures, self._ejected, self._pause = 0, False, _FIRST_PAUSE
        self._update()

    def _count_failure(self, now: float, trial: bool) -> None:
        self._failures += 1
        if self._ejected and trial:
            self._failures = max(self._failures, _FAILURES_TO_EJECT)
        elif self._ejected or self._failures < _FAILURES_TO_EJECT:
            return
        self._ejected = True
        self._trial_at = now + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _plan_trial(self, now: float) -> None:
        # Requests that still wait there are as good as a trial.
        self._trial_at = now + (_TRIAL_TIME if self._stats.leases else _LONGEST_PAUSE)

    def _note_error(self, error: str) -> None:
        """An error that repeats keeps one entry, so that it does not push the others out."""
        self.last_error = error
        earlier = sum(entry["count"] for entry in self._errors if entry["error"] == error)
        others = [entry for entry in self._errors if entry["error"] != error]
        latest = {"time": time.time(), "error": error, "count": earlier + 1}
        self._errors = [latest, *others][:_ERRORS_KEPT]

    def _update(self) -> None:
        before, self.state = self.state, self._judge()
        self.healthy = self.state is State.HEALTHY
        if _shown(self.state) is _shown(before):
            return
        self._since = time.time()
        if self.state <= State.SUSPECT:
            self.recoveries += 1
            logger.info("%s is healthy.", self._label)
        else:
            logger.warning("%s is %s: %s", self._label, self.state.name.lower(), self.last_error)

    def _judge(self) -> State:
        if self._silent_probes >= _SILENT_PROBES_TO_FREEZE:
            return State.FROZEN
        if self._absence is not None:
            return self._absence
        if self._silent_probes:
            return State.UNRESPONSIVE
        if self._ejected and self._hang is not State.STALLED:
            return State.EJECTED
        return self._hang or State.HEALTHY


def _shown(state: State) -> State:
    return State.HEALTHY if state is State.SUSPECT else state
