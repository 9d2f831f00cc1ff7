"""One serving process: uvicorn, with the gateway's own protocol and way of stopping."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, Protocol, cast

import uvicorn
from starlette.types import ASGIApp

from gateway.config.schema import Config
from gateway.server.connection import HttpConnection
from gateway.server.connections import Connections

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


def _raise_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
