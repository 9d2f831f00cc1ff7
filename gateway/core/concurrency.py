"""Work that is moved off the event loop, or run side by side on it.

Python runs one thread at a time, so a thread alone does not keep the loop free. Work in a thread
avoids long calls into C, and calls `checkpoint` often: there it lets the loop take a whole turn,
and stops if its request has ended.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from time import monotonic, sleep
from typing import TypeVar

from gateway.core.memory import heavy

T = TypeVar("T")

LARGE = 16_000  # Bytes of input, from which on rendering and tokenising move off the event loop.

_TIME_SLICE = 0.003
_LONGEST_PAUSE = 0.1
_HEAVY_THREADS = ThreadPoolExecutor(16, "heavy")
# Those threads run one at a time, a slice each. Side by side they would crowd out the loop.
_HEAVY_TURN = threading.Lock()


class Abandoned(BaseException):
    """Stops work in a thread when nobody waits for it. Like a cancellation, it is not an error."""


class _Job:
    """One piece of work in a thread."""

    def __init__(self, loop: asyncio.AbstractEventLoop, takes_turns: bool) -> None:
        self._takes_turns = takes_turns
        self.abandoned = False
        self.pause_at = 0.0
        self._loop = loop

    def run(self, work: Callable[[], T]) -> T:
        _job.set(self)
        with _HEAVY_TURN if self._takes_turns else contextlib.nullcontext():
            self.pause_at = monotonic() + _TIME_SLICE
            return work()

    def pause(self) -> None:
        if self.abandoned:
            raise Abandoned
        turned = threading.Event()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            # Twice, so that the loop reads its sockets in between.
            self._loop.call_soon_threadsafe(self._loop.call_soon, turned.set)
            turned.wait(_LONGEST_PAUSE)
        if self._takes_turns:
            _HEAVY_TURN.release()
            sleep(0.0001)  # Or this thread would take the lock again before another wakes.
            _HEAVY_TURN.acquire()
        self.pause_at = monotonic() + _TIME_SLICE


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


def checkpoint() -> None:
    """Give way to the loop if it is time to, or raise `Abandoned`. On the loop it does nothing."""
    job = _job.get()
    if job is not None and monotonic() >= job.pause_at:
        job.pause()


def is_off_loop() -> bool:
    """Whether this code runs under `off_loop`."""
    return _job.get() is not None


async def off_loop(work: Callable[[], T], threads: Executor | None = None) -> T:
    """Run `work` in a thread. If this is cancelled, the work ends at its next `checkpoint`."""
    loop = asyncio.get_running_loop()
    job = _Job(loop, takes_turns=threads is _HEAVY_THREADS)
    try:
        return await loop.run_in_executor(threads, copy_context().run, job.run, work)
    finally:
        job.abandoned = True


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    """For dear work, such as tokenising, on an input of `size` bytes."""
    return work() if size < LARGE else await off_loop(work)


# Asked at every step of every request, so it is no function of our own.
is_heavy = heavy.get


async def off_loop_if_heavy(work: Callable[[], T]) -> T:
    """For any work that passes over the whole of the current request."""
    return await off_loop(work, _HEAVY_THREADS) if is_heavy() else work()


async def all_or_first_error(works: list[Coroutine[None, None, None]]) -> None:
    """Run them side by side. The first to fail cancels the others, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
