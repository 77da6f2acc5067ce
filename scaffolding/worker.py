"""The protocol between the scheduler and whatever runs a model."""

import asyncio
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, Self, TypeAlias

from scaffolding.errors import ConfigError
from scaffolding.types.base import Value
from scaffolding.types.prompt import Prompt, ToolSpec
from scaffolding.types.sampling import Sampling, forces_call, options_in_use
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask

Emit: TypeAlias = Callable[[Delta], None]


class Capabilities(Value):
    """What a worker can do. A task that needs more is refused, never quietly served with less."""

    generate: bool = False
    score: bool = False
    continuation: bool = False  # of a turn, from `GenerateTask.prefix`
    tools: bool = False  # it shows the model `Prompt.tools`, and returns the calls
    images: bool = False  # it shows the model a prompt's images, or is a reward that reads no prompt
    adapters: tuple[str, ...] = ()  # the names that `Sampling.adapter` may take
    # The `Sampling` options that it honours. Every generator honours `max_tokens`, which budgets rest on.
    sampling: frozenset[str] = frozenset()
    note: str = ""  # added to a refusal to continue: why not, and what would help


class Worker:
    """Runs tasks. Subclass it, declare `capabilities`, and write `generate`, `score` or both.

    A worker does not queue, retry or route: the scheduler gives it at most `capacity` tasks at a time. It raises
    `WorkerUnavailable` for a fault worth another try and `WorkerError` for any other.
    """

    capabilities: Capabilities = Capabilities()
    capacity: int = 64
    _users: int = 0

    @property
    def name(self) -> str:
        """What errors and traces call this worker, so it must hold no secret."""
        return type(self).__name__

    async def start(self) -> None:
        """Load or connect. `capabilities` and `capacity` are read after this."""

    async def close(self) -> None:
        """Release what `start` took. It is also called when `start` fails or is cancelled, and may be called twice."""

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        """Return the generation, or `emit` pieces of it as they come and return the last piece.

        When cancelled, stop the model and emit what was not yet reported, so that usage counts it. Call `emit` on the
        event loop's thread; it never blocks.
        """
        raise ConfigError(f"{self.name} cannot generate.")

    async def score(self, task: ScoreTask) -> Score:
        raise ConfigError(f"{self.name} cannot score.")

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        """Raise `ConfigError` for a value or a combination that `capabilities` is too coarse to rule out."""

    # A replay must know each run's launch order, which the queues hide. A run therefore shows each task to the first
    # worker of its pool before any queue or budget sees it. `notes` lasts as long as the run, and holds its
    # "spans".

    def _launching(self, task: GenerateTask, notes: dict[Hashable, Any]) -> GenerateTask:
        return task

    def _scoring(self, task: ScoreTask, source: tuple[int, ...], notes: dict[Hashable, Any]) -> ScoreTask:
        """`source` is the path of the generation that wrote the candidate."""
        return task

    # Entering nests: the outermost block starts and closes, so several scaffolds can share one loaded model.

    async def __aenter__(self) -> Self:
        async with self._starting:
            if not self._users:
                try:
                    await self.start()
                except BaseException:
                    await self.close()
                    raise
            self._users += 1
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._users -= 1
        if not self._users:
            await self.close()

    @cached_property
    def _starting(self) -> asyncio.Lock:
        return asyncio.Lock()


def check_scorable(worker: Worker, prompt: Prompt) -> None:
    """A reward that read the question without its images would score something else than it was asked to."""
    if prompt.images and not worker.capabilities.images:
        raise ConfigError(
            f"The reward {worker.name} cannot see the prompt's images: use a judge with a vision-language model, "
            "a function, or a reward that reads the answer alone."
        )


def check_supported(worker: Worker, sampling: Sampling, *, continues: bool, prompt: Prompt | None = None) -> None:
    """Raise unless `worker` can generate exactly what is asked for, of `prompt` if that is known."""
    able, tools = worker.capabilities, prompt.tools if prompt else None
    if not able.generate:
        raise ConfigError(f"{worker.name} cannot generate: give this role a language model.")
    if continues and not able.continuation:
        advice = able.note or "use a worker that can, or whole samples."
        raise ConfigError(f"{worker.name} cannot continue a partial answer: {advice}")
    if tools and not able.tools:
        raise ConfigError(f"{worker.name} cannot call tools: drop the prompt's tools, or use another worker.")
    if prompt and not able.images and prompt.images:
        raise ConfigError(f"{worker.name} cannot see images: drop them, or use a vision-language model.")
    if tools is not None and forces_call(sampling):
        offered = [tool.name for tool in tools]
        if not offered or sampling.tool_choice not in ("required", *offered):
            known = f"whose tools are {', '.join(offered):.200}" if offered else "which has no tools"
            raise ConfigError(f"tool_choice={sampling.tool_choice!r:.60} does not fit the prompt, {known}.")
    if sampling.adapter is not None and sampling.adapter not in able.adapters:
        known = f"it has {', '.join(able.adapters):.200}" if able.adapters else "it has none"
        raise ConfigError(f"{worker.name} has no adapter {sampling.adapter!r:.60}: {known}.")
    if missing := options_in_use(sampling) - able.sampling - {"max_tokens", "adapter"}:
        names = ", ".join(sorted(missing))
        raise ConfigError(f"{worker.name} cannot honour the sampling option {names}: drop it, or use another worker.")
    worker._refuse(sampling, continues, tools or ())
