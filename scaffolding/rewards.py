"""The rewards that need no model of their own."""

import inspect
import math
from collections.abc import Awaitable, Callable
from typing import SupportsFloat, TypeAlias

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError
from scaffolding.types.candidate import Candidate
from scaffolding.types.tasks import Score, ScoreTask
from scaffolding.worker import Capabilities, Worker

RewardFunction: TypeAlias = Callable[[Candidate], SupportsFloat | Awaitable[SupportsFloat]]


class FunctionReward(Worker):
    """A user's function as a worker. A blocking one runs off the event loop, one call at a time."""

    capabilities = Capabilities(score=True, images=True)

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.capacity = 256 if self._is_async else 1  # nobody promised that it is thread-safe

    @property
    def name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    async def score(self, task: ScoreTask) -> Score:
        candidate = task.candidate
        value = self._function(candidate) if self._is_async else await in_thread(lambda: self._function(candidate))
        if inspect.isawaitable(value):
            value = await value
        if not isinstance(value, SupportsFloat):
            raise ConfigError(f"The reward {self.name} must return a number, and returned {value!r:.60}")
        return Score(value=float(value))


class LogprobReward(Worker):
    """The generator's mean log-probability per token: what scores when a scaffold has no reward."""

    name = "logprobs"
    capabilities = Capabilities(score=True, images=True)

    async def score(self, task: ScoreTask) -> Score:
        logprobs = task.candidate.logprobs
        if logprobs is None:
            raise ConfigError("Nothing to score with: pass reward= to Scaffold, or generate with logprobs=True.")
        return Score(value=sum(logprobs) / len(logprobs) if logprobs else -math.inf)
