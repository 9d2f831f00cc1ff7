"""The replicas of one model, and who gets which."""

import sys
from collections.abc import Callable, Sequence

from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.core.capabilities import Capabilities, Prober
from gateway.core.errors import Outcome, Unavailable
from gateway.core.http import Endpoint
from gateway.core.parameters import Json
from gateway.routing.discovery import Resolver, system_resolver
from gateway.routing.health import State
from gateway.routing.lease import Lease
from gateway.routing.monitor import Monitor
from gateway.routing.policies import POLICIES
from gateway.routing.replica import Replica, RoutingRequest
from gateway.routing.replica_set import ReplicaSet
from gateway.routing.state import PoolState

__all__ = ["Lease", "Pool", "Replica", "RoutingRequest"]

_ERRORS_SHOWN = 5


class Pool:
    """One model's replicas under one config, and the choice among them.

    To reload, build a pool on the same `state`, start it, and close the old one. Only the last
    step changes the old pool, so a reload can be abandoned until then.
    """

    def __init__(
        self,
        state: PoolState,
        config: ModelConfig,
        make_prober: Callable[[Endpoint, ReplicaConfig], Prober],
        *,
        resolver: Resolver = system_resolver,
    ) -> None:
        self.name = state.name
        self._state = state
        self._config = config
        self._make_prober = make_prober
        self._clock = state.clock
        self._limit = config.max_concurrency or sys.maxsize
        self._queue = state.queue
        self._closed = False
        self._replicas: ReplicaSet = ReplicaSet(
            state,
            config,
            resolver,
            self._make_monitor,
            self._reset_policies,
        )
        self._reset_policies()

    @property
    def replicas(self) -> Sequence[Replica]:
        return self._replicas.replicas

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def has_healthy(self) -> bool:
        return any(
            replica.weight and replica.health.healthy for replica in self._current().replicas
        )

    async def start(self) -> None:
        """Begin resolving and probing. Returns when every new replica has had its first probe."""
        self._state.pools.append(self)
        await self._replicas.start()

    async def close(self) -> None:
        """Stop probing. Leases stay valid, and requests under way can still wait and retry."""
        self._closed = True
        if self in self._state.pools:
            self._state.pools.remove(self)
        self._queue.serve()
        await self._replicas.close()

    def try_acquire(self, request: RoutingRequest) -> Lease | None:
        """A place on a replica, if one can be had without waiting."""
        if self._closed and (current := self._current()) is not self:
            return current.try_acquire(request)
        now = self._clock()
        retry = bool(request.tried)
        policy = self._retry_policy if retry else self._policy
        while candidates := self._candidates(request, now, retry):
            replica = policy.choose(candidates, request)
            health = replica.health
            before = health.state
            health.review(now)
            if health.state is before:
                if not retry:
                    self._state.budget.count_request(now)
                return Lease(replica, request, self._clock, self._queue.serve)
        return None

    async def acquire(self, request: RoutingRequest) -> Lease:
        """Raises `RateLimited` from the queue, or `Unavailable` with nothing to wait for."""
        pool = self._current()
        await pool._replicas.identify(enough=lambda: self.has_other(request))
        if lease := self._attempt(request):
            return lease
        config, retry = pool._config.queue, bool(request.tried)
        # The requests of a dead replica were admitted once, and find room in a full queue.
        reserve = pool._limit * len(pool.replicas) if retry else 0
        return await self._queue.wait(
            lambda: self._attempt(request),
            retry=retry,
            size=config.size + reserve,
            timeout=config.timeout,
        )

    def has_other(self, request: RoutingRequest) -> bool:
        """Whether a replica is left to try, even one that is full or looks down."""
        return bool(self._current()._eligible(request))

    def refuse_if_stuck(self, request: RoutingRequest) -> None:
        """Raise `Unavailable` if the most promising replica would only keep the request waiting."""
        pool, now = self._current(), self._clock()
        healths = [replica.health for replica in pool._eligible(request)]
        if any(health.admits(now) for health in healths):
            return
        if min((health.state for health in healths), default=None) in (State.STALLED, State.FROZEN):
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
        return moved or self._state.budget.spend(pool._config.retry, self._clock())

    def status(self) -> Json:
        return {
            "balance": self._config.balance,
            "queued": self.queued,
            "replicas": [replica.status() for replica in self.replicas],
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

    def _eligible(self, request: RoutingRequest) -> list[Replica]:
        replicas: Sequence[Replica] = self._replicas.replicas
        if request.tried:
            # An error now is better than a wait at a frozen replica.
            tried = {replica.name for replica in request.tried}
            replicas = [
                replica
                for replica in replicas
                if replica.name not in tried and replica.health.state is not State.FROZEN
            ]
        return [
            replica
            for replica in replicas
            if replica.weight
            and replica.health.capabilities is not None
            and request.accepts(replica)
        ]

    def _candidates(self, request: RoutingRequest, now: float, retry: bool) -> list[Replica]:
        candidates = self._eligible(request)
        for replica in candidates:
            if not replica.health.healthy:
                candidates = _most_promising(candidates, now, retry)
                break
        if self._limit == sys.maxsize:
            return candidates
        return [replica for replica in candidates if replica.in_flight < self._limit]

    def _attempt(self, request: RoutingRequest) -> Lease | None:
        if lease := self.try_acquire(request):
            return lease
        pool = self._current()
        if pool._eligible(request):
            return None
        if not pool._closed and any(
            replica.weight and replica.health.state is State.STARTING for replica in pool.replicas
        ):
            return None
        raise pool._unavailable()

    def _unavailable(self) -> Unavailable:
        reasons = [f"{replica.name}: {_excuse(replica)}" for replica in self.replicas]
        if len(reasons) > _ERRORS_SHOWN:
            reasons[_ERRORS_SHOWN:] = [f"And {len(reasons) - _ERRORS_SHOWN} more."]
        return Unavailable(f"No replica of '{self.name}' is available. {' '.join(reasons)}")

    def _reset_policies(self) -> None:
        self._policy = POLICIES[self._config.balance]()
        # Retries take turns of tcurrent own, so that first attempts keep tcurrent exact order.
        self._retry_policy = POLICIES[self._config.balance]()

    def _make_monitor(self, replica: Replica) -> Monitor:
        prober = self._make_prober(replica.endpoint, replica.config)
        return Monitor(
            replica, prober, self._config.health.interval, self._clock, self._on_probed, self._admit
        )

    def _admit(self, replica: Replica, found: Capabilities) -> bool:
        return self._state.agreement.admit(replica, found, self.replicas, self._config.model)

    def _on_probed(self, replica: Replica) -> None:
        self._queue.serve()
        if replica.health.state is State.FROZEN:
            for lease in list(replica.stats.leases):
                if lease.on_frozen and self._has_refuge(lease):
                    move, lease.on_frozen = lease.on_frozen, None
                    move()

    def _has_refuge(self, lease: Lease) -> bool:
        if lease.has_fallback and lease.has_fallback():
            return True
        now = self._clock()
        return any(replica.health.admits(now) for replica in self._eligible(lease.request))


def _most_promising(replicas: list[Replica], now: float, retry: bool) -> list[Replica]:
    admitting = [replica for replica in replicas if replica.health.admits(now)]
    if retry:
        # A request that has failed once is spared the risk of a trial.
        admitting = [replica for replica in admitting if replica.health.healthy] or admitting
    if admitting:
        return admitting
    best = min(replica.health.state for replica in replicas)
    return [replica for replica in replicas if replica.health.state is best]


def _model_of(config: ModelConfig) -> tuple[object, ...]:
    return config.model, config.tokenizer, config.chat_template, config.revision


def _excuse(replica: Replica) -> str:
    if not replica.weight:
        return "Its weight is 0."
    if replica.health.healthy:
        return "It cannot take this request."
    return replica.health.last_error or "It has not answered a probe yet."
