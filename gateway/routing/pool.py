"""The replicas of one model, and who gets which."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.core.capabilities import Capabilities
from gateway.core.engines import EngineMetrics
from gateway.core.errors import Outcome, Unavailable
from gateway.core.http import Endpoint
from gateway.core.parameters import Json
from gateway.routing.adaptive import Plans
from gateway.routing.discovery import Resolver, system_resolver
from gateway.routing.health import State
from gateway.routing.lease import Lease
from gateway.routing.monitor import Monitor
from gateway.routing.policies import Selector
from gateway.routing.queue import Wait, Waiter
from gateway.routing.replica import Replica, RoutingRequest
from gateway.routing.replica_set import ReplicaSet
from gateway.routing.reports import ReportingProber, ReportPoller
from gateway.routing.state import PoolState
from gateway.routing.watchdog import Examiner

__all__ = ["Lease", "Pool", "Replica", "RoutingRequest"]

_ERRORS_SHOWN = 5
_RETRY_AFTER = 5
_PROBE_PATIENCE = 1.0
# Under `adaptive` a key's short prompts overtake its long ones, which lose at most this multiple
# of their own prefill time, and this share of the queue's timeout.
_OVERTAKING = 8.0
_MAX_OVERTAKING = 0.25
_ReadMetrics = Callable[[Capabilities], Awaitable[EngineMetrics | None]]
_ABSENT = (State.DOWN, State.LOADING, State.DRAINING)


@dataclass(slots=True)
class _Stay:
    """One request's time in the queue."""

    request: RoutingRequest
    since: float
    is_held: bool  # Whether it has found no replica up.


