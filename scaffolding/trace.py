"""The record of a run: one span for each controller, generation and score."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict

from scaffolding.candidate import FinishReason

SpanKind: TypeAlias = Literal["controller", "generate", "score"]


@dataclass(slots=True)
class Span:
    """One call. Its owner fills it in as the work goes on."""

    id: int  # its index in `Trace.spans`
    parent: int | None
    kind: SpanKind
    name: str  # the controller, or the task's role
    path: tuple[int, ...]  # its place in the call tree; a score has the place of its controller
    start: float  # seconds since the run began
    end: float | None = None
    status: Literal["running", "ok", "failed", "cancelled", "budget"] = "running"
    error: str | None = None
    worker: str | None = None
    attempts: int = 0  # times that a worker got the task
    text: str = ""  # only what this generation added
    finish_reason: FinishReason | None = None
    answer: str | None = None
    score: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reward_tokens: int = 0


class Trace(BaseModel):
    """Store it with `model_dump_json()` and read it back with `Trace.model_validate_json()`."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    version: Literal[1] = 1
    spans: tuple[Span, ...] = ()


class Usage(BaseModel):
    """Everything that a run launched, whether it was kept, pruned, cancelled or failed."""

    model_config = ConfigDict(frozen=True)

    samples: int = 0  # generations that reached a worker; each step of a search is one
    prompt_tokens: int = 0
    cached_tokens: int = 0  # the part of `prompt_tokens` that was not computed again
    completion_tokens: int = 0
    scores: int = 0
    reward_tokens: int = 0  # computed by reward models
    seconds: float = 0.0


def usage_of(spans: Iterable[Span], seconds: float) -> Usage:
    launched = [span for span in spans if span.attempts]
    return Usage(
        samples=sum(span.kind == "generate" for span in launched),
        prompt_tokens=sum(span.prompt_tokens for span in launched),
        cached_tokens=sum(span.cached_tokens for span in launched),
        completion_tokens=sum(span.completion_tokens for span in launched),
        scores=sum(span.kind == "score" for span in launched),
        reward_tokens=sum(span.reward_tokens for span in launched),
        seconds=seconds,
    )
