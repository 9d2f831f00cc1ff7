"""`balance: adaptive`: send a request where it will be answered soonest, or hold it back. No I/O.

Every constant here is a proportion. Times and sizes come from what the pool has measured.
"""

import math
from collections.abc import Collection, Sequence

from gateway.core.engines import EngineMetrics
from gateway.core.parameters import Json
from gateway.routing.load import Backlog, Job, LatencyModel, Loads, ReplicaLoad
from gateway.routing.prefixes import Fingerprint, PrefixIndex
from gateway.routing.replica import Replica

_BYTES_A_TOKEN = 4
_MIN_WORK = 64  # Even a cached prompt takes a step.
_MEMORY = 64

# A prefill also delays those who come after it, and stalls each answer that is under way.
_OWN_WEIGHT = 3.0
_STALL_WEIGHT = 0.06
# Every token reads the KV cache of all running prompts.
_CONTEXT_WEIGHT = 0.003
# A second of the rest of the answer matters less than a second before its first token.
_DECODE_WEIGHT = 0.04
_CROWD_WEIGHT = 0.03  # What one more running request adds to an answer's time.
# Processes that choose at the same moment would all take the same idle replica. So each has its
# home replicas, and counts this many usual prefills against the others.
_COLLISION_RISK = 2.0
_TIE = 0.02  # Smaller differences of cost are ties.
# The part of an unstreamed answer's time that is taken to be prefill, until streams tell.
_PREFILL_SHARE = 0.15

# A replica is saturated when a newcomer would wait there for this many usual latencies. Unstreamed
# answers slow one another down long before throughput stops rising, so they get more.
_STREAM_PATIENCE = 0.3
_WHOLE_PATIENCE = 3.0
_FLOWING = 0.05
_MIN_PATIENCE = 0.025  # Seconds. Holding a request back would cost more than it saves.
# A saturated replica's prefills are let run out once in this many rounds. Otherwise one slow sample
# could make a standing queue look like its normal speed.
_REMEASURE = 8
# Slow start: pending jobs may reach twice what the replica has answered with, plus this many.
_CAUTIOUS_WINDOW = 4  # For low priority, and where requests have lately queued.
_WINDOW = 32
_WINDOW_DOUBLES = 0.5  # Seconds. Silence is no proof of a queue, so this window grows with time.

# Beside other work, low priority gets this share of the capacity that is left, or at least of all.
_LOW_SHARE = 0.6
_MIN_LOW_SHARE = 0.05
_MAX_STRETCH = 8.0
_NO_DEMAND = 0.05

# The work that requests earlier in the queue have chosen to wait with, for each replica.
Plans = dict[ReplicaLoad, float]


