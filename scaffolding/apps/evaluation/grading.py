"""Grades answers, by equivalence to the gold answer or with the user's `--grader` function."""

import asyncio
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial

from scaffolding.answers.grouping import group, voted_answers
from scaffolding.answers.kinds import Kind, resolve_kind
from scaffolding.answers.undecided import track_undecided
from scaffolding.apps import user_code
from scaffolding.apps.evaluation.datasets import Question
from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError, WorkerUnavailable
from scaffolding.types.candidate import Candidate

Check = Callable[[str, str, str | None], object]  # The arguments are the question, the answer and the gold answer.

_MIN_IDENTICAL_GOLDS = 10  # Fewer gold answers than this may all be equal by chance.


class Grader:
    def __init__(self, kind: Kind, spec: str | None) -> None:
        self._kind = kind
        self._spec = spec
        self._check = None if spec is None else _loaded(spec)
        self._lock = asyncio.Lock()  # A user's blocking grader may not be thread-safe, so calls take turns.

    def grades(self, question: Question) -> bool:
        return self._check is not None or question.gold is not None

    def warning(self, questions: Sequence[Question]) -> str | None:
        """Return a warning if these gold answers would give an accuracy that looks plausible but is meaningless."""
        golds = [question.gold for question in questions if question.gold is not None]
        if self._check is not None or not golds:
            return None
        if self._kind is resolve_kind("math") and all(re.fullmatch("[A-J]", gold) for gold in golds):
            return "Every gold answer is a letter, and answers are read as maths: --kind choice reads choices."
        if len(golds) >= _MIN_IDENTICAL_GOLDS and len(set(golds)) == 1:
            return f"Every gold answer is {golds[0]!r:.60}, so merely stating it counts as right: see --grader."
        return None

    async def verdicts(self, question: Question, candidates: Sequence[Candidate]) -> list[bool | None]:
        """Return whether each candidate is right, or None if that timed out. Each distinct answer is graded once."""
        # Extraction takes the unit from a plain number, and without it "5 km" would equal the gold answer "5 cm".
        answers = [each.answer for each in candidates] if self._check else voted_answers(self._kind, candidates)
        distinct = [answer for answer in dict.fromkeys(answers) if answer is not None]
        verdicts = {answer: await self._verdict(question, answer) for answer in distinct}
        return [False if answer is None else verdicts[answer] for answer in answers]

    async def _verdict(self, question: Question, answer: str) -> bool | None:
        """A comparison without a verdict is false, also inside a user's grader, but that makes no answer wrong."""
        with track_undecided() as undecided:
            if await self._is_right(question, answer):
                return True
        reasons = {each.reason for each in undecided}
        if "crashed" in reasons:
            raise WorkerUnavailable("The process that compares formulas kept failing while an answer was graded.")
        return None if "too_hard" in reasons else False

    async def _is_right(self, question: Question, answer: str) -> bool:
        if self._check is None:
            gold = question.gold_with_unit if self._kind is resolve_kind("math") else None
            return await group(self._kind, [gold or question.gold, answer]) == [[0, 1]]
        async with self._lock:
            verdict = await in_thread(partial(self._check, question.text, answer, question.gold))
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if verdict not in (True, False):
            raise ConfigError(f"The grader {self._spec} must return True or False, and returned {verdict!r:.60}")
        return bool(verdict)


def _loaded(spec: str) -> Check:
    check: Check = user_code.load(spec)
    try:
        inspect.signature(check).bind("question", "answer", "gold")
    except (TypeError, ValueError):
        raise ConfigError(f"The grader {spec} must be a function of (question, answer, gold).") from None
    return check
