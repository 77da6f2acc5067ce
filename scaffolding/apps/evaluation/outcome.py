"""What is kept of one method's run on one question: a line of `results.jsonl`."""

import json
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from scaffolding.tracing.trace import Usage


class Outcome(BaseModel):
    model_config = ConfigDict(frozen=True)

    controller: str  # the method's key
    index: int  # the question's place in its file, from 0
    id: str
    status: Literal["done", "budget", "failed"]
    answer: str | None = None
    correct: bool | None = None  # None if it failed, or there is nothing to grade it by
    samples: int = 0  # the candidates that the decision read
    correct_samples: int | None = None  # how many of those are right, if they are a whole set of independent samples
    errors: tuple[str, ...] = ()  # if it failed, the cause is last
    usage: Usage = Usage()  # its `seconds` include the wait behind other questions
    seconds: float = 0.0  # its share of the wall clock, so that a method's shares add up to the time that it took
    text: str = ""

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    # Both go through `json`, which carries the lone surrogates that pydantic's own JSON refuses.
    def line(self) -> bytes:
        return json.dumps(self.model_dump()).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Self:
        return cls.model_validate(json.loads(line))
