"""Tells comparisons that reached no verdict from those that found a difference. Both count as "not equivalent"."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Undecided:
    """A comparison without a verdict. It is false, as `equivalent` is then.

    "too_hard": the formulas used up their CPU time, and would again. "no_checker": Math-Verify is not installed.
    "crashed": its process kept dying, so the comparison raised `WorkerUnavailable`, and may succeed later.
    """

    formulas: tuple[str, ...]  # the normalised pair, or the one formula that could not be read
    reason: Literal["too_hard", "no_checker", "crashed"]

    def __bool__(self) -> bool:
        return False


_lists: ContextVar[tuple[list[Undecided], ...]] = ContextVar("undecided", default=())


@contextmanager
def track_undecided() -> Iterator[list[Undecided]]:
    """Collect the undecided comparisons of the block, and of the tasks and threads that inherit its context."""
    found: list[Undecided] = []
    token = _lists.set((*_lists.get(), found))
    try:
        yield found
    finally:
        _lists.reset(token)


def report(undecided: Undecided) -> None:
    for found in _lists.get():
        found.append(undecided)
