"""One method over many questions: enough in flight to keep the model busy, and each outcome as soon as it is known."""

import asyncio
import traceback
from collections.abc import AsyncGenerator, Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any

from scaffolding.apps.evaluation.clock import SharedClock
from scaffolding.apps.evaluation.datasets import Question
from scaffolding.apps.evaluation.grading import Grader
from scaffolding.apps.evaluation.methods import Method
from scaffolding.apps.evaluation.outcome import Outcome
from scaffolding.apps.terminal import say, without_credentials
from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import (
    BudgetExceeded,
    ConfigError,
    Overloaded,
    PromptError,
    ScaffoldingError,
    WorkerLost,
    WorkerUnavailable,
)
from scaffolding.runtime.context import Context
from scaffolding.runtime.result import Result
from scaffolding.runtime.run import derive_seed
from scaffolding.scaffold import Scaffold
from scaffolding.scheduling.backpressure import room_for_another
from scaffolding.tracing.trace import Usage
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt

MAX_CONSECUTIVE_FAILURES = 20


@dataclass(frozen=True)
class Attempt:
    outcome: Outcome
    result: Result | None = None  # if it finished with one
    cause: Exception | None = None  # if it failed


@dataclass
class MethodRunner:
    scaffold: Scaffold  # started
    method: Method
    questions: Sequence[Question]
    grader: Grader
    run_options: dict[str, Any]  # of `Scaffold.run`, with the seed of the whole evaluation
    _clock: SharedClock = field(default_factory=SharedClock)

    async def attempts(self, untried: Sequence[int], failed: Sequence[int]) -> AsyncGenerator[Attempt, None]:
        """Yield an attempt at each of these questions, in the order that they end. Closing cancels the rest.

        It raises once the others would only fail too. Known failures never count towards that, so each resumption
        gets further.
        """
        # Neighbours in the file, not in time: failures end first, so a few scattered ones would arrive in a row.
        places = {index: place for place, index in enumerate(untried)}
        failed_places: set[int] = set()
        traced = False
        pool, waiting = self.scaffold._scheduler.pool("generator"), [*untried, *failed][::-1]
        ended: asyncio.Queue[asyncio.Task[Attempt]] = asyncio.Queue()
        running: set[asyncio.Task[Attempt]] = set()
        room = asyncio.Event()

        async def launch() -> None:
            while waiting:
                await room_for_another(running, room, pool)
                running.add(task := asyncio.create_task(self._attempt(waiting.pop())))
                task.add_done_callback(ended.put_nowait)
                await asyncio.sleep(0)  # let it queue its tasks, or the pool would always look idle

        launcher = asyncio.create_task(launch())
        try:
            for _ in range(len(waiting)):
                running.remove(task := await ended.get())
                room.set()
                yield (attempt := task.result())
                if (cause := attempt.cause) is None or isinstance(cause, PromptError):  # its question's own fault
                    continue
                if not traced and not isinstance(cause, ScaffoldingError):
                    traced = True
                    say("".join(traceback.format_exception(cause)).rstrip())
                self._raise_if_a_role_is_lost()
                if (place := places.get(attempt.outcome.index)) is not None:
                    failed_places.add(place)
                    if _streak(failed_places, place) >= MAX_CONSECUTIVE_FAILURES:
                        raise ScaffoldingError(
                            f"Stopped, as {MAX_CONSECUTIVE_FAILURES} questions in a row failed. {_described(cause)}"
                        )
        finally:
            await cancel_and_wait([launcher, *running])

    async def _attempt(self, index: int) -> Attempt:
        question, controller = self.questions[index], self.method.controller
        known: dict[str, Any] = {"controller": self.method.key, "index": index, "id": question.id}
        wrong = False if self.grader.grades(question) else None
        context: Context | None = None

        def watcher(ctx: Context, prompt: Prompt | Candidate) -> Awaitable[Candidate]:
            nonlocal context
            context = ctx  # a run that raises has no result to tell what it used
            return controller(ctx, prompt)

        watcher.__name__ = getattr(controller, "__name__", type(controller).__name__)
        seed = derive_seed(self.run_options["seed"], index)  # the one that `Scaffold.map` gives this question
        run_options: dict[str, Any] = self.run_options | {"seed": seed}
        mark = self._clock.start()
        try:
            try:
                result = await self.scaffold.run(watcher, question.text, **run_options)
            finally:
                known |= {"seconds": self._clock.stop(mark), "usage": context.usage if context else Usage()}
            # A vote thinned by an outage is not the method that was asked for, and another try can do better.
            for error in result.errors:
                if isinstance(error, WorkerUnavailable | Overloaded):
                    raise error
            grades = {} if wrong is None else await self._grades(question, result)
        except ConfigError:
            raise
        except BudgetExceeded:  # the budget is part of the method, so to leave this out would flatter it
            return Attempt(Outcome(**known, status="budget", correct=wrong))
        except Exception as error:
            return Attempt(Outcome(**known, status="failed", errors=(_described(error),)), cause=error)
        outcome = Outcome(
            **known,
            **grades,
            status="budget" if result.stop_reason == "budget" else "done",
            answer=result.answer,
            samples=len(result.candidates),
            errors=tuple(map(_described, result.errors)),
            text=result.text,
        )
        return Attempt(outcome, result)

    async def _grades(self, question: Question, result: Result) -> dict[str, Any]:
        # A failure or a budget drops samples by their length or content, which leaves the rest a biased set.
        whole = result.stop_reason == "done" and len(result.candidates) == self.method.independent_samples
        answers = [candidate.answer for candidate in result.candidates] if whole else []
        right = await self.grader.right(question, [result.answer, *answers])
        count = sum(answer in right for answer in answers)
        return {"correct": result.answer in right, "correct_samples": count if whole else None}

    def _raise_if_a_role_is_lost(self) -> None:
        for role, pool in self.scaffold._scheduler.pools.items():
            if pool.lost:
                raise WorkerLost(f"Stopped, as the {role} is lost: {pool.lost}")


def _streak(places: set[int], place: int) -> int:
    """The length of the unbroken row of `places` through `place`."""
    first = last = place
    while first - 1 in places:
        first -= 1
    while last + 1 in places:
        last += 1
    return last - first + 1


def _described(error: Exception) -> str:
    return without_credentials(f"{type(error).__name__}: {error}")
