"""What a run returns."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_serializer

from scaffolding.runtime.run import Run
from scaffolding.tracing.trace import Trace, Usage
from scaffolding.types.candidate import Candidate


class Result(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, ser_json_inf_nan="strings")

    answer: str | None  # None if the winner gave none, as when nobody voted
    text: str
    score: float | None
    scored_by: str | None  # the name of the reward, "logprobs" without one, None if nothing was scored
    candidate: Candidate | None = Field(repr=False, exclude=True)  # the winner, to continue or reply to
    candidates: tuple[Candidate, ...] = Field(repr=False)  # those that the outermost controller chose from
    errors: tuple[Exception, ...]  # failures that the method went on without
    usage: Usage
    trace: Trace = Field(repr=False)
    stop_reason: Literal["done", "budget", "error"]  # "error" only from `map`, with the cause last in `errors`
    seed: int  # repeats this run when passed to `Scaffold.run`
    index: int | None = None  # from `map`: which prompt this answers

    @field_serializer("errors")
    def _as_text(self, errors: tuple[Exception, ...]) -> list[str]:
        return [f"{type(error).__name__}: {error}" for error in errors]


def result_of(run: Run, outcome: Candidate | Exception, index: int | None = None) -> Result:
    winner = outcome if isinstance(outcome, Candidate) else None
    errors = [error for error in run.errors.values() if error is not outcome]
    return Result(
        answer=winner.answer if winner else None,
        text=winner.text if winner else "",
        score=winner.score if winner else None,
        scored_by=next((span.worker for span in run.spans if span.kind == "score" and span.status == "ok"), None),
        candidate=winner,
        candidates=winner.candidates or (winner,) if winner else (),
        errors=(*errors, outcome) if isinstance(outcome, Exception) else tuple(errors),
        usage=run.usage,
        trace=run.trace,
        stop_reason="error" if winner is None else "budget" if run.over_budget else "done",
        seed=run.seed,
        index=index,
    )
