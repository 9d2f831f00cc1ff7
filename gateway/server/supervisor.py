"""The listening socket, and several worker processes on it."""

import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from gateway.config.schema import Config

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)
_RESTART_PAUSE = 1.0


def listen(host: str, port: int) -> socket.socket:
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
