"""Runs several workers on one socket, passes signals on, and replaces those that die."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from pathlib import Path

from gateway.cli.worker import run_worker
from gateway.config import watching
from gateway.config.schema import Config
from gateway.loader import Loader

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)
_TICK = 0.1
_RESTART_PAUSE = 1.0


class Supervisor:
    """It follows the config too, so that a new worker starts from the last valid one."""

    def __init__(
        self,
        config: Config,
        path: Path | None,
        loader: Loader,
        listener: socket.socket,
        base_url: str,
    ) -> None:
        self._config = config
        self._path = path
        self._listener = listener
        self._base_url: str | None = base_url
        self._watcher = path and watching.ConfigWatcher(path, config, self._keep, loader.load)
        self._workers: set[BaseProcess] = set()
        self._stopping = False

    def run(self, count: int) -> None:
        watching.logger.disabled = True  # The workers report each edit.
        resource_tracker.ensure_running()  # Its start would undo the signal mask below.
        with tempfile.TemporaryDirectory(prefix="gateway-") as folder:
            asyncio.run(self._supervise(count, Path(folder)))

    async def _supervise(self, count: int, run_folder: Path) -> None:
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._pass_on, number)
        watcher = asyncio.create_task(self._watcher.run()) if self._watcher else None
        await asyncio.gather(*(self._keep_one_running(run_folder) for _ in range(count)))
        if watcher:
            watcher.cancel()

    async def _keep_one_running(self, run_folder: Path) -> None:
        while not self._stopping:
            worker = self._start_worker(run_folder)
            self._workers.add(worker)
            while worker.is_alive():
                await asyncio.sleep(_TICK)
            self._workers.remove(worker)
            if not self._stopping:
                logger.error("A worker ended with code %s, and is replaced.", worker.exitcode)
                await asyncio.sleep(_RESTART_PAUSE)

    def _start_worker(self, run_folder: Path) -> BaseProcess:
        base_url, self._base_url = self._base_url, None
        arguments = (self._config, self._path, self._listener, base_url, run_folder)
        worker = multiprocessing.get_context("spawn").Process(target=_work, args=arguments)
        # The worker inherits the mask, so signals wait until it has handlers for them.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            worker.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        return worker

    def _pass_on(self, number: signal.Signals) -> None:
        if number != signal.SIGHUP:
            self._stopping = True
            self._listener.close()
        elif self._watcher:
            self._watcher.trigger()
        for worker in self._workers:
            if worker.pid and worker.is_alive():
                os.kill(worker.pid, number)

    async def _keep(self, config: Config) -> None:
        self._config = config


def _work(
    config: Config,
    path: Path | None,
    listener: socket.socket,
    base_url: str | None,
    run_folder: Path,
) -> None:
    # Out of the terminal's process group, or Ctrl-C would arrive twice.
    os.setsid()
    run_worker(config, path, None, listener, base_url=base_url, run_folder=run_folder)