class Adaptive:
    """One model's view of its replicas' load, caches and speed. It outlives reloads."""

    def __init__(self) -> None:
        self.duration = 0.0  # Of a usual job.
        self._decode = 0.0  # From a usual stream's first token to its end.
        self._streams, self._wholes = LatencyModel(), LatencyModel()
        self.loads = Loads(self._streams, self._wholes)
        self._index: PrefixIndex[ReplicaLoad] = PrefixIndex()
        self._looked_up: Fingerprint | None = None  # One choice asks several times.
        self._found: tuple[int, dict[ReplicaLoad, int]] = 0, {}
        self._ended = self._streams_ended = 0
        self._place_among_peers = 0, 1
        self._urgent_work = 0.0  # Not of low priority, since the last allotment.
        self._urgent_use = 0.0  # How many replicas such work keeps busy with prefill.
        self._allotted_at = -math.inf
        self._first_sent = math.inf

    def enrol(self, replicas: Collection[Replica]) -> None:
        """Follow a change of the pool's members."""
        for name in self.loads.keys() - {replica.name for replica in replicas}:
            if not self.loads[name].jobs:
                del self.loads[name]
        weights = [replica.weight for replica in replicas if replica.weight]
        mean_weight = sum(weights) / len(weights) if weights else 1.0
        for replica in replicas:
            self.loads[replica.name].weight = replica.weight / mean_weight or 1.0
        self._index.resize(len(replicas))
        self.divide(*self._place_among_peers)

    def divide(self, position: int, processes: int) -> None:
        """Choose the home replicas of the process at this position among the busy ones."""
        self._place_among_peers = position, processes
        turns = max(min(processes, len(self.loads)), 1)
        for number, name in enumerate(sorted(self.loads)):
            self.loads[name].is_home = number % turns == position % turns

    def cached(self, prompt: Fingerprint) -> tuple[int, dict[ReplicaLoad, int]]:
        """The bytes of the prompt that any replica holds, and those replicas that hold more."""
        if prompt is self._looked_up:
            return self._found
        common, runs = self._index.find(prompt.hashes)
        held = {}
        for end, holders in runs:
            for load, stamp in holders.items():
                if stamp > load.cache_start and load.written - stamp < load.cache_size:
                    held[load] = end
        self._looked_up, self._found = prompt, (common, held)
        return self._found

    def best(
        self,
        candidates: Sequence[Replica],
        prompt: Fingerprint,
        streamed: bool,
        now: float,
        plans: Plans,
    ) -> list[Replica]:
        """The candidates, about equal, on which the request would cost everybody the least time."""
        size, (common, held) = prompt.size, self.cached(prompt)
        rate, loads = self._prefill_rate(), self.loads
        usual_work = (self._streams if streamed else self._wholes).work
        # Costs are in bytes of work, so times are divided by the rate.
        decode = _DECODE_WEIGHT * (self._decode if streamed else self._wholes.latency) / rate
        per_job = _CROWD_WEIGHT * decode + _CONTEXT_WEIGHT * usual_work
        best: list[Replica] = []
        lowest = highest = math.inf  # Costs between these tie with the best.
        for replica in candidates:
            load = loads[replica.name]
            own = size + _MIN_WORK - held.get(load, common)
            cost = _OWN_WEIGHT * own
            if jobs := load.jobs + load.foreign:
                busy = jobs * (per_job + _STALL_WEIGHT * own) + _CONTEXT_WEIGHT * load.size
                if load.streams.jobs:
                    busy += load.streams.remaining(now) + load.streams.overdue(now) / rate
                if load.wholes.jobs:
                    prefill = load.prefill_ends - now if load.prefill_ends > now else 0
                    busy += (prefill + load.wholes.delay * load.wholes.work) / rate
                if load.foreign_waiting:
                    busy += load.foreign_waiting * usual_work
                if load.low_jobs:
                    busy += decode * min(load.allowance / (1.01 - load.allowance), _MAX_STRETCH)
                if load in plans:
                    busy += plans[load]
                cost += busy / load.weight
            if not load.is_home and 2 * own > size:
                cost += _COLLISION_RISK * usual_work
            backlog = load.streams if streamed else load.wholes
            if backlog.handicap != 1:
                cost = (cost + decode) * backlog.handicap - decode
                backlog.age(len(loads))
            if cost < lowest:
                margin = abs(cost) * _TIE
                best, lowest, highest = [replica], cost - margin, cost + margin
            elif cost <= highest:
                best.append(replica)
        return best

    def plan(self, replica: Replica, prompt: Fingerprint, plans: Plans) -> None:
        """Note that a request waits for this replica, so that those behind it count it."""
        load = self.loads[replica.name]
        plans[load] = plans.get(load, 0) + self._uncached(load, prompt) + _MIN_WORK

    def has_room(self, replica: Replica, streamed: bool, low: bool, now: float) -> bool:
        """Whether the replica is short of saturation, and may have work of this priority."""
        load = self.loads[replica.name]
        if low and not load.is_due_for_low(now):
            return False
        backlog = load.streams if streamed else load.wholes
        if not backlog.jobs:
            return True
        wait = backlog.delay * backlog.remaining(now)
        if wait > _MIN_PATIENCE and wait > self._patience(backlog):
            backlog.caution = _MEMORY
            return False
        if (
            backlog.caution
            and backlog.crowded > _REMEASURE * backlog.depth
            and self._flows(backlog)
        ):
            return False
        if low and streamed:  # Its prefills cannot be overtaken once sent, so it grows by steps.
            return len(backlog.jobs) < backlog.depth + 1
        beyond = len(backlog.jobs) - 2 * backlog.depth
        if low or backlog.caution:
            return beyond < _CAUTIOUS_WINDOW
        if beyond < _WINDOW:
            return True
        return math.log2(beyond / _WINDOW) < (now - backlog.busy_since) / _WINDOW_DOUBLES

    def recheck_after(self) -> float:
        """How soon a saturated replica may have room, without any news from it."""
        model = self._streams if self._streams.samples else self._wholes
        return min(max(_STREAM_PATIENCE * model.latency, _MIN_PATIENCE) / 3, _WINDOW_DOUBLES / 2)

    def forecast(self, prompt: Fingerprint) -> float:
        """The seconds of prefill that a prompt needs on the replica that holds most of it."""
        common, held = self.cached(prompt)
        return self._prefill_rate() * (prompt.size - max(held.values(), default=common))

    def place(
        self, load: ReplicaLoad, prompt: Fingerprint, streamed: bool, low: bool, now: float
    ) -> Job:
        """Count a request that has just been sent, and remember its prefix."""
        work = self._uncached(load, prompt) + _MIN_WORK
        backlog = load.streams if streamed else load.wholes
        job = Job(load, backlog, prompt.size, work, low, now)
        backlog.add(job)
        if not self._ended:
            self._first_sent = min(self._first_sent, now)
        load.jobs += 1
        load.placed += 1
        load.size += job.size
        load.written += work
        self._index.add(prompt.hashes, load, load.written)
        self._looked_up = None
        if not streamed:
            load.prefill_ends = max(load.prefill_ends, now) + self._prefill_rate() * work
        if not low:
            self._urgent_work += work
            return job
        load.low_jobs += 1
        load.low_sent, load.low_time = now, self._occupancy(backlog, work)
        return job

    def begin(self, job: Job, latency: float, now: float) -> None:
        """The job's first output has come, `latency` seconds after it was sent."""
        job.began = now
        job.backlog.remove(job, now)
        job.backlog.learn(job, latency)
        if job.low and job.sent == (load := job.load).low_sent:
            load.low_time = min(load.low_time, latency)  # It may have beaten its forecast.

    def end(self, job: Job, answered: bool, now: float) -> None:
        """The job has left its replica, with a whole answer or without."""
        load = job.load
        load.jobs -= 1
        load.low_jobs -= job.low
        load.size -= job.size
        if job.began is None:
            job.backlog.remove(job, now)
        elif answered and not (job.low and self._urgent_use):
            self._ended += 1
            self.duration += (now - job.sent - self.duration) / min(self._ended, _MEMORY)
            if job.backlog is load.streams:
                self._streams_ended += 1
                self._decode += (now - job.began - self._decode) / min(self._streams_ended, _MEMORY)

    def hear(self, load: ReplicaLoad, metrics: EngineMetrics, jobs: int, pending: int) -> None:
        """Take in a replica's metrics. Up to `jobs` and `pending` of its requests were ours."""
        if metrics.cache_tokens:
            load.cache_size = metrics.cache_tokens * _BYTES_A_TOKEN
        waiting, running = metrics.waiting or 0, metrics.running or 0
        if waiting > _CAUTIOUS_WINDOW:
            load.streams.caution = load.wholes.caution = _MEMORY
        load.foreign = max(waiting + running - jobs, 0)
        load.foreign_waiting = min(max(waiting - pending, 0), load.foreign)

    def allot(self, replicas: Sequence[Replica], now: float) -> None:
        """Decide which replicas low-priority work may use.

        Its prefills stall every answer beside them, so it gets a few replicas whole, and not a
        part of each. Those with the most other work are kept from it.
        """
        elapsed = now - self._allotted_at
        # Until a job has ended, a usual one lasts at least as long as the first has.
        duration = self.duration or max(now - self._first_sent, 0)
        if elapsed < max(duration / 8, _MIN_PATIENCE):
            return
        self._allotted_at = now
        step = 1 - math.exp(-elapsed / max(4 * duration, _MIN_PATIENCE))
        use = self._urgent_work * self._prefill_rate() / elapsed
        self._urgent_use += step * (use - self._urgent_use)
        self._urgent_work = 0.0
        loads = [self.loads[r.name] for r in replicas if r.weight and r.health.healthy]
        demand = urgent = 0.0
        for load in loads:
            urgent += load.jobs - load.low_jobs
            load.demand += step * (load.jobs - load.low_jobs - load.demand)
            demand += load.demand
        if not urgent and demand < _NO_DEMAND:
            self._urgent_use, kept = 0.0, 0.0
        else:
            share = max(_LOW_SHARE * (len(loads) - self._urgent_use), _MIN_LOW_SHARE * len(loads))
            kept = min(len(loads) - share, math.ceil(max(demand, urgent)))
        # A replica keeps its role until another is clearly fitter for it.
        loads.sort(key=lambda load: (-load.demand * (2 - load.allowance), load.name))
        for rank, load in enumerate(loads, start=1):
            load.allowance = min(max(rank - kept, 0.0), 1.0)

    def status(self, replica: Replica, now: float) -> Json:
        """A replica's load, for the operator."""
        load = self.loads[replica.name]
        streams, wholes = load.streams, load.wholes
        backlog = streams if self._streams.samples >= self._wholes.samples else wholes
        work = streams.remaining(now) + load.foreign_waiting * self._streams.work
        wait = streams.slowness * self._prefill_rate() * work + wholes.delay * wholes.work
        return {
            "requests": load.jobs,
            "pending": load.pending,
            "bypassing": round(load.foreign),
            "wait_seconds": round(wait, 3),
            "speed": round(1 / backlog.slowness, 2),
            "saturated": not all(self.has_room(replica, s, False, now) for s in (True, False)),
            "low_priority_share": round(load.allowance, 2),
        }

    def _uncached(self, load: ReplicaLoad, prompt: Fingerprint) -> int:
        common, held = self.cached(prompt)
        return prompt.size - held.get(load, common)

    def _prefill_rate(self) -> float:
        """Seconds for a byte of work on an average replica."""
        if self._streams.samples or not self._wholes.samples:
            return self._streams.latency / self._streams.work
        return _PREFILL_SHARE * self._wholes.latency / self._wholes.work

    def _flows(self, backlog: Backlog) -> bool:
        """Whether its jobs are streams indeed. Some servers send a stream in one piece."""
        return backlog.model is self._streams and self._decode > _FLOWING * self._streams.latency

    def _patience(self, backlog: Backlog) -> float:
        share = _STREAM_PATIENCE if self._flows(backlog) else _WHOLE_PATIENCE
        return share * backlog.baseline * backlog.model.latency

    def _occupancy(self, backlog: Backlog, work: int) -> float:
        """For how long a job keeps the replica from others."""
        return max(self._prefill_rate(), min(backlog.delay, backlog.model.slope)) * work
