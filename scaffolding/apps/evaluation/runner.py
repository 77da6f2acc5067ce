"""Runs one method over many questions, grades each result, and decides when repeated failures should stop it."""

import asyncio
import traceback
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from scaffolding.answers.grouping import voted_answers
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
from scaffolding.runtime.result import Result
from scaffolding.scaffold import Scaffold
from scaffolding.types.candidate import leaves

MAX_CONSECUTIVE_FAILURES = 20


@dataclass(frozen=True)
class Attempt:
    """One try at one question. `result` is set if the run gave an answer, and `cause` if the question failed."""

    outcome: Outcome
    result: Result | None = None
    cause: Exception | None = None


@dataclass
class MethodRunner:
    scaffold: Scaffold  # It has already started.
    method: Method
    questions: Sequence[Question]
    grader: Grader
    run_options: dict[str, Any]  # These go to `Scaffold.map`, which derives each question's seed from its index.
    _clock: SharedClock = field(default_factory=SharedClock)

    async def attempts(self, untried: Sequence[int], failed: Sequence[int]) -> AsyncGenerator[Attempt, None]:
        """Yield an attempt at each of these questions as it finishes. Closing the generator cancels the rest.

        It raises when the remaining questions would fail too: a role is lost, or many in a row have failed. Questions
        that had `failed` before do not count towards that, so each resumption gets further.
        """
        # "In a row" means in the file's order. Failures finish first, so even scattered ones arrive back to back.
        places = {index: place for place, index in enumerate(untried)}
        failed_places: set[int] = set()
        traced = False
        async with aclosing(self._run_and_grade([*untried, *failed])) as attempts:
            async for attempt in attempts:
                yield attempt
                # A bad prompt says nothing about the other questions.
                if (cause := attempt.cause) is None or isinstance(cause, PromptError):
                    continue
                if not traced and not isinstance(cause, ScaffoldingError):  # A bug's traceback is shown once.
                    traced = True
                    say("".join(traceback.format_exception(cause)).rstrip())
                self._raise_if_a_role_is_lost()
                if (place := places.get(attempt.outcome.index)) is not None:
                    failed_places.add(place)
                    if _streak(failed_places, place) >= MAX_CONSECUTIVE_FAILURES:
                        raise ScaffoldingError(
                            f"Stopped, as {MAX_CONSECUTIVE_FAILURES} questions in a row failed. {_described(cause)}"
                        )

    async def _run_and_grade(self, indices: Sequence[int]) -> AsyncGenerator[Attempt, None]:
        """Grade each result in its own task, so that a slow grade holds up neither the model nor other grades."""
        results = self.scaffold.map(
            self.method.controller, self._prompts(indices), indices=indices, ordered=False, **self.run_options
        )
        unread = len(indices)
        reading: asyncio.Future[Result] | None = None
        grading: list[asyncio.Task[Attempt]] = []
        pending: list[asyncio.Future[Any]] = []
        try:
            while unread or grading:
                # `map` starts runs only while it is read, so this bounds the ungraded work that a kill would lose.
                if unread and not reading and len(grading) < 2 * max(1, self.scaffold.roles["generator"].capacity):
                    reading = asyncio.ensure_future(anext(results))
                pending = [*grading, reading] if reading else [*grading]
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in grading if task.done()]:
                    grading.remove(task)
                    yield task.result()
                if reading and reading.done():
                    grading.append(asyncio.create_task(self._attempt(reading.result())))
                    reading, unread = None, unread - 1
        finally:
            await cancel_and_wait([*pending, *grading])
            await results.aclose()

    def _prompts(self, indices: Sequence[int]) -> Iterator[str]:
        for index in indices:
            self._clock.start(index)  # `map` takes a prompt just when it starts the run.
            yield self.questions[index].text

    async def _attempt(self, result: Result) -> Attempt:
        assert result.index is not None
        question = self.questions[result.index]
        known: dict[str, Any] = {"controller": self.method.key, "index": result.index, "id": question.id}
        known |= {"usage": result.usage, "seconds": self._clock.stop(result.index, result.usage.seconds)}
        known |= {"cut_off": result.cut_off, "total_samples": len(leaves(result.candidate)) if result.candidate else 0}
        wrong = False if self.grader.grades(question) else None
        try:
            if result.stop_reason == "error":
                raise result.errors[-1]
            # A vote that lost samples to an outage is not the method that was asked for, so it fails and is retried.
            for error in result.errors:
                if isinstance(error, WorkerUnavailable | Overloaded):
                    raise error
            grades = {} if wrong is None else await self._grades(question, result)
        except ConfigError:
            raise
        except BudgetExceeded:  # The budget is part of the method, so no answer within it counts as wrong.
            return Attempt(Outcome(**known, status="budget", correct=wrong))
        except Exception as error:
            return Attempt(Outcome(**known, status="failed", errors=(_described(error),)), cause=error)
        assert result.candidate is not None
        [stated] = voted_answers(self.run_options["kind"], [result.candidate])
        outcome = Outcome(
            **known,
            **grades,
            status="budget" if result.stop_reason == "budget" else "done",
            answer=result.answer,
            answer_with_unit=None if stated == result.answer else stated,
            samples=len(result.candidates),
            errors=tuple(map(_described, result.errors)),
            text=result.text,
            thought_opener=result.candidate.thought_opener,
        )
        return Attempt(outcome, result)

    async def _grades(self, question: Question, result: Result) -> dict[str, Any]:
        # A failure or a budget drops samples by their length or content, so the rest would bias pass@k.
        whole = result.stop_reason == "done" and len(result.candidates) == self.method.independent_samples
        assert result.candidate is not None
        winner, *samples = await self.grader.verdicts(
            question, [result.candidate, *(result.candidates if whole else ())]
        )
        return {"correct": winner, "correct_samples": sum(samples) if whole else None}

    def _raise_if_a_role_is_lost(self) -> None:
        for role, status in self.scaffold.roles.items():
            if status.lost:
                raise WorkerLost(f"Stopped, as the {role} is lost: {status.lost}")


def _streak(places: set[int], place: int) -> int:
    """Return the length of the run of consecutive numbers in `places` that includes `place`."""
    first = last = place
    while first - 1 in places:
        first -= 1
    while last + 1 in places:
        last += 1
    return last - first + 1


def _described(error: Exception) -> str:
    return without_credentials(f"{type(error).__name__}: {error}")
