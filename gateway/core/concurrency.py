"""Work that is moved off the event loop, or run side by side on it."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import TypeVar

T = TypeVar("T")

LARGE = 16_000  # Bytes of input, from which on work moves off the event loop.


async def off_loop_if_large(size: int, work: Callable[[], T]) -> T:
    return work() if size < LARGE else await asyncio.to_thread(work)


async def all_or_first_error(works: list[Coroutine[None, None, None]]) -> None:
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
