"""`ImageFallbackWorker`: a vision-language checkpoint whose text runs on the engine, and its images on transformers."""

import asyncio
import logging
import os
from collections.abc import Mapping
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit, check_supported
from scaffolding.workers.engine.worker import TorchWorker
from scaffolding.workers.hf_generate.worker import TransformersWorker

log = logging.getLogger("scaffolding")

_SHARED_OPTIONS = "device", "dtype", "revision", "max_batch", "max_context"


class ImageFallbackWorker(TorchWorker):
    """A `TorchWorker` that loads a second copy of the model, in a `TransformersWorker`, at its first image."""

    def __init__(
        self, model: str | os.PathLike[str], *, image_options: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(model, **options)
        shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        self._fallback = TransformersWorker(model, image_options=image_options, **shared)
        self._loading: asyncio.Task[None] | None = None
        self.capabilities = self.capabilities.model_copy(update={"images": True})

    async def close(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading.cancel()
            await asyncio.gather(loading, return_exceptions=True)
        await self._fallback.close()
        await super().close()

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        if not task.prompt.images:
            return await super().generate(task, emit)
        self._loading = self._loading or asyncio.create_task(self._load_fallback())
        await asyncio.shield(self._loading)  # other tasks wait for it too
        check_supported(self._fallback, task.sampling, continues=bool(task.prefix), prompt=task.prompt)
        return await self._fallback.generate(task, emit)

    async def _load_fallback(self) -> None:
        log.warning("%s loads a second time, since its images run on transformers' generate.", self.name)
        try:
            await self._fallback.start()
        except ConfigError as error:
            advice = f"For images, load it only once with the spec transformers:{self.name}"
            raise ConfigError(f"{error} {advice}") from error
