"""A queue of concurrent branches, for a tree search whose next expansion depends on the results so far."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any, Generic, Self, TypeVar

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import BudgetExceeded, ScaffoldingError
from scaffolding.runtime.branches import result_or_error, root_cause
from scaffolding.types.candidate import Candidate

K = TypeVar("K")


class Pipeline(Generic[K]):
    """Runs branches concurrently and returns their results in launch order, so that the search is deterministic.

    Each branch has a key of type `K`, which comes back with its result. A failed branch is dropped, as in `ctx.gather`.
    Leaving the `async with` block cancels the branches that are still in flight.
    """

    def __init__(self) -> None:
        self.launched = 0
        self.out_of_budget = False
        self._in_flight: deque[tuple[K, asyncio.Task[Candidate]]] = deque()
        self._results: list[Candidate] = []
        self._errors: list[ScaffoldingError] = []

    def __len__(self) -> int:
        return len(self._in_flight)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await cancel_and_wait(task for _, task in self._in_flight)

    def launch(self, key: K, branch: Coroutine[Any, Any, Candidate]) -> None:
        self._in_flight.append((key, asyncio.create_task(branch)))
        self.launched += 1

    async def oldest(self) -> tuple[K, Candidate | None]:
        """Wait for the oldest branch in flight, and return its key and its result. The result is None if it failed."""
        key, task = self._in_flight[0]
        while True:
            for _, other in self._in_flight:  # An error that ends the run is raised at once, even from a later branch.
                if other.done() and other.exception():
                    await result_or_error(other)
            if task.done():
                break
            running = [other for _, other in self._in_flight if not other.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        self._in_flight.popleft()
        outcome = await result_or_error(task)
        if isinstance(outcome, ScaffoldingError):
            self._errors.append(outcome)
            self.out_of_budget |= isinstance(outcome, BudgetExceeded)
            return key, None
        self._results.append(outcome)
        return key, outcome

    def results(self) -> list[Candidate]:
        """The successful results that `oldest` has returned. If every branch failed, this raises the root cause."""
        if not self._results:
            raise root_cause(self._errors)
        return self._results
