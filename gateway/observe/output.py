"""Writes lines to standard output without ever making the caller wait."""

import fcntl
import os
import select
import stat
import sys
import threading
from functools import cache


class LineWriter:
    """A thread does the writing. Lines that it cannot write, or has no room for, are counted."""

    def __init__(self, descriptor: int, max_backlog: int = 8 * 2**20) -> None:
        self._descriptor = descriptor
        self._max_backlog = max_backlog
        mode = os.fstat(descriptor).st_mode
        self._is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self.reset()

    def reset(self) -> None:
        """Start empty and without a thread, as a forked child must."""
        self.dropped = 0
        self._changed = threading.Condition()
        self._waiting: list[bytes] = []
        self._backlog = 0  # Bytes waiting or being written.
        self._thread: threading.Thread | None = None

    def write(self, lines: bytes) -> None:
        with self._changed:
            if self._backlog + len(lines) > self._max_backlog:
                self.dropped += lines.count(b"\n")
                return
            self._waiting.append(lines)
            self._backlog += len(lines)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="log", daemon=True)
                self._thread.start()

    def flush(self, timeout: float = 2) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                lines = b"".join(self._waiting)
                self._waiting.clear()
            lost = self._send_whole_lines(lines)
            with self._changed:
                self.dropped += lost
                self._backlog -= len(lines)
                self._changed.notify_all()

    def _send_whole_lines(self, lines: bytes) -> int:
        """A pipe or socket mixes the large writes of several workers, so they take turns."""
        if not self._is_stream:
            return self._send(lines)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        except OSError:  # Not every system locks pipes, but all keep a short write in one piece.
            return sum(map(self._send, lines.splitlines(keepends=True)))
        try:
            return self._send(lines)
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _send(self, lines: bytes) -> int:
        """Returns how many were lost."""
        while lines:
            try:
                lines = lines[os.write(self._descriptor, lines) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                break
        return lines.count(b"\n")


@cache
def standard_output() -> LineWriter:
    """The process's one writer: two would cut into each other's lines."""
    # In a process started without standard output, descriptor 1 may be a client's socket by now.
    closed = sys.__stdout__ is None
    writer = LineWriter(os.open(os.devnull, os.O_WRONLY) if closed else 1)
    os.register_at_fork(after_in_child=writer.reset)
    return writer
