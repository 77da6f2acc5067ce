"""The rewards that need no model of their own."""

import inspect
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import SupportsFloat, TypeAlias

from scaffolding.concurrency import ThreadLimiter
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
        self.capacity = 256 if self._is_async else 1  # A blocking function may not be thread-safe.
        self._threads = ThreadLimiter(1)  # A cancelled call gives up its slot in the pool, but its thread runs on.

    @property
    def name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    async def score(self, task: ScoreTask) -> Score:
        call = partial(self._function, task.candidate)
        value = call() if self._is_async else await self._threads.run(call)
        if inspect.isawaitable(value):
            value = await value
        if not isinstance(value, SupportsFloat):
            raise ConfigError(f"The reward {self.name} must return a number, and returned {value!r:.60}")
        return Score(value=float(value))


class LogprobReward(Worker):
    """The generator's mean log-probability per token. It is the reward of a scaffold that was given none."""

    name = "logprobs"
    capabilities = Capabilities(score=True, images=True)

    async def score(self, task: ScoreTask) -> Score:
        logprobs = task.candidate.logprobs
        if logprobs is None:
            raise ConfigError("Nothing to score with: pass reward= to Scaffold, or generate with logprobs=True.")
        return Score(value=sum(logprobs) / len(logprobs) if logprobs else -math.inf)
