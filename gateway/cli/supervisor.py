"""Runs several workers on one socket, passes signals on, and replaces those that die."""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from gateway.cli.worker import Supervision, run_worker
from gateway.config.schema import Config

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
_RESTART_PAUSE = 1.0


class Supervisor:
    """Workers report each config that they apply, so that a new one starts from a valid one."""

    def __init__(
        self, config: Config, path: Path | None, listener: socket.socket, base_url: str
    ) -> None:
        self._config = config
        self._path = path
        self._listener = listener
        self._base_url: str | None = base_url
        self._workers: dict[Connection, BaseProcess] = {}
        self._stopping = False

    def run(self, count: int) -> None:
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
        base_url, self._base_url = self._base_url, None
        supervision = Supervision(os.getpid(), run_folder, reporter)
        worker = multiprocessing.get_context("spawn").Process(
            target=run_worker,
            args=(self._config, self._path, None, self._listener, base_url, supervision),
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
