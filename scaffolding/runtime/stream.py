"""A generation that can be read while it runs."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Self

from scaffolding.answers.kinds import Kind
from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError
from scaffolding.runtime.generation import Generation
from scaffolding.types.candidate import Candidate
from scaffolding.types.tasks import Delta


class Stream:
    """An async context manager that yields `Delta`s. Leaving it early cancels the generation.

    The generation runs on its own task and fills a buffer, so a slow reader holds up neither a slot nor a budget.
    """

    def __init__(
        self, generation: Generation, kind: Kind, generate: Callable[[], Coroutine[Any, Any, Candidate]]
    ) -> None:
        self._generation = generation
        self._kind = kind
        self._generate = generate
        self._task: asyncio.Task[Candidate] | None = None
        self._read = 0
        self._changed = asyncio.Event()
        generation.on_delta = self._changed.set

    @property
    def candidate(self) -> Candidate:
        """The text that has arrived, read or not. Its `finish_reason` is "pruned" until the generation finishes."""
        if self._task is None or not self._task.done() or self._task.cancelled() or self._task.exception():
            return self._generation.candidate(self._kind, "pruned")
        return self._task.result()

    async def __aenter__(self) -> Self:
        if self._task is not None:
            raise ConfigError("A stream can be entered once: call ctx.stream() again for another sample.")
        self._task = asyncio.create_task(self._generate())
        self._task.add_done_callback(lambda _: self._changed.set())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await cancel_and_wait([self._task] if self._task else [])

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._task is None:
            raise ConfigError("Read a stream inside its block: async with ctx.stream(prompt) as stream: ...")
        while self._read == len(self._generation.deltas):
            if self._task.done():
                if not self._task.cancelled():
                    self._task.result()  # This raises the generation's error, if it failed.
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        self._read += 1
        return self._generation.deltas[self._read - 1]
