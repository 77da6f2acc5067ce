"""Runs one method over many questions, grades each result, and decides when repeated failures should stop it."""

import asyncio
import inspect
import traceback
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import takewhile, tee
from typing import Any

from scaffolding.answers.grouping import voted_answers
from scaffolding.apps.evaluation import faults
from scaffolding.apps.evaluation.clock import SharedClock
from scaffolding.apps.evaluation.datasets import Question
from scaffolding.apps.evaluation.grading import Grader
from scaffolding.apps.evaluation.methods import Method
from scaffolding.apps.evaluation.outcome import Outcome
from scaffolding.apps.terminal import say, without_credentials
from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import BudgetExceeded, ConfigError, PromptError, ScaffoldingError, WorkerLost
from scaffolding.runtime.branches import ends_the_run
from scaffolding.runtime.context import Context, Controller
from scaffolding.runtime.result import Result
from scaffolding.scaffold import Scaffold
from scaffolding.types.candidate import Candidate, leaves
from scaffolding.types.prompt import Prompt

MAX_CONSECUTIVE_FAILURES = 20


@dataclass(frozen=True)
class Attempt:
    """One try at one question. `cause` is set if the question failed."""

    outcome: Outcome
    result: Result
    cause: Exception | None = None


class Stopped(ScaffoldingError):
    """The run was cancelled, because of an error that every question would meet."""


