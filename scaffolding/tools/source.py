"""`ToolSource`, the interface through which the scheduler calls tools, and the starting and closing of sources."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from scaffolding.concurrency import cancel_and_wait
from scaffolding.types.base import check_count, check_seconds
from scaffolding.types.prompt import ToolSpec
from scaffolding.worker import Worker

# Runs a prepared tool call once, and returns its output. A retry calls it again.
PreparedCall: TypeAlias = Callable[[], Awaitable[str]]

TIMEOUT = 60.0  # In seconds.
MAX_OUTPUT = 16_000  # In characters.
CONCURRENCY = 16


class ToolSource(Worker):
    """A worker whose tasks are tool calls. As for any worker, the scheduler handles queueing, retries and timeouts."""

    specs: tuple[ToolSpec, ...] = ()  # These are valid only after `start`.
    needs_start = True

    def __init__(self, timeout: float, max_output: int, concurrency: int) -> None:
        check_seconds("timeout", timeout)
        check_count("max_output", max_output)
        check_count("concurrency", concurrency)
        self.timeout, self.max_output, self.capacity = timeout, max_output, concurrency

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def may_repeat(self, name: str) -> bool:
        """Whether a failed call of the tool `name` is safe to retry."""
        raise NotImplementedError

    def prepare(self, name: str, arguments: str) -> PreparedCall:
        """Validate a call's JSON `arguments`, and return the function that runs it.

        This method and that function both raise `WorkerError` with a message that the model will read. A transient
        failure is a `WorkerUnavailable`.
        """
        raise NotImplementedError


class OpenSources:
    """The sources that one scaffold has started. All its runs share them, and a failed start is retried on next use."""

    def __init__(self) -> None:
        self._starts: dict[ToolSource, asyncio.Task[ToolSource]] = {}

    async def open(self, sources: Iterable[ToolSource]) -> None:
        for start in [self._start(source) for source in sources if source.needs_start]:
            if not start.done():
                # Unlike a plain await, `asyncio.wait` leaves the start running for other runs if this one is cancelled.
                await asyncio.wait([start])
            start.result()

    async def close(self) -> None:
        starts, self._starts = self._starts, {}
        await cancel_and_wait(starts.values())
        await asyncio.gather(*(source.__aexit__() for source, start in starts.items() if not _failed(start)))

    def _start(self, source: ToolSource) -> asyncio.Task[ToolSource]:
        if source not in self._starts or _failed(self._starts[source]):
            self._starts[source] = asyncio.create_task(source.__aenter__())
        return self._starts[source]


def _failed(start: asyncio.Task[ToolSource]) -> bool:
    return start.done() and (start.cancelled() or start.exception() is not None)
