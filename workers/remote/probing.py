"""Asks a server about itself, so that a passing fault is never taken for its answer.

A start takes dozens of requests, and a probe follows a sample that is already paid for. Under a rate limit, neither
would ever get through if one fault made the scheduler begin again. So each request is first repeated here, briefly.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from scaffolding.errors import NoAccess, Outage, PromptError, TimedOut, WorkerError, WorkerUnavailable
from scaffolding.workers.remote.errors import QuotaSpent, ServerError

T = TypeVar("T")

PAUSES = (0.05, 0.1, 0.25, 0.5, 1.0, 2.0)  # in seconds


async def ask(request: Callable[[], Awaitable[T]]) -> T:
    """The reply to `request`. A fault that outlasts the pauses is an `Outage`, unless the address may be wrong."""
    pauses = iter(PAUSES)
    while True:
        try:
            return await request()
        except (Outage, ServerError) as error:
            pause = next(pauses, None)
            if pause is None or isinstance(error, TimedOut) or (error.retry_after or 0) > PAUSES[-1]:
                if isinstance(error, Outage):
                    raise
                raise Outage(str(error), retry_after=error.retry_after) from error
            pause = max(pause, error.retry_after or 0)
        await asyncio.sleep(pause)


async def ask_if_supported(request: Callable[[], Awaitable[T]]) -> T | None:
    """As `ask`, but None if the server lacks the route, hides it, or refuses this request."""
    try:
        return await ask(request)
    except (WorkerUnavailable, QuotaSpent):
        raise
    except (NoAccess, WorkerError, PromptError):
        return None
