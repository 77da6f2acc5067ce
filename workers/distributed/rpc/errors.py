"""Errors on the wire. Each crosses as a message and a class name from a fixed list, so nothing is unpickled."""

import math

from scaffolding.errors import (
    ConfigError,
    NoAccess,
    Outage,
    Overloaded,
    PromptError,
    PromptTooLong,
    RateLimited,
    SampleRejected,
    ScaffoldingError,
    TimedOut,
    WorkerError,
    WorkerLost,
    WorkerUnavailable,
)
from scaffolding.scheduling.replica import Declined
from scaffolding.workers.distributed.rpc.messages import ErrorInfo, printable

_ERROR_CLASSES = (
    ConfigError,
    NoAccess,
    PromptError,
    PromptTooLong,
    WorkerError,
    WorkerUnavailable,
    SampleRejected,
    Outage,
    RateLimited,
    TimedOut,
    WorkerLost,
    Declined,
    Overloaded,
)
_BY_NAME: dict[str, type[ScaffoldingError]] = {kind.__name__: kind for kind in _ERROR_CLASSES}
_MAX_MESSAGE_CHARS = 2000


def encode_error(error: BaseException) -> ErrorInfo:
    """A subclass is sent as its nearest listed base. Any other exception is sent as a `WorkerError` that names it."""
    known = next((kind for kind in type(error).__mro__ if kind in _ERROR_CLASSES), None)
    message = str(error) if known else f"{type(error).__name__}: {error}"
    after = error.retry_after if isinstance(error, WorkerUnavailable) else None
    return ErrorInfo(
        name=(known or WorkerError).__name__,
        message=message[:_MAX_MESSAGE_CHARS],
        retry_after=after if after is not None and 0 <= after < math.inf else None,
    )


def decode_error(info: ErrorInfo, member: str) -> ScaffoldingError:
    """The error to raise on the client. `member` begins its message."""
    kind = _BY_NAME.get(info.name, WorkerError)
    message = f"{member}: {printable(info.message[:_MAX_MESSAGE_CHARS])}"
    return kind(message, retry_after=info.retry_after) if issubclass(kind, WorkerUnavailable) else kind(message)