class Pool:
    """One model's replicas under one config, and the choice among them.

    To reload, build a pool on the same `state`, start it, and close the old one. Only the last
    step changes the old pool, so a reload can be abandoned until then.
    """

    def __init__(
        self,
        state: PoolState,
        config: ModelConfig,
        make_prober: Callable[[Endpoint, ReplicaConfig], ReportingProber],
        *,
        make_examiner: Callable[[Endpoint, _ReadMetrics], Examiner],
        resolver: Resolver = system_resolver,
    ) -> None:
        self.name = state.name
        self._state = state
        self._config = config
        self._make_prober = make_prober
        self._make_examiner = make_examiner
        self.clock = state.clock
        self._is_adaptive = config.balance == "adaptive"
        self._queue = state.queue
        self._closed = False
        self._seen: dict[Replica, tuple[State, Capabilities | None]] = {}
        self._probers: dict[Replica, ReportingProber] = {}
        self._reports = ReportPoller(
            state.ledger.adaptive,
            lambda: self._selector.weighted,
            self._read_metrics,
            lambda: 1 + len(state.fleet.peers),
        )
        self._replicas: ReplicaSet = ReplicaSet(
            state, config, resolver, self._make_monitor, self._on_membership
        )
        self._selector: Selector = Selector(state, config, self.replicas)

    @property
    def replicas(self) -> Sequence[Replica]:
        """All of them, whatever their weight and health."""
        return self._replicas.replicas

    @property
    def kinds(self) -> Sequence[Replica]:
        """One replica for each different `Capabilities`. Weight 0 has no say, unless all have."""
        return self._selector.kinds

    @property
    def queued(self) -> int:
        """How many requests wait, under this config or an earlier one."""
        return len(self._queue)

    @property
    def has_healthy(self) -> bool:
        """Whether some replica is fit to take requests."""
        return any(
            replica.weight and replica.health.healthy for replica in self._current().replicas
        )

    async def start(self) -> None:
        """Begin resolving and probing. Returns when every new replica has had its first probe."""
        self._state.pools.append(self)
        self._on_membership()
        adaptive = self._state.ledger.adaptive
        self._queue.recheck_after = adaptive.recheck_after if self._is_adaptive else None
        await self._replicas.start()
        if self._is_adaptive and not self._closed:
            self._reports.want(once=True)

    async def close(self) -> None:
        """Stop probing. Leases stay valid, and requests under way can still wait and retry."""
        self._closed = True
        if self in self._state.pools:
            self._state.pools.remove(self)
        self._queue.serve()
        await self._replicas.close()
        await self._reports.close()

    def try_acquire(self, request: RoutingRequest) -> Lease | None:
        """A place on a replica, if one can be had without waiting for it or for Redis."""
        pool = self._current() if self._closed else self
        is_limited = pool._config.max_total_concurrency or request.caller.max_concurrency
        if self._queue or (is_limited and self._state.fleet.places.is_shared):
            return None
        lease = pool._place(request, {})
        return lease if isinstance(lease, Lease) else None

    async def acquire(self, request: RoutingRequest, *, after_outage: bool = False) -> Lease:
        """Wait for a place. `after_outage` keeps the request from replicas that are not up.

        Raises `RateLimited` from the queue, or `Unavailable` with nothing to wait for.
        """
        pool, stay = self._current(), _Stay(request, self.clock(), after_outage)
        if not self._queue.in_outage:
            await pool._replicas.identify(enough=lambda: self.has_other(request))
        while True:
            lease = None if self._queue else pool._attempt(stay, {})
            if not isinstance(lease, Lease):
                lease = await pool._wait(stay)
            if not lease.places or await _confirm(lease):
                return lease

    def has_other(self, request: RoutingRequest) -> bool:
        """Whether a replica is left to try, even one that is full or looks down."""
        return any(self._current()._selector.eligible(request))

    async def is_worth_waiting(self, request: RoutingRequest, suspects: Sequence[Replica]) -> bool:
        """Whether a request that has run out of replicas should wait for one to come back.

        `suspects` may have died since the request tried them, and ejected replicas under others.
        They are probed first.
        """
        pool, suspected = self._current(), {replica.name for replica in suspects}
        if not pool._may_hold(request):
            return False
        up = list(filter(_is_up, pool._selector.weighted))
        if any(r.health.state is not State.EJECTED and r.name not in suspected for r in up):
            return False
        await asyncio.gather(*(pool._replicas.passes_probe(r, _PROBE_PATIENCE) for r in up))
        return not any(map(_is_up, self._current()._selector.weighted))

    async def rest(self, seconds: float) -> None:
        """Wait between two rounds of periodic work; longer while a large gateway is idle."""
        await self._replicas.rest(asyncio.current_task(), seconds)

    async def passes_probe(self, replica: Replica, patience: float | None = None) -> bool:
        """Probe a replica now. False also if that takes longer than `patience`."""
        return await self._current()._replicas.passes_probe(replica, patience)

    async def generates(self, replica: Replica, timeout: float) -> bool:
        """Whether a replica answers a request for one token in time."""
        return await self._current()._replicas.generates(replica, timeout)

    def refuse_if_stuck(self, request: RoutingRequest) -> None:
        """Raise `Unavailable` if the most promising replica would only keep the request waiting."""
        pool, now = self._current(), self.clock()
        if any(replica.health.admits(now) for replica in pool._selector.eligible(request)):
            return
        best = min(
            (replica.health.state for replica in pool._selector.eligible(request)), default=None
        )
        if best in (State.SUSPECT, State.STALLED, State.FROZEN):
            raise pool._unavailable()

    def may_retry(self, outcome: Outcome, lease: Lease) -> bool:
        """Whether the pool can afford another attempt. Ask once, after releasing the lease."""
        if outcome is Outcome.UNREACHABLE:
            return True
        pool, replica = self._current(), lease.replica
        tried = {earlier.name for earlier in (*lease.tried, replica)}
        peers = (peer.health for peer in pool.replicas if peer.weight and peer.name not in tried)
        # Load is moved, not multiplied, when the trouble is with this replica and not with all.
        if outcome is Outcome.BUSY:
            moved = any(peer.healthy and not peer.busy for peer in peers)
        else:
            moved = not replica.health.healthy and any(not peer.failing for peer in peers)
        return moved or self._state.budget.spend(pool._config.retry, self.clock())

    def status(self) -> Json:
        """What `/admin/status` shows of the queue and the replicas."""
        adaptive, now = self._state.ledger.adaptive, self.clock()
        return {
            "balance": self._config.balance,
            "queued": self.queued,
            "queued_by_priority": self._queue.by_priority(),
            "replicas": [
                replica.status()
                | {"load": adaptive.status(replica, now) if self._is_adaptive else None}
                for replica in self.replicas
            ],
        }

    def _current(self) -> "Pool":
        """The pool that serves this one's requests: after a reload, the new one.

        Not so if that holds another model, for which these requests were not prepared.
        """
        if self._closed:
            for pool in self._state.pools:
                if _model_of(pool._config) == _model_of(self._config):
                    return pool
        return self

    def _place(self, request: RoutingRequest, plans: Plans) -> Lease | Wait:
        if self._is_adaptive and not self._closed:
            self._reports.want()
        return self._selector.place(request, plans)

    def _attempt(self, stay: _Stay, plans: Plans) -> Lease | Wait:
        """One try for a waiting request. Raises `Unavailable` if there is nothing to wait for."""
        pool, request = self._current(), stay.request
        if request.can_fall_back():
            pool.refuse_if_stuck(request)
        # Once one request has found every replica gone, the others need not try each of them.
        was_out = stay.is_held or self._queue.in_outage
        if was_out and pool._hold(stay):
            return Wait.OUTAGE
        outcome = pool._place(request, plans)
        if isinstance(outcome, Lease) or outcome in (Wait.KEY, Wait.UNSUITED):
            return outcome
        if pool.has_other(request):
            return outcome if pool._selector.suits_all(request) else Wait.UNSUITED
        if not pool._closed and any(
            r.health.state is State.STARTING for r in pool._selector.weighted
        ):
            return Wait.UNSUITED
        if pool._hold(stay):
            return Wait.OUTAGE
        raise pool._unavailable()

    def _may_hold(self, request: RoutingRequest) -> bool:
        wait = self._config.queue.wait_for_replica
        return wait > 0 and not self._closed and not request.can_fall_back()

    def _hold(self, stay: _Stay) -> bool:
        """Whether the request is to wait for a replica to come up. Raises if it waited in vain."""
        request = stay.request
        if any(map(_is_up, self._selector.weighted)):
            stay.is_held = False
            return False
        refused = self.kinds and not any(map(request.accepts, self.kinds))
        if refused or not self._may_hold(request):
            return False
        stay.is_held, now, began = True, self.clock(), self._queue.outage_began
        waited = 0 if began is None else now - max(began, stay.since)
        if waited >= self._config.queue.wait_for_replica:
            raise self._unavailable()
        return True

    async def _wait(self, stay: _Stay) -> Lease:
        request, config, rank = stay.request, self._config.queue, stay.since
        caller, retry = request.caller, bool(request.tried)
        streams = self._is_adaptive and request.streams
        if self._is_adaptive:
            prefill = self._state.ledger.adaptive.forecast(request.fingerprint())
            rank += min(_OVERTAKING * prefill, _MAX_OVERTAKING * config.timeout)
        waiter = Waiter(
            attempt=lambda plans: self._attempt(stay, plans),
            key=caller.name,
            priority=caller.priority,
            retry=retry,
            kind=(self, caller.priority, streams, request.can_fall_back()),
            size=request.size,
            since=stay.since,
            rank=rank,
            timeout=config.timeout,
        )
        # The requests of a dead replica were admitted once, and find room in a full queue.
        return await self._queue.wait(waiter, sys.maxsize if retry else config.size)

    def _unavailable(self) -> Unavailable:
        reasons = [f"{r.name}: {_excuse(r)}" for r in self.replicas[:_ERRORS_SHOWN]]
        if len(self.replicas) > _ERRORS_SHOWN:
            reasons.append(f"And {len(self.replicas) - _ERRORS_SHOWN} more.")
        return Unavailable(
            f"No replica of '{self.name}' is available. {' '.join(reasons) or 'It has none.'}",
            retry_after=_RETRY_AFTER,
        )

    def _on_membership(self) -> None:
        self._selector = selector = Selector(self._state, self._config, self.replicas)
        self._seen = {r: seen for r, seen in self._seen.items() if r in selector.members}
        self._probers = {r: made for r, made in self._probers.items() if r in selector.members}
        if self._is_adaptive:
            self._state.ledger.adaptive.enrol(self.replicas)

    async def _read_metrics(self, replica: Replica) -> EngineMetrics | None:
        prober, known = self._probers.get(replica), replica.capabilities
        return await prober.read_metrics(known) if prober and known else None

    def _make_monitor(self, replica: Replica) -> Monitor:
        prober = self._probers[replica] = self._make_prober(replica.endpoint, replica.config)
        examiner = self._make_examiner(replica.endpoint, prober.read_metrics)
        interval = self._config.health.interval
        return Monitor(
            replica, prober, interval, self.clock, self._on_probed, self._admit, examiner
        )

    def _admit(self, replica: Replica, found: Capabilities) -> bool:
        return self._state.agreement.admit(replica, found, self.replicas, self._config.model)

    def _on_probed(self, replica: Replica) -> None:
        seen = replica.health.state, replica.capabilities
        if seen != self._seen.get(replica):
            self._seen[replica] = seen
            self._selector.forget_kinds()
            if self._is_adaptive and replica.health.state is State.DOWN:
                self._state.ledger.adaptive.loads[replica.name].forget_cache()
            self._queue.serve()
        if replica.health.state in (State.STALLED, State.FROZEN):
            now = self.clock()
            for lease in list(replica.stats.leases):
                should_leave = lease.on_frozen and replica.health.should_leave(lease, now)
                if should_leave and self._has_refuge(lease) and lease.on_frozen:
                    move, lease.on_frozen = lease.on_frozen, None
                    move()

    def _has_refuge(self, lease: Lease) -> bool:
        if lease.has_fallback and lease.has_fallback():
            return True
        now = self.clock()
        return any(replica.health.admits(now) for replica in self._selector.eligible(lease.request))


async def _confirm(lease: Lease) -> bool:
    """Have Redis confirm the lease's places, or else give them back."""
    confirmed = False
    try:
        for places, limit in lease.places:
            if not await places.confirm(limit):
                return False
        confirmed = True
    finally:
        if not confirmed:
            lease.withdraw()
    return True


def _is_up(replica: Replica) -> bool:
    return replica.capabilities is not None and replica.health.state not in _ABSENT


def _model_of(config: ModelConfig) -> tuple[object, ...]:
    return config.model, config.tokenizer, config.chat_template, config.revision


def _excuse(replica: Replica) -> str:
    if not replica.weight:
        return "Its weight is 0."
    if replica.health.healthy:
        return "It cannot take this request."
    if replica.health.state is State.SUSPECT:
        return "It has not answered a request for one token yet."
    return replica.health.last_error or "It has not answered a probe yet."
