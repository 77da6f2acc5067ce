"""Helpers that asyncio lacks: cancellation that waits for clean-up, and threads that never delay exit."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_CLEANUP_TIMEOUT = 5.0  # seconds that a cancelled task gets to clean up before it is cancelled again
_POLL_INTERVAL = 0.01  # seconds
# The tasks that we have cancelled already, since a second cancellation would cut their clean-up short.
# `Task.cancelling` cannot tell us this, because a failed TaskGroup leaves it set.
_cancelled: WeakSet[asyncio.Future[Any]] = WeakSet()


def cancel_once(task: asyncio.Future[Any]) -> None:
    """Cancel `task`, unless we have done so before."""
    if task not in _cancelled and task.cancel():
        _cancelled.add(task)


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel `tasks`, wait until all have ended, and discard their results and errors.

    If the caller is itself cancelled meanwhile, that cancellation is raised only after they have ended.
    """
    tasks = list(tasks)
    for task in tasks:
        cancel_once(task)
    interrupted: asyncio.CancelledError | None = None
    while pending := [task for task in tasks if not task.done()]:
        try:
            _, overdue = await asyncio.wait(pending, timeout=_CLEANUP_TIMEOUT)
        except asyncio.CancelledError as error:
            interrupted = error
        else:
            for task in overdue:
                task.cancel()
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Reading the error keeps asyncio from logging it as never retrieved.
    if interrupted:
        raise interrupted


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest. It is raised as itself, not in a group."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Run `call` on a new daemon thread. Python cannot stop a thread, so a cancelled call is left to run on."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def resolve(setter: Callable[[Any], None], value: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
            loop.call_soon_threadsafe(lambda: None if outcome.done() else setter(value))

    def work() -> None:
        try:
            resolve(outcome.set_result, call())
        except StopIteration as error:  # A future refuses this exception, which would leave the caller waiting.
            wrapped = RuntimeError("the function raised StopIteration")
            wrapped.__cause__ = error
            resolve(outcome.set_exception, wrapped)
        except BaseException as error:
            resolve(outcome.set_exception, error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="scaffolding-call", daemon=True).start()
    return outcome


class ThreadLimiter:
    """`in_thread` for at most `limit` calls at once. A cancelled call counts until its thread has really returned."""

    def __init__(self, limit: int) -> None:
        self._slots = threading.Semaphore(limit)

    async def run(self, call: Callable[[], T]) -> T:
        # The semaphore is polled, because the thread that frees a slot may outlive the event loop that started it.
        while not self._slots.acquire(blocking=False):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_INTERVAL)

        def holding_slot() -> T:
            try:
                return call()
            finally:
                self._slots.release()

        return await in_thread(holding_slot)
