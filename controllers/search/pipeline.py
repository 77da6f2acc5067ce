"""Several branches in flight, for a search whose next choice depends on the results so far."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any, Generic, Self, TypeVar

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError
from scaffolding.types.candidate import Candidate

K = TypeVar("K")


class Pipeline(Generic[K]):
    """Results are read in launch order, so what a search knows at each choice does not depend on timing.

    Failures are treated as `ctx.gather` treats them. Leaving the block cancels what is still in flight.
    """

    def __init__(self) -> None:
        self.launched = 0
        self.out_of_budget = False
        self._flying: deque[tuple[K, asyncio.Task[Candidate]]] = deque()
        self._results: list[Candidate] = []
        self._errors: list[BaseException] = []

    def __len__(self) -> int:
        return len(self._flying)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await cancel_and_wait(task for _, task in self._flying)

    def launch(self, key: K, branch: Coroutine[Any, Any, Candidate]) -> None:
        self._flying.append((key, asyncio.create_task(branch)))
        self.launched += 1

    async def oldest(self) -> tuple[K, Candidate | None]:
        """The earliest unread branch's key and result, which is None if it failed."""
        key, task = self._flying[0]
        while True:
            for _, other in self._flying:  # a bug in a later branch does not wait its turn
                error = other.exception() if other.done() else None
                if error and (isinstance(error, ConfigError) or not isinstance(error, ScaffoldingError)):
                    raise error
            if task.done():
                break
            running = [other for _, other in self._flying if not other.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        self._flying.popleft()
        if error := task.exception():
            self._errors.append(error)
            self.out_of_budget |= isinstance(error, BudgetExceeded)
            return key, None
        self._results.append(task.result())
        return key, task.result()

    def results(self) -> list[Candidate]:
        """All that were read. If there is none, the cause is raised: a failure before a spent budget."""
        if not self._results:
            raise min(self._errors, key=lambda error: isinstance(error, BudgetExceeded))
        return self._results
