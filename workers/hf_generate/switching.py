"""`SwitchingWorker`: a vision-language model whose text the engine can run, and whose images only transformers can."""

import asyncio
import gc
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError, WorkerLost
from scaffolding.types.prompt import ToolSpec
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit, check_supported
from scaffolding.workers.engine.worker import TorchWorker
from scaffolding.workers.hf_generate.worker import TransformersWorker

log = logging.getLogger("scaffolding")

_SHARED_OPTIONS = "device", "dtype", "revision", "max_batch", "max_context"


class SwitchingWorker(TorchWorker):
    """Starts on the engine, and reloads the model in a `TransformersWorker` at the first image.

    Only one copy is in memory at a time. Text then stays on transformers, unless it needs the engine's tools or
    grammars, which reloads the engine.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        self._has_engine_options = len(shared) < len(options)
        self._transformers = TransformersWorker(model, **shared)
        self._transformers.capabilities = self._transformers.capabilities.model_copy(update={"images": True})
        self._open = self._on_transformers = False
        self._tasks = 0  # in flight on the backend that is loaded

    async def start(self) -> None:
        if self._open:
            return
        self._turn, self._idle = asyncio.Lock(), asyncio.Event()
        self._switch: asyncio.Task[None] | None = None
        try:
            await self._load(on_transformers=False)
        except ConfigError as error:
            if self._has_engine_options:
                raise
            log.warning("%s runs on transformers' generate, since the engine refuses it: %s", self.name, error)
        if not self._engine:  # outside the handler, whose traceback holds whatever the engine had loaded
            await self._load(on_transformers=True)
            self.capabilities = self._transformers.capabilities
        self._open = True

    async def close(self) -> None:
        was_open, self._open = self._open, False
        if was_open and self._switch:
            self._switch.cancel()
            await asyncio.gather(self._switch, return_exceptions=True)
        await self._unload()

    async def model_identity(self) -> dict[str, str]:
        return await (self._transformers.model_identity() if self._on_transformers else super().model_identity())

    def _refuse(self, sampling: Sampling, continues: bool, tools: tuple[ToolSpec, ...]) -> None:
        super()._refuse(sampling, continues, tools)
        self._transformers._refuse(sampling, continues, tools)

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        self._check_open()
        if task.prompt.images:  # what transformers would refuse is refused before the engine is unloaded for it
            self._check_transformers(task)
            if not self._on_transformers:
                await in_thread(task.prompt.images[0].to_pil)
        async with self._backend_for(task) as on_transformers:
            if not on_transformers:
                return await super().generate(task, emit)
            self._check_transformers(task)
            return await self._transformers.generate(task, emit)

    @asynccontextmanager
    async def _backend_for(self, task: GenerateTask) -> AsyncIterator[bool]:
        """Keep a backend that can run `task` loaded, and yield whether it is transformers. Tasks pass in order."""
        async with self._turn:
            if self._switch:  # the task that began it may have been cancelled
                await asyncio.wait([self._switch])
                self._switch = None
            self._check_open()
            wanted = bool(task.prompt.images) or (self._on_transformers and self._suits_transformers(task))
            if not (self._on_transformers if wanted else self._engine):
                self._switch = switch = asyncio.create_task(self._switch_to(on_transformers=wanted))
                await asyncio.wait([switch])
                self._switch = None
                self._check_open()
                switch.result()
            self._tasks += 1
        try:
            yield wanted
        finally:
            self._tasks -= 1
            self._idle.set()

    async def _switch_to(self, *, on_transformers: bool) -> None:
        while self._tasks:
            self._idle.clear()
            await self._idle.wait()
        if on_transformers:
            log.warning(
                "%s is loaded again, on transformers' generate, since the engine cannot take its images. "
                "The spec transformers:%s starts there.",
                self.name,
                self.name,
            )
        else:
            log.warning("%s is loaded again, on the engine.", self.name)
        await self._load(on_transformers=on_transformers)

    async def _load(self, *, on_transformers: bool) -> None:
        await self._unload()
        if on_transformers:
            await self._transformers.start()
            self._on_transformers, self.capacity = True, self._transformers.capacity
        else:
            await super().start()
            self.capabilities = self.capabilities.model_copy(update={"images": self._transformers.capabilities.images})

    async def _unload(self) -> None:
        loaded = self._transformers._loop.checkpoint if self._transformers._loop else self._model
        self._on_transformers = False
        await self._transformers.close()
        await super().close()
        if loaded:
            # An error that a caller has kept, or a thread that is just ending, refers to the runner. Neither may keep
            # its memory.
            vars(loaded.runner).clear()
            gc.collect()

    def _check_open(self) -> None:
        if not self._open:
            raise WorkerLost(f"{self.name} is not running: use it inside a Scaffold, or in `async with`.")

    def _check_transformers(self, task: GenerateTask) -> None:
        try:
            check_supported(self._transformers, task.sampling, continues=bool(task.prefix), prompt=task.prompt)
        except ConfigError as error:
            raise ConfigError(f"{error} Its images run on transformers' generate.") from None

    def _suits_transformers(self, task: GenerateTask) -> bool:
        try:
            self._check_transformers(task)
        except ConfigError:
            return False
        return True
