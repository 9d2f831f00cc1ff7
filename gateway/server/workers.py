"""The serving processes: uvicorn with the gateway's protocol, one or several on a socket."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol, cast

import uvicorn
from starlette.types import ASGIApp

from gateway.config.schema import Config
from gateway.server.connection import Connections, HttpConnection

_M_ARENA_MAX = -8  # From glibc's malloc.h.

logger = logging.getLogger(__name__)

_TICK = 0.05
# The time that cancelled requests get to tell their clients so.
_LAST_WORDS = 1.0


Announce = Callable[[], Coroutine[None, None, None]]


class Served(Protocol):
    """What a worker needs to know of the service behind its application."""

    config: Config  # The one in use.
    draining: bool  # The worker sets it when it is told to stop.

    def reload(self) -> None:
        """Read the config again."""


def run_worker(
    app: ASGIApp,
    service: Served,
    listener: socket.socket,
    announce: Announce | None,
    supervisor_pid: int | None,
) -> None:
    """Serve until a signal stops it, or the supervisor dies. `announce` runs once it listens."""
    _raise_file_limit()
    _share_heap_between_threads()
    server = _Server(app, service, announce, supervisor_pid)
    server.run([listener])
    if not server.started:
        raise SystemExit(1)


class _Server(uvicorn.Server):
    """Uvicorn's server, with other signal handlers and a shutdown that loses no request."""

    def __init__(
        self, app: ASGIApp, service: Served, announce: Announce | None, supervisor_pid: int | None
    ) -> None:
        self._connections = Connections(lambda: service.config.limits)
        config = uvicorn.Config(
            app,
            http=cast(Any, partial(HttpConnection, connections=self._connections)),
            ws="none",
            lifespan="on",
            interface="asgi3",
            backlog=4096,
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        super().__init__(config)
        self._service = service
        self._announce = announce
        self._supervisor = supervisor_pid
        self._announcing: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self._service.reload)
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGQUIT, self._stop, True)
        loop.add_signal_handler(signal.SIGINT, self._interrupt)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # What lives as long as the process need not be walked by every collection.
        gc.freeze()
        gc.set_threshold(10_000)
        # After every system call the loop waits this long for a busy thread. The default is 5 ms.
        sys.setswitchinterval(0.0002)
        if self.started and self._announce:
            self._announcing = asyncio.create_task(self._announce())

    async def on_tick(self, counter: int) -> bool:
        if self._supervisor is not None and os.getppid() != self._supervisor:
            self._stop()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """While the answers under way finish, `/ready` says no and new requests are served."""
        if self._announcing:
            self._announcing.cancel()
        state = self.server_state
        settings = self._service.config.server
        # A load balancer goes on sending requests until it has seen `/ready` fail.
        deadline = time.monotonic() + settings.shutdown_delay
        while self._may_wait(deadline):
            await asyncio.sleep(_TICK)
        deadline += settings.shutdown_grace
        under_way = set(state.tasks)
        if under_way:
            logger.info("Stopping, once the requests under way have finished: %d.", len(under_way))
        while under_way & state.tasks and self._may_wait(deadline):
            await asyncio.sleep(_TICK)
        for server in self.servers:
            server.close()
        for connection in list(state.connections):
            connection.shutdown()
        while state.connections and self._may_wait(deadline):
            await asyncio.sleep(_TICK)
        if late := set(state.tasks):
            logger.warning("Cancelling the requests that did not finish in time: %d.", len(late))
            for task in late:
                task.cancel()
            await asyncio.wait(late, timeout=_LAST_WORDS)
        await self.lifespan.shutdown()

    def _may_wait(self, deadline: float) -> bool:
        return not self.force_exit and time.monotonic() < deadline

    def _stop(self, at_once: bool = False) -> None:
        self._service.draining = self._connections.draining = self.should_exit = True
        self.force_exit |= at_once

    def _interrupt(self) -> None:
        """A second Ctrl-C does not wait. A supervisor gets them too, and does the counting."""
        if self._supervisor is None:
            self._stop(at_once=self.should_exit)


def _share_heap_between_threads() -> None:
    """glibc gives each thread a heap, and each would keep its own spare copies of large bodies."""
    if sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        with contextlib.suppress(AttributeError):  # Another C library.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _raise_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
_RESTART_PAUSE = 1.0


def open_listener(host: str, port: int) -> socket.socket:
    """A listening socket. `::` takes IPv4 too."""
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=both)


@dataclass(frozen=True)
class Supervision:
    """What one of several workers is given."""

    supervisor_pid: int
    run_folder: Path  # Shared by all of them.
    is_first: bool
    reporter: Connection

    def report(self, config: Config) -> None:
        """Tell of a config that was applied, so that a new worker starts from a valid one."""
        with contextlib.suppress(OSError):  # The supervisor has gone, and this worker will stop.
            self.reporter.send(config)


class Supervisor:
    """Runs `work` in several processes, passes signals on, and replaces those that die."""

    def __init__(
        self, config: Config, listener: socket.socket, work: Callable[[Config, Supervision], None]
    ) -> None:
        self._config = config
        self._listener = listener
        self._work = work
        self._is_first = True
        self._workers: dict[Connection, BaseProcess] = {}
        self._stopping = False

    def run(self, count: int) -> None:
        """Keep `count` workers running, until a signal has stopped them all."""
        resource_tracker.ensure_running()  # Started later, it would undo the signal mask below.
        for number in _SIGNALS:
            signal.signal(number, self._pass_on)
        with tempfile.TemporaryDirectory(prefix="gateway-") as folder:
            while self._workers or not self._stopping:
                if len(self._workers) < count and not self._stopping:
                    self._start_worker(Path(folder))
                else:
                    self._hear_from_workers()

    def _start_worker(self, run_folder: Path) -> None:
        reports, reporter = multiprocessing.Pipe(duplex=False)
        supervision = Supervision(os.getpid(), run_folder, self._is_first, reporter)
        self._is_first = False
        worker = multiprocessing.get_context("spawn").Process(
            target=self._work, args=(self._config, supervision)
        )
        # The worker inherits the mask, so signals wait until it has handlers for them.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            if not self._stopping:
                worker.start()
                self._workers[reports] = worker
        finally:
            reporter.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _hear_from_workers(self) -> None:
        ready = wait(list(self._workers))
        for reports in [each for each in self._workers if each in ready]:
            try:
                self._config = reports.recv()
            except (EOFError, OSError):
                self._reap(reports)

    def _reap(self, reports: Connection) -> None:
        self._workers[reports].join()
        code = self._workers.pop(reports).exitcode
        reports.close()
        if not self._stopping:
            logger.error("A worker ended with code %s, and is replaced.", code)
            time.sleep(_RESTART_PAUSE)

    def _pass_on(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            number = signal.SIGQUIT if self._stopping else signal.SIGTERM
        if number != signal.SIGHUP:
            self._stopping = True
            self._listener.close()
        for worker in self._workers.values():
            if worker.pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker.pid, number)
