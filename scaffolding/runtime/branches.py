"""What happens when one branch of a method fails: the method drops it, or the run ends."""

from collections.abc import Awaitable, Iterable
from typing import TypeVar

from scaffolding.errors import BudgetExceeded, ConfigError, PatienceExceeded, ScaffoldingError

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
    """The error to raise when no branch is left: one that ends the run first, then a failure, and a spent budget last."""
    return min(errors, key=lambda error: (not ends_the_run(error), isinstance(error, BudgetExceeded)))
