"""How tokens are drawn."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from scaffolding.values import Value

CONFIDENCE_TOKENS = 20


class Sampling(Value):
    """The options of one generation.

    They apply in this order: penalties, temperature, `top_k`, `top_p`, `min_p`. Only `temperature` and `max_tokens`
    do anything by default.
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

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else () if stop is None else stop

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=True")
        return self


_DEFAULTS = dict(Sampling())


def merged(sampling: Sampling, overrides: Mapping[str, Any]) -> Sampling:
    if not overrides:
        return sampling
    return Sampling(**{name: getattr(sampling, name) for name in sampling.model_fields_set} | dict(overrides))


def options_in_use(sampling: Sampling) -> set[str]:
    """The options that a worker must honour for this generation to be what was asked for."""
    return {name for name in sampling.model_fields_set if getattr(sampling, name) != _DEFAULTS[name]}
