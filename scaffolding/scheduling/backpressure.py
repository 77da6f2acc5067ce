"""Backpressure for `Scaffold.map`: many runs at once, but no more than it takes to keep a pool busy."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, Generic, TypeVar

from scaffolding.concurrency import cancel_and_wait
from scaffolding.scheduling.pool import Pool

T = TypeVar("T")


async def run_lazily(
    runs: Iterator[Coroutine[Any, Any, T]], pool: Pool, *, limit: int | None, ordered: bool
) -> AsyncGenerator[T, None]:
    """Yield the results of `runs`, starting another whenever no task is queued for `pool`. Closing cancels them.

    At most `limit` runs are started and not yet read. The default is twice the pool's current capacity.
    """
    window = _Window[T](ordered)
    try:
        while True:
            try:
                window.start(next(runs))
            except Exception as error:  # The source has ended or failed. The runs that it gave are still delivered.
                ending = error
                break
            await asyncio.sleep(0)  # The new run must queue its tasks, or the pool would always look idle.
            while window.results:
                if window.results[0].done():
                    yield window.pop()
                elif len(window.results) >= (limit or 2 * pool.capacity):
                    await _either(window.results[0], pool.resized())
                elif pool.queued:
                    await _either(window.results[0], asyncio.create_task(pool.drained()))
                else:
                    break
        while window.results:
            await asyncio.shield(window.results[0])
            yield window.pop()
        if not isinstance(ending, StopIteration):
            raise ending
    finally:
        await cancel_and_wait(window.tasks)


class _Window(Generic[T]):
    """The runs that have been started and not yet read."""

    def __init__(self, ordered: bool) -> None:
        self.tasks: set[asyncio.Task[T]] = set()
        # A future for each run, in the order that results are read. It completes with a finished task: that run's own
        # if `ordered`, and otherwise whichever finishes next.
        self.results: deque[asyncio.Future[asyncio.Task[T]]] = deque()
        self._ordered = ordered
        self._unfilled: deque[asyncio.Future[asyncio.Task[T]]] = deque()

    def start(self, run: Coroutine[Any, Any, T]) -> None:
        task = asyncio.create_task(run)
        self.tasks.add(task)
        self.results.append(result := task.get_loop().create_future())
        if self._ordered:
            task.add_done_callback(result.set_result)
        else:
            self._unfilled.append(result)
            task.add_done_callback(lambda finished: self._unfilled.popleft().set_result(finished))

    def pop(self) -> T:
        task = self.results.popleft().result()
        self.tasks.remove(task)
        return task.result()


async def _either(first: asyncio.Future[Any], change: asyncio.Future[None]) -> None:
    """Wait until one of the two is done, and then cancel `change`."""
    try:
        await asyncio.wait([first, change], return_when=asyncio.FIRST_COMPLETED)
    finally:
        change.cancel()
