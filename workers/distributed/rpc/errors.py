"""Errors on the wire: a name from a fixed list and a message."""

import math

from scaffolding.errors import (
    ConfigError,
    NoAccess,
    Overloaded,
    PromptError,
    PromptTooLong,
    ScaffoldingError,
    WorkerError,
    WorkerLost,
    WorkerUnavailable,
)
from scaffolding.scheduling.replica import Declined
from scaffolding.workers.distributed.rpc.messages import Failure, printable

_KINDS = (
    ConfigError,
    NoAccess,
    PromptError,
    PromptTooLong,
    WorkerError,
    WorkerUnavailable,
    WorkerLost,
    Declined,
    Overloaded,
)
_NAMED: dict[str, type[ScaffoldingError]] = {kind.__name__: kind for kind in _KINDS}
_LONGEST = 2000  # characters of a message


def failure_of(error: BaseException) -> Failure:
    """A subclass crosses as its nearest known base, and a bug as a `WorkerError` that names it."""
    known = next((kind for kind in type(error).__mro__ if kind in _KINDS), None)
    message = str(error) if known else f"{type(error).__name__}: {error}"
    after = error.retry_after if isinstance(error, WorkerUnavailable) else None
    return Failure(
        name=(known or WorkerError).__name__,
        message=message[:_LONGEST],
        retry_after=after if after is not None and 0 <= after < math.inf else None,
    )


def error_of(failure: Failure, member: str) -> ScaffoldingError:
    kind = _NAMED.get(failure.name, WorkerError)
    message = f"{member}: {printable(failure.message[:_LONGEST])}"
    return kind(message, retry_after=failure.retry_after) if issubclass(kind, WorkerUnavailable) else kind(message)
