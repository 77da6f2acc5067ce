"""Says which rate limit or outage a command is waiting for."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from scaffolding.apps.terminal import printable, say, without_credentials
from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import RateLimited
from scaffolding.scaffold import Scaffold

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 2.0  # A backend is tried between pauses, and the wait has not ended then.
_LOG_SECONDS = 30.0


@asynccontextmanager
async def watching(scaffold: Scaffold, show: Callable[[str], None] | None) -> AsyncIterator[None]:
    """Keep `show` told of the wait, with "" for none. Without it, print a line at first and then now and again."""
    watcher = asyncio.create_task(_watch(scaffold, show))
    try:
        yield
    finally:
        await cancel_and_wait([watcher])


async def _watch(scaffold: Scaffold, show: Callable[[str], None] | None) -> None:
    clock = asyncio.get_running_loop().time
    began = seen = -math.inf
    logged: dict[str, float] = {}
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        now = clock()
        faults = ((role, status.waiting_for) for role, status in scaffold.roles.items() if status.waiting_for)
        role, fault = next(faults, ("", None))
        if fault is None:
            if show and now - seen > _LINGER_SECONDS:
                show("")
            continue
        began, seen = now if now - seen > _LINGER_SECONDS else began, now
        what = f"the rate limit of the {role}" if isinstance(fault, RateLimited) else f"the {role} to recover"
        cause = " ".join(without_credentials(str(fault)).split())
        text = f"Waiting for {what}{f' ({now - began:.0f} s so far)' * (now - began >= 1)}: {cause:.300}"
        if show:
            show(printable(text))
        elif now - logged.get(what, -math.inf) >= _LOG_SECONDS:
            logged[what] = now
            say(text)
