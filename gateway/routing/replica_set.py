"""The replicas of a pool, as its config and DNS give them, each with its monitor."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import fields
from operator import attrgetter
from string import punctuation
from urllib.parse import quote

from gateway.config.models import ModelConfig, ReplicaConfig
from gateway.core.http import Endpoint
from gateway.core.redaction import without_query
from gateway.routing.discovery import Host, Resolver, host_to_resolve
from gateway.routing.health import Health, State
from gateway.routing.monitor import Monitor, Pacer
from gateway.routing.replica import Replica
from gateway.routing.state import PoolState
from gateway.routing.stats import ReplicaStats
from gateway.routing.watchdog import Watchdog

_SETTINGS = attrgetter(*(field.name for field in fields(Endpoint)))


class ReplicaSet:
    """The replicas of one pool. They keep what `state` knows of their namesakes."""

    def __init__(
        self,
        state: PoolState,
        config: ModelConfig,
        resolver: Resolver,
        make_monitor: Callable[[Replica], Monitor],
        on_change: Callable[[], None],
    ) -> None:
        self._state = state
        self._config = config
        self._make_monitor = make_monitor
        self._on_change = on_change
        self._hosts: dict[str | None, Host] = {
            name: state.hosts.setdefault(name, Host(name, resolver))
            for name in map(host_to_resolve, config.backends)
            if name
        }
        self._monitors: dict[str, Monitor] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._pacer = Pacer(state.fleet.probe_budget, state.clock, lambda: len(state.queue) > 0)
        known = state.replicas()
        self.replicas: tuple[Replica, ...] = tuple(
            self._enrol(name, backend, address, known.get(name))
            for name, backend, address in self._list()
        )

    @property
    def has_fallback(self) -> bool:
        return bool(self._config.fallback)

    @property
    def has_alternative(self) -> bool:
        """Whether a request could go to another replica, or to another model."""
        return len(self._monitors) > 1 or self.has_fallback

    def watchdogs(self) -> list[Watchdog]:
        return [monitor.watchdog for monitor in self._monitors.values() if monitor.watchdog]

    def note_activity(self, replica: Replica) -> None:
        """Probe at the full rate again, and soon if a request has found the replica down."""
        self._pacer.note_use()
        if not replica.health.passes_probes:
            self._pacer.wake(replica.name)

    async def rest(self, owner: object, seconds: float) -> None:
        """See `Pacer.rest`."""
        await self._pacer.rest(owner, self._state.clock(), lambda: seconds)

    async def passes_probe(self, replica: Replica, patience: float | None = None) -> bool:
        """Probe a replica now. False also if that takes longer than `patience`."""
        if not (monitor := self._monitors.get(replica.name)) or self._closed:
            return replica.health.passes_probes
        done, _ = await asyncio.wait([monitor.probe()], timeout=patience)
        return bool(done) and replica.health.passes_probes

    async def generates(self, replica: Replica, timeout: float) -> bool:
        """Whether a replica answers a request for one token in time."""
        monitor = self._monitors.get(replica.name)
        return bool(monitor and monitor.watchdog and await monitor.watchdog.generates(timeout))

    async def start(self) -> None:
        """Returns when all that is new has been resolved and probed once."""
        self._arrange()
        self._own(asyncio.create_task(self._keep_arranging()))
        first_lookups = []
        for host in self._hosts.values():
            lookup = self._own(asyncio.create_task(self._look_up(host)))
            self._own(asyncio.create_task(self._keep_looking_up(host, lookup)))
            if not host.looked_up:
                first_lookups.append(lookup)
        if first_lookups:
            await asyncio.wait(first_lookups)
        new = [replica for replica in self.replicas if replica.health.state is State.STARTING]
        if new and not self._closed:
            await asyncio.wait([self._monitor(replica).probe() for replica in new])

    async def close(self) -> None:
        """Stop resolving and probing."""
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for monitor in self._monitors.values():
            self._tasks.update(monitor.stop())
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def identify(self, enough: Callable[[], bool]) -> None:
        """Probe the replicas that were never identified, once each, until `enough` is known."""
        self._pacer.note_use()
        probes: dict[Replica, asyncio.Task[None]] = {}
        while not (self._closed or enough()):
            for replica in self.replicas:
                if replica.weight and replica.capabilities is None and replica not in probes:
                    probes[replica] = self._monitor(replica).probe()
            pending = [probe for probe in probes.values() if not probe.done()]
            if not pending:
                return
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)

    async def _look_up(self, host: Host) -> None:
        await host.look_up(self._config.health.timeout)
        current = {replica.name: replica for replica in self.replicas}
        replicas = tuple(
            current.get(name) or self._enrol(name, backend, address, None)
            for name, backend, address in self._list()
        )
        changed = replicas != self.replicas
        self.replicas = replicas
        self._arrange()
        if changed:
            self._on_change()

    async def _keep_looking_up(self, host: Host, first: asyncio.Task[None]) -> None:
        await first
        while True:
            await self.rest(host, self._config.health.interval)
            await self._look_up(host)

    async def _keep_arranging(self) -> None:
        while True:
            await self.rest(self, self._config.health.interval)
            self._arrange()

    def _arrange(self) -> None:
        """Monitor the replicas, and former ones too while they could freeze with requests."""
        wanted = {
            name: next(iter(stats.leases)).replica
            for name, stats in self._state.stats.items()
            if stats.leases
        }
        wanted |= {replica.name: replica for replica in self.replicas}
        for name in self._monitors.keys() - wanted.keys():
            self._dismiss(name)
        for replica in wanted.values():
            host = self._hosts.get(host_to_resolve(replica.config))
            if host is None or host.looked_up:
                self._monitor(replica).start(self, self._pacer)

    def _monitor(self, replica: Replica) -> Monitor:
        monitor = self._monitors.get(replica.name)
        if monitor is None or monitor.replica.health is not replica.health:
            if monitor is not None:
                self._dismiss(replica.name)
            monitor = self._monitors[replica.name] = self._make_monitor(replica)
        return monitor

    def _dismiss(self, name: str) -> None:
        for task in self._monitors.pop(name).stop():
            self._own(task)

    def _own(self, task: asyncio.Task[None]) -> asyncio.Task[None]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _list(self) -> Iterator[tuple[str, ReplicaConfig, str | None]]:
        seen: Counter[str] = Counter()
        for backend in self._config.backends:
            host = self._hosts.get(host_to_resolve(backend))
            url = quote(without_query(backend.url), safe=punctuation)
            # A name without addresses is dialled as it is, and so has a status and an error.
            for address in host.addresses if host and host.addresses else (None,):
                name = f"{url} ({address})" if address else url
                seen[name] += 1
                yield (name if seen[name] == 1 else f"{name} #{seen[name]}"), backend, address

    def _enrol(
        self, name: str, backend: ReplicaConfig, address: str | None, old: Replica | None
    ) -> Replica:
        endpoint = Endpoint(
            backend.url, address, backend.request_headers(), self._config.timeouts.connect
        )
        stats = self._state.stats.setdefault(name, ReplicaStats())
        health = Health(f"Replica {name} of '{self._state.name}'", stats, self._state.history)
        identity = self._identity(backend)
        if old:
            if _SETTINGS(old.endpoint) == _SETTINGS(endpoint):
                endpoint = old.endpoint  # The transport keeps its connections under this key.
            if old.identity == identity:
                health = old.health
        self._pacer.budget.replicas.add(health)
        return Replica(name, endpoint, backend, backend.weight, stats, health, identity)

    def _identity(self, backend: ReplicaConfig) -> tuple[object, ...]:
        """The settings that decide what a probe finds."""
        return (
            backend.api or self._config.api,
            backend.engine or self._config.engine,
            backend.model or self._config.model,
            backend.api_key,
            backend.headers,
        )
