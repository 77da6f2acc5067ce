"""The protocol between the scheduler and whatever offers tools, and the life of those in one scaffold."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias

from scaffolding.concurrency import cancel_and_wait
from scaffolding.types.base import check_count, check_seconds
from scaffolding.types.prompt import ToolSpec
from scaffolding.worker import Worker

Attempt: TypeAlias = Callable[[], Awaitable[str]]

TIMEOUT = 60.0  # seconds
MAX_OUTPUT = 16_000  # characters
CONCURRENCY = 16


class ToolSource(Worker):
    """A worker whose tasks are calls of its tools. Like any other it does not queue, retry or watch the clock."""

    specs: tuple[ToolSpec, ...] = ()  # read after `start`
    needs_start = True

    def __init__(self, timeout: float, max_output: int, concurrency: int) -> None:
        check_seconds("timeout", timeout)
        check_count("max_output", max_output)
        check_count("concurrency", concurrency)
        self.timeout, self.max_output, self.capacity = timeout, max_output, concurrency

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def may_repeat(self, name: str) -> bool:
        raise NotImplementedError

    def prepare(self, name: str, arguments: str) -> Attempt:
        """Check the JSON text of a call, and return what runs it.

        Both raise `WorkerError` in words for the model. A passing fault is a `WorkerUnavailable`.
        """
        raise NotImplementedError


class OpenSources:
    """The sources that one scaffold has used. Each starts once, for all runs; a failed start is tried again later."""

    def __init__(self) -> None:
        self._starts: dict[ToolSource, asyncio.Task[ToolSource]] = {}

    async def open(self, sources: Iterable[ToolSource]) -> None:
        for start in [self._start(source) for source in sources if source.needs_start]:
            if not start.done():
                await asyncio.wait([start])  # which leaves it running for other runs if this one is cancelled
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
