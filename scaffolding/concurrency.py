"""What asyncio lacks: a cancellation that always completes, and threads that never delay exit."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_PATIENCE = 5.0  # seconds that a task gets to clean up before it is cancelled again
# A second cancel would cut their clean-up short. `Task.cancelling` cannot tell: a failed TaskGroup leaves it set.
_cancelled: WeakSet[asyncio.Future[Any]] = WeakSet()


async def cancel_and_wait(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Return once all `tasks` have ended, dropping their outcomes. Being cancelled meanwhile is put off until then."""
    tasks = list(tasks)
    for task in tasks:
        if task not in _cancelled and task.cancel():
            _cancelled.add(task)
    interrupted: asyncio.CancelledError | None = None
    while pending := [task for task in tasks if not task.done()]:
        try:
            _, stubborn = await asyncio.wait(pending, timeout=_PATIENCE)
        except asyncio.CancelledError as error:
            interrupted = error
        else:
            for task in stubborn:
                task.cancel()
    for task in tasks:
        if not task.cancelled():
            task.exception()  # marks it as seen
    if interrupted:
        raise interrupted


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """`asyncio.gather`, where the first failure cancels the rest. Unlike in a `TaskGroup`, it arrives as itself."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(tasks)


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Run `call` on a daemon thread of its own. Cancelling abandons it: Python cannot stop a thread."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: object) -> None:
        with suppress(RuntimeError):  # the loop has closed, and the caller is gone
            loop.call_soon_threadsafe(lambda: None if outcome.done() else setter(value))

    def work() -> None:
        try:
            settle(outcome.set_result, call())
        except StopIteration as error:  # futures refuse it, which would leave the caller waiting for ever
            wrapped = RuntimeError("the function raised StopIteration")
            wrapped.__cause__ = error
            settle(outcome.set_exception, wrapped)
        except BaseException as error:
            settle(outcome.set_exception, error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="scaffolding-call", daemon=True).start()
    return outcome
