"""Many runs at once, but no more than keep a pool busy."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterator, Sized
from typing import Any, TypeVar

from scaffolding.concurrency import cancel_and_wait
from scaffolding.scheduling.scheduler import Pool

T = TypeVar("T")


async def in_order(runs: Iterator[Coroutine[Any, Any, T]], pool: Pool, ahead: int | None) -> AsyncGenerator[T, None]:
    """Start the next run whenever nothing is queued for `pool`, at most `ahead` of the reader. Closing cancels them.

    Without `ahead`, the limit is twice the pool's capacity of the moment.
    """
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
                if window[0].done():
                    yield await window.popleft()
                elif len(window) >= (ahead or 2 * pool.capacity):
                    await _either(window[0], pool.resized())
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


async def room_for_another(runs: Sized, ended: asyncio.Event, pool: Pool) -> None:
    """Wait until `runs` are fewer than twice the pool's capacity, and nothing is queued. Set `ended` as one leaves."""
    while len(runs) >= 2 * pool.capacity:
        ended.clear()
        waiting = asyncio.create_task(ended.wait())
        try:
            await _either(waiting, pool.resized())
        finally:
            waiting.cancel()
    await pool.drained()


async def _either(first: asyncio.Task[Any], change: asyncio.Future[None]) -> None:
    try:
        await asyncio.wait([first, change], return_when=asyncio.FIRST_COMPLETED)
    finally:
        change.cancel()
