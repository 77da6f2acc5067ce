"""How tokens are drawn."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from scaffolding.types.base import Value
from scaffolding.types.json_schema import MAX_CHARACTERS, SchemaText

CONFIDENCE_TOKENS = 20


class Sampling(Value):
    """The options of one generation.

    They apply in this order: penalties, a grammar, temperature, `top_k`, `top_p`, `min_p`. Only `temperature` and
    `max_tokens` do anything by default.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float = Field(default=0.8, ge=0)  # 0 is greedy
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)  # 0 keeps every token
    min_p: float = Field(default=0.0, ge=0, le=1)  # as a share of the likeliest token's probability
    max_tokens: int = Field(default=1024, ge=1)  # new tokens, so a continuation counts from zero
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()  # a matched string stays in the text
    ignore_eos: bool = False
    logprobs: bool = False  # of the model itself, before penalties and temperature
    top_logprobs: int = Field(default=0, ge=0, le=20)  # likeliest tokens at each position, in a stream's deltas
    confidence: bool = False  # at each position, minus the mean of the 20 highest log-probabilities
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)  # scales logits of tokens in the prompt or turn
    presence_penalty: float = Field(default=0.0, ge=-100, le=100)  # subtracted once from tokens in the turn
    frequency_penalty: float = Field(default=0.0, ge=-100, le=100)  # subtracted once for each use in the turn
    # These hold for the whole turn, continuations included.
    json_schema: SchemaText | None = None  # takes a dict, JSON text or a pydantic model class; kept as JSON text
    regex: str | None = Field(default=None, min_length=1, max_length=MAX_CHARACTERS)  # that all of the text matches
    tool_choice: str = Field(default="auto", min_length=1)  # or "none", "required", or the name of a prompt's tool
    adapter: str | None = Field(default=None, min_length=1)  # a LoRA adapter of the worker; None is the base model

    if TYPE_CHECKING:  # the fields take more types than they keep

        def __init__(self, **fields: Any) -> None: ...

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else () if stop is None else stop

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=True")
        return self

    @model_validator(mode="after")
    def _one_grammar(self) -> Self:
        if self.json_schema is None and self.regex is None and self.tool_choice == "auto":
            return self
        grammars = [name for name in ("json_schema", "regex") if getattr(self, name) is not None]
        grammars += [f"tool_choice={self.tool_choice!r:.60}"] if forces_call(self) else []
        if len(grammars) > 1:
            raise ValueError(f"{grammars[0]} and {grammars[1]} each decide the whole turn: drop one")
        if self.ignore_eos:
            grammar = grammars[0] if grammars else "tool_choice='none'"
            raise ValueError(f"ignore_eos cannot go with {grammar}, whose grammar ends the turn: drop one")
        return self


def forces_call(sampling: Sampling) -> bool:
    return sampling.tool_choice not in ("auto", "none")


_DEFAULTS = dict(Sampling())


def merged(sampling: Sampling, overrides: Mapping[str, Any]) -> Sampling:
    if not overrides:
        return sampling
    return Sampling(**{name: getattr(sampling, name) for name in sampling.model_fields_set} | dict(overrides))


def options_in_use(sampling: Sampling) -> set[str]:
    """The options that a worker must honour for this generation to be what was asked for."""
    return {name for name in sampling.model_fields_set if getattr(sampling, name) != _DEFAULTS[name]}
