"""What each replica is working on, and what its answers have shown of its speed. No I/O.

Work is measured in bytes of prompt that the replica has probably not cached. A job is *pending*
until its first output. For a stream that is the prefill, and any wait for a slot. For an
unstreamed answer it is all of the job, so the two kinds are learned apart.
"""

from dataclasses import dataclass

# How many samples each average remembers.
_POOL_MEMORY = 64
_SPEED_MEMORY = 16
_QUEUEING_MEMORY = 8
# One odd sample, such as a pause or a cache miss, counts as at most this multiple of its forecast.
_MAX_SURPRISE = 4.0
# A replica counts as average until its samples outweigh this many usual requests.
_PRIOR = 1.0
# Samples of a replica that is passed over lose half their weight in this many rounds of the pool.
_STALE_ROUNDS = 16
# Smaller differences of speed are taken for noise.
_NOISE = 1.25
_TINY = 1e-9


@dataclass(slots=True, eq=False)
class Job:
    """One request on one replica, sent by this process or by another."""

    load: "ReplicaLoad"
    backlog: "Backlog"
    size: int  # Of the whole prompt.
    work: int
    low: bool  # Its priority.
    sent: float
    depth: int = 0  # The jobs that were pending when it was sent,
    ahead: float = 0.0  # and the work that they had left.
    began: float | None = None


class LatencyModel:
    """A pool's time to the first output of a job with nothing ahead: `base + slope * work`."""

    __slots__ = ("_covariance", "_variance", "base", "latency", "samples", "slope", "work")

    def __init__(self) -> None:
        self.samples = 0
        # Until the first answer, only the proportions matter.
        self.latency, self.work = 0.1, 4096.0
        self.base, self.slope = 0.0, self.latency / self.work
        self._variance = self._covariance = 0.0

    def learn(self, work: int, latency: float) -> None:
        """One step of a least-squares fit that forgets."""
        self.samples += 1
        # The first samples are soon outweighed, since a cold start is slow.
        step = max(3 / (self.samples + 2), 1 / _POOL_MEMORY)
        more_work, more_latency = work - self.work, max(latency, _TINY) - self.latency
        self.work += step * more_work
        self.latency += step * more_latency
        self._variance = (1 - step) * (self._variance + step * more_work * more_work)
        self._covariance = (1 - step) * (self._covariance + step * more_work * more_latency)
        # While all jobs are of one size, latency is taken to be in proportion to work.
        steepest, doubt = self.latency / self.work, 0.01 * self.work * self.work
        slope = (self._covariance + doubt * steepest) / (self._variance + doubt)
        self.slope = min(max(slope, 0.0), steepest)
        self.base = self.latency - self.slope * self.work


