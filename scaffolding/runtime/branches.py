"""What happens when one branch of a method fails: the method drops it, or the run ends."""

from collections.abc import Awaitable, Iterable
from typing import TypeVar

from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError

T = TypeVar("T")


async def result_or_error(branch: Awaitable[T]) -> T | ScaffoldingError:
    """The result of `branch`, or its error if a method may go on without it. The run has already recorded that error.

    A `ConfigError` is raised, because the other branches would meet it too. So is any exception that is not ours.
    """
    try:
        return await branch
    except ConfigError:
        raise
    except ScaffoldingError as error:
        return error


def root_cause(errors: Iterable[Exception]) -> Exception:
    """The error to raise when no branch is left: a `ConfigError` first, then a failure, and a spent budget last."""
    return min(errors, key=lambda error: (not isinstance(error, ConfigError), isinstance(error, BudgetExceeded)))