@dataclass
class MethodRunner:
    scaffold: Scaffold  # It has already started.
    method: Method
    questions: Sequence[Question]
    grader: Grader
    run_options: dict[str, Any]  # These go to `Scaffold.map`, which derives each question's seed from its index.
    # This is set once the remaining questions would fail too. The caller raises it after storing the attempts.
    stopped_by: Exception | None = None
    _clock: SharedClock = field(default_factory=SharedClock)
    _failed: dict[int, Outcome] = field(default_factory=dict)  # the last attempts at the questions that are retried
    _running: set[asyncio.Task[Any]] = field(default_factory=set)

    async def attempts(self, untried: Sequence[int], failed: Sequence[Outcome]) -> AsyncGenerator[Attempt, None]:
        """Yield an attempt at each of these questions as it finishes. Closing the generator cancels the rest.

        It stops at an error that waiting cannot cure, when a role is lost, or when many questions in a row have failed.
        Those that had `failed` before do not count towards that, so each resumption gets further. The runs that it then
        cancels are yielded as failed, if they cost anything.
        """
        self._failed = {outcome.index: outcome for outcome in failed}
        # "In a row" means in the file's order. Failures finish first, so even scattered ones arrive back to back.
        places = {index: place for place, index in enumerate(untried)}
        failed_places: set[int] = set()
        traced = False
        async with aclosing(self._run_and_grade([*untried, *self._failed])) as attempts:
            async for attempt in attempts:
                cause, usage = attempt.cause, attempt.outcome.usage
                if isinstance(cause, Stopped | ConfigError) and not (usage.completion_tokens or usage.lower_bound):
                    continue
                yield attempt
                # A bad prompt says nothing about the other questions.
                if cause is None or isinstance(cause, PromptError) or self.stopped_by:
                    continue
                if not traced and not isinstance(cause, ScaffoldingError):  # A bug's traceback is shown once.
                    traced = True
                    say("".join(traceback.format_exception(cause)).rstrip())
                for role, status in self.scaffold.roles.items():
                    if status.lost:
                        self._stop(WorkerLost(f"Stopped, as the {role} is lost: {status.lost}"))
                if (place := places.get(attempt.outcome.index)) is not None:
                    failed_places.add(place)
                    if _streak(failed_places, place) >= MAX_CONSECUTIVE_FAILURES:
                        streak = f"{MAX_CONSECUTIVE_FAILURES} questions in a row failed"
                        self._stop(ScaffoldingError(f"Stopped, as {streak}. {_described(cause)}"))

    async def _run_and_grade(self, indices: Sequence[int]) -> AsyncGenerator[Attempt, None]:
        """Grade each result in its own task, so that a slow grade holds up neither the model nor other grades."""
        numbers, for_prompts = tee(takewhile(lambda _: not self.stopped_by, indices))
        results = self.scaffold.map(
            self._stoppable(), map(self._prompt, for_prompts), indices=numbers, ordered=False, **self.run_options
        )
        unread = True
        reading: asyncio.Future[Result | None] | None = None
        grading: list[asyncio.Task[Attempt]] = []
        pending: list[asyncio.Future[Any]] = []
        try:
            while unread or grading:
                # `map` starts runs only while it is read, so this bounds the ungraded work that a kill would lose.
                if unread and not reading and len(grading) < 2 * max(1, self.scaffold.roles["generator"].capacity):
                    reading = asyncio.ensure_future(anext(results, None))
                pending = [*grading, reading] if reading else [*grading]
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in grading if task.done()]:
                    grading.remove(task)
                    yield task.result()
                if reading and reading.done():
                    if result := reading.result():
                        grading.append(asyncio.create_task(self._attempt(result)))
                    reading, unread = None, result is not None
        finally:
            await cancel_and_wait([*pending, *grading])
            await results.aclose()

    def _stoppable(self) -> Controller:
        """Wrap the controller, so that a run that `_stop` cancels still gives a result, with its usage and samples."""
        controller = self.method.controller
        function = getattr(controller, "func", controller)
        name = getattr(function, "__name__", type(function).__name__)

        async def stoppable(ctx: Context, prompt: Prompt | Candidate) -> Candidate:
            task = asyncio.current_task()
            assert task
            try:
                if not self.stopped_by:
                    self._running.add(task)
                    if not inspect.isawaitable(pending := controller(ctx, prompt)):
                        raise ConfigError(f"The controller {name} must be an async function.")
                    return await pending
            except asyncio.CancelledError:
                if not self.stopped_by or task.uncancel():
                    raise
            except Exception as error:
                if ends_the_run(error):
                    self._running.discard(task)
                    self._stop(error)
                raise
            finally:
                self._running.discard(task)
            raise Stopped(f"The evaluation stopped: {self.stopped_by}")

        stoppable.__name__ = name
        return stoppable

    def _stop(self, cause: Exception) -> None:
        if self.stopped_by is None:
            self.stopped_by = cause
            for task in self._running:
                task.cancel()

    def _prompt(self, index: int) -> str:
        self._clock.start(index)  # `map` takes a prompt just when it starts the run.
        return self.questions[index].text

    async def _attempt(self, result: Result) -> Attempt:
        assert result.index is not None
        question = self.questions[result.index]
        known: dict[str, Any] = {"controller": self.method.key, "index": result.index, "id": question.id}
        known |= {"usage": result.usage, "seconds": self._clock.stop(result.index, result.usage.seconds)}
        known |= {"cut_off": result.cut_off, "total_samples": len(leaves(result.candidate)) if result.candidate else 0}
        known |= {"lost": result.lost}
        wrong = False if self.grader.grades(question) else None
        earlier = self._failed.get(result.index)
        try:
            if cause := faults.cause_of_failure(result, earlier.suspects if earlier else ()):
                raise cause
            if wrong is not None and result.candidate:
                known |= await self._grades(question, result)
                # A second time-out shows that the answer is too hard to grade, so it then stays ungraded.
                if known["correct"] is None and not (earlier and earlier.undecided):
                    raise ScaffoldingError(f"Grading the answer {result.answer!r:.80} timed out.")
        except Exception as error:
            if ends_the_run(error):
                self._stop(error)
            known |= {"status": "failed", "suspects": faults.suspects(result), "errors": (_described(error),)}
            return Attempt(Outcome(**known), result, error)
        errors = tuple(_described(error) for error in result.errors if not isinstance(error, BudgetExceeded))
        if result.candidate is None:  # The budget ran out, or the model's samples were refused, so it gave no answer.
            known["status"] = "budget" if isinstance(result.errors[-1], BudgetExceeded) else "done"
            return Attempt(Outcome(**known, correct=wrong, errors=errors), result)
        [stated] = voted_answers(self.run_options["kind"], [result.candidate])
        outcome = Outcome(
            **known,
            status="budget" if result.stop_reason == "budget" else "done",
            answer=result.answer,
            answer_with_unit=None if stated == result.answer else stated,
            samples=len(result.candidates),
            errors=errors,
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
        undecided = None in (winner, *samples)
        right = samples.count(True) if whole and not undecided else None
        return {"correct": winner, "correct_samples": right, "undecided": undecided}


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