class Backlog:
    """One replica's pending jobs of one kind, and how much they delay a newcomer.

    `delay` is what finds the saturation point. It stays near zero while the replica runs its jobs
    side by side, and rises when they begin to wait for one another.
    """

    __slots__ = (
        "_ahead",
        "_excess",
        "_expected",
        "_head_due",
        "_head_time",
        "_head_work",
        "_observed",
        "_sampled_at",
        "baseline",
        "busy_since",
        "caution",
        "crowded",
        "delay",
        "depth",
        "handicap",
        "jobs",
        "model",
        "slowness",
        "work",
    )

    def __init__(self, model: LatencyModel) -> None:
        self.model = model
        self.jobs: dict[Job, None] = {}  # An ordered set.
        self.work = 0
        self.busy_since = 0.0
        self.slowness = 1.0  # Its latency with nothing ahead, as a multiple of the pool's.
        self.handicap = 1.0  # The same, less what may be noise.
        # The same, but quick to rise: slower answers must not be mistaken for queueing.
        self.baseline = 1.0
        self.delay = 0.0  # Seconds of waiting for each byte of work ahead.
        self.depth = 0.0  # The most pending jobs with which it has lately answered.
        self.crowded = 0  # Its answers since the last that had nothing ahead.
        self.caution = 0  # For so many more answers, it counts as a replica that can saturate.
        self._observed = self._expected = self._excess = self._ahead = 0.0
        self._sampled_at = 0
        self._head_work, self._head_time, self._head_due = 0, 1.0, 0.0

    def remaining(self, now: float) -> float:
        """The pending work, less what the oldest job has probably got through."""
        if not self.jobs:
            return 0.0
        left = (self._head_due - now) / self._head_time
        return self.work - self._head_work * (1 - left if left > 0 else 1)

    def overdue(self, now: float) -> float:
        """The seconds by which the oldest job has taken over twice its forecast."""
        late = now - self._head_due - self._head_time
        return late if late > 0 and self.jobs else 0.0

    def add(self, job: Job) -> None:
        """Take a job that has just been sent, and note in it what it has ahead."""
        job.depth, job.ahead = len(self.jobs), self.remaining(job.sent)
        self.jobs[job] = None
        self.work += job.work
        if not job.depth:
            self.busy_since = job.sent
            self._start(job, job.sent)

    def remove(self, job: Job, now: float) -> None:
        """Take out a job that has had its first output, or has ended without."""
        was_head = job is next(iter(self.jobs))
        del self.jobs[job]
        self.work -= job.work
        if was_head and self.jobs:
            self._start(next(iter(self.jobs)), now)

    def learn(self, job: Job, latency: float) -> None:
        """Learn speed from a job that had nothing ahead, and queueing from any other."""
        model = self.model
        expected = model.base + model.slope * job.work
        keep = 1 - 1 / _QUEUEING_MEMORY
        self.depth = max(self.depth * keep, job.depth + 1)
        self.caution -= self.caution > 0
        if job.depth:
            self.crowded += 1
            self._excess = self._excess * keep + latency - self.baseline * expected
            self._ahead = self._ahead * keep + job.ahead
            self.delay = max(self._excess, 0.0) / (self._ahead + model.work / 2)
            return
        self.crowded, measured = 0, latency
        if model.samples >= _QUEUEING_MEMORY:
            latency = min(latency, _MAX_SURPRISE * self.slowness * (expected + model.latency))
            keep = 1 - 1 / _SPEED_MEMORY
            self._observed = self._observed * keep + latency
            self._expected = self._expected * keep + expected
            self._judge_speed()
        model.learn(job.work, latency)
        ratio = measured / (model.base + model.slope * job.work)
        self.baseline = max(ratio, (self.baseline + ratio) / 2)
        self._sampled_at = model.samples

    def age(self, replicas: int) -> None:
        """Let old samples fade, so that a replica that was once slow is tried again."""
        if self.model.samples - self._sampled_at > _STALE_ROUNDS * replicas:
            self._sampled_at = self.model.samples
            self._observed /= 2
            self._expected /= 2
            self._judge_speed()

    def _judge_speed(self) -> None:
        prior = _PRIOR * self.model.latency
        self.slowness = (self._observed + prior) / (self._expected + prior)
        self.handicap = min(max(self.slowness / _NOISE, 1), self.slowness * _NOISE)

    def _start(self, job: Job, now: float) -> None:
        self._head_work = job.work
        self._head_time = self.slowness * (self.model.base + self.model.slope * job.work)
        self._head_due = now + self._head_time


class ReplicaLoad:
    """All that is on one replica, as far as the gateway's processes and its own metrics tell."""

    __slots__ = (
        "allowance",
        "cache_size",
        "cache_start",
        "demand",
        "foreign",
        "foreign_waiting",
        "is_home",
        "jobs",
        "low_jobs",
        "low_sent",
        "low_time",
        "name",
        "placed",
        "prefill_ends",
        "size",
        "streams",
        "weight",
        "wholes",
        "written",
    )

    def __init__(self, name: str, streams: LatencyModel, wholes: LatencyModel) -> None:
        self.name = name
        self.weight = 1.0  # As a multiple of the pool's mean.
        self.streams = Backlog(streams)
        self.wholes = Backlog(wholes)
        self.jobs = self.low_jobs = 0
        self.placed = 0  # All jobs so far.
        self.size = 0  # Of the jobs' prompts, which fill its KV cache.
        self.prefill_ends = 0.0  # A guess, for unstreamed jobs, whose prefill cannot be seen.
        self.written = 0.0  # All work so far: the clock by which its cache forgets.
        self.cache_start = 0.0  # What was written up to then has gone with a restart.

        self.is_home = True  # Whether this process has the first claim on it.

        # From its metrics.
        self.cache_size = float("inf")
        self.foreign = self.foreign_waiting = 0.0  # Requests that bypassed the gateway.

        # For low-priority work.
        self.demand = 0.0  # The usual number of other jobs.
        self.allowance = 1.0  # The share of its time that such work may have.
        self.low_sent = self.low_time = 0.0  # When the latest such job came, and the time it takes.

    @property
    def pending(self) -> int:
        """How many jobs have had no output yet."""
        return len(self.streams.jobs) + len(self.wholes.jobs)

    def is_due_for_low(self, now: float) -> bool:
        """Whether the latest low-priority job has been paid for, at the present allowance."""
        if self.allowance in (0, 1):
            return self.allowance == 1
        return (now - self.low_sent) * self.allowance >= self.low_time

    def forget_cache(self) -> None:
        """Call when the replica has gone down."""
        self.cache_start = self.written


class Loads(dict[str, ReplicaLoad]):
    """By replica name. One that has left may still be asked for, by requests from before."""

    def __init__(self, streams: LatencyModel, wholes: LatencyModel) -> None:
        self._models = streams, wholes

    def __missing__(self, name: str) -> ReplicaLoad:
        return self.setdefault(name, ReplicaLoad(name, *self._models))
