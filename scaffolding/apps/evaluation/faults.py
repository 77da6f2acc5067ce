"""Decides whether the faults that a run met make its question fail, so that a resumption tries it again."""

from typing import TypeAlias

from scaffolding.errors import BudgetExceeded, Overloaded, SampleRejected, WorkerUnavailable
from scaffolding.runtime.result import Result

Paths: TypeAlias = tuple[tuple[int, ...], ...]


def cause_of_failure(result: Result, earlier_suspects: Paths) -> Exception | None:
    """Return why the question fails, or None if the run stands, with an answer or without one.

    A run that an outage touched is not the method that was asked for. But a loss that a second attempt repeats comes
    from the samples themselves, so further attempts would never end.
    """
    outage = next((error for error in result.errors if isinstance(error, WorkerUnavailable | Overloaded)), None)
    repeats = bool(earlier_suspects and (lost := suspects(result)))
    if result.stop_reason != "error":
        return None if repeats and lost == earlier_suspects else outage
    if isinstance(ending := result.errors[-1], BudgetExceeded):  # The budget is part of the method.
        return outage
    return None if repeats else ending


def suspects(result: Result) -> Paths:
    """Return the paths of the lost samples, if their own text may be why each of them was lost."""
    lost = [span for span in result.trace.spans if span.status == "failed" and span.kind in ("generate", "score")]
    outages = [error for error in result.errors if isinstance(error, WorkerUnavailable | Overloaded)]
    if result.stop_reason == "error":
        # Any other error could be a fault, which must never count as a wrong answer.
        own = not outages and isinstance(result.errors[-1], SampleRejected)
    else:
        # Some servers answer 500 to a sample that they cannot parse, while they serve its siblings.
        errors = {span.error for span in lost}
        own = all(f"{WorkerUnavailable.__name__}: {error}" in errors for error in outages)
    return tuple(sorted({span.path for span in lost})) if own else ()
