"""What happens when one branch of a method fails: the method drops it, or the run ends."""

from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar

from scaffolding.errors import (
    BudgetExceeded,
    ConfigError,
    PatienceExceeded,
    SampleRejected,
    ScaffoldingError,
    WorkerError,
    WorkerUnavailable,
)

T = TypeVar("T")


def ends_the_run(error: Exception) -> bool:
    """These do, because the other branches would meet them too. A method may go on after our other errors."""
    return isinstance(error, ConfigError | PatienceExceeded)


async def result_or_error(branch: Awaitable[T]) -> T | ScaffoldingError:
    """The result of `branch`, or its error if a method may go on without it. The run has already recorded the error."""
    try:
        return await branch
    except ScaffoldingError as error:
        if ends_the_run(error):
            raise
        return error


def root_cause(errors: Iterable[Exception]) -> Exception:
    """The error to raise when no branch is left.

    One that ends the run comes first, then a failure, then a fault of the model's own, and a spent budget last.
    """
    return min(
        errors,
        key=lambda error: (
            not ends_the_run(error),
            isinstance(error, BudgetExceeded),
            isinstance(error, SampleRejected),
        ),
    )


def check_quorum(finished: int, errors: Sequence[Exception]) -> None:
    """Raise if a vote has lost most of its samples. Those that a budget left out were never meant to vote."""
    lost = [error for error in errors if not isinstance(error, BudgetExceeded)]
    if len(lost) > finished:
        cause = root_cause(lost)
        kind = next((kind for kind in (WorkerUnavailable, SampleRejected) if isinstance(cause, kind)), WorkerError)
        raise kind(f"{len(lost)} of {len(lost) + finished} samples failed, too many to choose from the rest: {cause}")
