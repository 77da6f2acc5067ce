"""One entry of a trace. It is a stored format: a new field needs a default."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from scaffolding.types.candidate import FinishReason

SpanKind: TypeAlias = Literal["controller", "generate", "score", "tool"]


@dataclass(slots=True)
class Span:
    """One call. Its owner fills it in as the work goes on."""

    id: int  # its index in `Trace.spans`
    parent: int | None
    kind: SpanKind
    name: str  # the controller, the tool, or the task's role
    path: tuple[int, ...]  # its place in the call tree; a score or a tool call has the place of its controller
    start: float  # seconds since the run began
    end: float | None = None
    status: Literal["running", "ok", "failed", "cancelled", "budget"] = "running"
    error: str | None = None
    worker: str | None = None
    attempts: int = 0  # times that a worker got the task
    text: str = ""  # only what this generation added, or what the model read of a tool call
    finish_reason: FinishReason | None = None
    answer: str | None = None
    score: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reward_tokens: int = 0
    # The generation that a generation continues or replies to, that a score judged, or that a controller returned.
    source: int | None = None  # for a tool call, the generation that asked for it
    among: tuple[int, ...] = ()  # the generations that a controller chose from
    # What a generation was given, or in `prompt` a tool's arguments. `prompt` and `inserted` lose a long middle.
    prompt: str | None = None  # the last message, where a turn begins with anything but the run's own prompt
    offset: int = 0  # characters of the source's `text` that it kept; negative if it cut back into earlier text
    inserted: str = ""  # what stands between those and its own `text`, as from `append`
    adapter: str | None = None  # the LoRA adapter that a generation asked for
