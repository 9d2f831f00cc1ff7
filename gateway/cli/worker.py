"""One serving process: uvicorn, with the gateway's own protocol and way of stopping."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

import click
import uvicorn

from gateway.app import App
from gateway.cli.report import model_table
from gateway.config.schema import Config
from gateway.loader import Loader
from gateway.observe.logs import configure_logging
from gateway.service import Service
from gateway.web.connection import HttpConnection
from gateway.web.connections import Connections

logger = logging.getLogger(__name__)

_TICK = 0.05
# The time that cancelled requests get to tell their clients so.
_LAST_WORDS = 1.0


@dataclass(frozen=True)
class Supervision:
    """What one of several workers is given."""

    supervisor_pid: int
    run_folder: Path
    reporter: Connection

    def report(self, config: Config) -> None:
        with contextlib.suppress(OSError):  # The supervisor has gone, and this worker will stop.
            self.reporter.send(config)


def run_worker(
    config: Config,
    path: Path | None,
    loader: Loader | None,
    listener: socket.socket,
    base_url: str | None,
    supervision: Supervision | None = None,
) -> None:
    """The worker that is given `base_url` announces it."""

    def on_reload(config: Config) -> None:
        configure_logging(config.log)
        if supervision:
            supervision.report(config)

    configure_logging(config.log)
    _raise_file_limit()
    run_folder = supervision.run_folder if supervision else None
    service = Service(config, path, loader, run_folder=run_folder, on_reload=on_reload)
    server = _Server(service, base_url, supervision.supervisor_pid if supervision else None)
    server.run([listener])
    if not server.started:
        raise SystemExit(1)


class _Server(uvicorn.Server):
    def __init__(self, service: Service, base_url: str | None, supervisor_pid: int | None) -> None:
        self._connections = Connections(lambda: service.config.limits)
        config = uvicorn.Config(
            App(service),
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
        self._base_url = base_url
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
        if self.started and self._base_url:
            self._announcing = asyncio.create_task(self._announce(self._base_url))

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
        # A load balancer goes on sending requests until it has seen that.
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

    async def _announce(self, base_url: str) -> None:
        runtime = self._service.runtime
        await runtime.until_probed()
        if self._service.status()["config"]["path"]:
            logger.info("Ready at %s, with the models: %s.", base_url, ", ".join(runtime.models))
            return
        await runtime.until_loaded()
        for model in runtime.models.values():
            if not model.error:
                await model.until_usable()
        click.echo(f"{model_table(runtime)}\n\nBase URL: {base_url}")


def _raise_file_limit() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
