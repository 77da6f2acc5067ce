"""What controllers pass around: one turn of the model, whole or in part."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from pydantic import Field, field_validator

from scaffolding.errors import ConfigError, WorkerError
from scaffolding.types.base import Value
from scaffolding.types.image import Image
from scaffolding.types.prompt import Message, Prompt, ToolCall

FinishReason: TypeAlias = Literal["end", "stop", "length", "tool", "pruned"]
V = TypeVar("V", bound=Value)

# The key of a `lineage.Origin` in the `__dict__` of a candidate or a reply. Like a cached property it is no field, so
# it survives `model_copy` and stays out of equality, hashes and JSON. A private attribute would count in equality.
ORIGIN = "_origin"


class Candidate(Value):
    """A prompt and the model's text so far. Pass it to `ctx.generate` to continue it."""

    prompt: Prompt = Field(repr=False)
    text: str = ""
    answer: str | None = None  # None abstains from a vote
    score: float | None = None
    finish_reason: FinishReason | None = None  # None while it is open, as after `append`
    tokens: int = 0  # sampled for this turn, continuations included
    # Where the worker gives them. `token_ids` is what lets a continuation hit the cache, and ends with the
    # end-of-sequence token if one was sampled. `logprobs` has one entry per sampled token, so none for appended text.
    token_ids: tuple[int, ...] | None = Field(default=None, repr=False)
    logprobs: tuple[float, ...] | None = Field(default=None, repr=False)
    confidences: tuple[float, ...] | None = Field(default=None, repr=False)  # like `logprobs`
    tool_calls: tuple[ToolCall, ...] = ()  # their markup is not in `text`, and only the kind `Calls` reads an answer
    candidates: tuple["Candidate", ...] = Field(default=(), repr=False)  # those that it was chosen from

    @field_validator("prompt", mode="before")
    @classmethod
    def _any_prompt(cls, prompt: Any) -> Any:
        return Prompt(prompt) if isinstance(prompt, str | list) else prompt

    def append(self, text: str) -> "Candidate":
        """More text in the same turn, as if the model had written it. The answer and score no longer hold."""
        longer = Candidate(
            prompt=self.prompt,
            text=self.text + text,
            tokens=self.tokens,
            token_ids=self.token_ids,
            logprobs=self.logprobs,
            confidences=self.confidences,
        )
        return self._passing_origin(longer)

    def reply(
        self, content: str | Sequence[str | Image], *, role: str = "user", tool_call_id: str | None = None
    ) -> Prompt:
        """The conversation with this turn closed and one more message after it."""
        if self.prompt.messages is None:
            raise ConfigError("Only a chat can be replied to. Use append() on a prompt of raw text or token ids.")
        turn = Message(role="assistant", content=self.text, tool_calls=self.tool_calls, token_ids=self.token_ids)
        message = Message(role=role, content=content, tool_call_id=tool_call_id)
        return self._passing_origin(Prompt([*self.prompt.messages, turn, message], tools=self.prompt.tools))

    def among(self, candidates: Iterable["Candidate"]) -> "Candidate":
        """This candidate as the winner, carrying those that it was chosen from."""
        return self.model_copy(update={"candidates": tuple(candidates)})

    def _passing_origin(self, heir: V) -> V:
        if ORIGIN in self.__dict__:
            heir.__dict__[ORIGIN] = self.__dict__[ORIGIN]
        return heir


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Highest score first, ties in launch order. A score of NaN is left out, so that it can never win."""
    scored = [(c.score, c) for c in candidates if c.score is not None and not math.isnan(c.score)]
    return [candidate for _, candidate in sorted(scored, key=lambda pair: -pair[0])]


def best(candidates: Sequence[Candidate]) -> Candidate:
    """The candidate with the highest score, carrying them all."""
    if not (order := ranked(candidates)):
        raise WorkerError(f"The reward scored all {len(candidates)} candidates NaN, so none can win: check the reward.")
    return order[0].among(candidates)
