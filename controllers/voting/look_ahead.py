"""Samples that run in parallel, for a stopping rule that must read them one after another."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Self, TypeAlias

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt

# The answers of the samples that have ended, read or not, by launch index. A failed sample's is None.
Arrived: TypeAlias = Mapping[int, str | None]


class LookAhead:
    """Yields up to `n` runs of `controller` in launch order, without those that fail. Leaving cancels the rest.

    Finishing order favours short samples, so it must not reach the reader. It only steers `horizon`, which says how
    many samples should have been launched by now: that trades tokens for latency, and cannot change what is read.
    Samples take the same places in the call tree as in `ctx.gather`. If all fail and one is `required`, the cause is
    raised.
    """

    def __init__(
        self,
        ctx: Context,
        controller: Controller,
        prompt: Prompt | Candidate,
        n: int,
        horizon: Callable[[Arrived], int],
        *,
        required: bool = True,
    ) -> None:
        self._run = partial(ctx.run, controller, prompt)
        self._n = n
        self._horizon = horizon
        self._required = required
        self._tasks: list[asyncio.Task[Candidate]] = []
        self._arrived: dict[int, str | None] = {}
        self._read = 0
        self._failures: list[ScaffoldingError] = []
        self._fatal: BaseException | None = None
        self._news = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await cancel_and_wait(self._tasks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Candidate:
        while self._read < self._n:
            if self._fatal:
                raise self._fatal
            if self._read not in self._arrived:
                self._launch()  # only now that the reader has seen all it can, and still wants more
                self._news.clear()
                await self._news.wait()
                continue
            task = self._tasks[self._read]
            self._read += 1
            try:
                return task.result()
            except ConfigError:  # only now, as in a sequential run: a replay may lack a sample that is never read
                raise
            except ScaffoldingError as error:  # the run has recorded it
                self._failures.append(error)
        if self._required and len(self._failures) == self._n:
            raise min(self._failures, key=lambda error: isinstance(error, BudgetExceeded))
        raise StopAsyncIteration

    def _launch(self) -> None:
        wanted = min(self._n, max(self._read + 1, self._horizon(self._arrived)))
        for index in range(len(self._tasks), wanted):
            self._tasks.append(asyncio.create_task(self._run()))
            self._tasks[index].add_done_callback(partial(self._note, index))

    def _note(self, index: int, task: asyncio.Task[Candidate]) -> None:
        self._arrived[index] = None
        if not task.cancelled():
            if (error := task.exception()) is None:
                self._arrived[index] = task.result().answer
            elif not isinstance(error, ScaffoldingError):
                self._fatal = self._fatal or error  # a bug does not wait for its turn to be read
        self._news.set()
