"""Many runs at once, but no more than keep a pool busy."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, TypeVar

from scaffolding.concurrency import cancel_and_wait
from scaffolding.scheduler import Pool

T = TypeVar("T")


async def in_order(runs: Iterator[Coroutine[Any, Any, T]], pool: Pool, ahead: int) -> AsyncGenerator[T, None]:
    """Start the next run whenever nothing is queued for `pool`, at most `ahead` of the reader. Closing cancels them."""
    window: deque[asyncio.Task[T]] = deque()
    try:
        while True:
            try:
                window.append(asyncio.create_task(next(runs)))
            except Exception as error:  # the source has ended or failed, and the runs before that still count
                ending = error
                break
            await asyncio.sleep(0)  # let runs queue their tasks, or the pool would always look idle
            while window:
                if window[0].done() or len(window) >= ahead:
                    yield await window.popleft()
                elif pool.queued:
                    await _either(window[0], asyncio.create_task(pool.drained()))
                else:
                    break
        while window:
            yield await window.popleft()
        if not isinstance(ending, StopIteration):
            raise ending
    finally:
        await cancel_and_wait(window)


async def _either(first: asyncio.Task[Any], drained: asyncio.Task[None]) -> None:
    try:
        await asyncio.wait([first, drained], return_when=asyncio.FIRST_COMPLETED)
    finally:
        drained.cancel()
