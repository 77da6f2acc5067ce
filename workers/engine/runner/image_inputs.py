"""`ImageInputs`: a step's image embeddings and multimodal RoPE, in fixed buffers that a CUDA graph can read."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.models.config import VisionConfig
from scaffolding.workers.engine.models.interface import ImageEmbeddings
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.scheduler.images import ImagePlan


class ImageInputs:
    """Only a model that takes images has one. It uploads nothing while the steps have only text."""

    def __init__(self, vision: VisionConfig, kv_cache: KVCache, buffer: Tensor) -> None:
        """`buffer` is [T, E] for the largest step, on the model's device and in its dtype."""
        self._values, self._cos_sin, self._context = buffer, kv_cache.cos_sin[0], kv_cache.table.shape[1]
        self._mask = buffer.new_zeros((len(buffer), 1), dtype=torch.bool)
        self._shifts = buffer.new_zeros(len(buffer), dtype=torch.int32)
        self._axes = None if vision.rope_axes is None else torch.tensor(vision.rope_axes, device=buffer.device)
        self._has_images = False  # `_mask` is set somewhere
        self._shifted = 0  # `_shifts` is zero from this index on

    def embeddings(self, size: int) -> ImageEmbeddings:
        return ImageEmbeddings(self._mask[:size], self._values[:size])

    def rope_positions(self, positions: Tensor) -> Tensor:
        """`ForwardBatch.rope_positions` on the device."""
        return positions if self._axes is None else positions + self._shifts[: len(positions)]

    def write(self, plan: ImagePlan | None, stage: Callable[[NDArray[Any]], Tensor]) -> None:
        if self._has_images:
            self._mask.zero_()
        self._has_images = plan is not None and bool(plan.embeddings)
        shifted = len(plan.rope_shifts) if plan and self._axes is not None else 0
        if shifted < self._shifted:  # a stale shift would send a padding token outside the tables
            self._shifts.zero_()
        self._shifted = shifted
        if plan and shifted:
            self._shifts[:shifted].copy_(stage(plan.rope_shifts), non_blocking=True)
        if plan and plan.embeddings:
            self._write_images(plan, stage)

    def _write_images(self, plan: ImagePlan, stage: Callable[[NDArray[Any]], Tensor]) -> None:
        values, count = self._values, len(plan.indices)
        indices = stage(plan.indices).to(values.device, non_blocking=True).long()
        staged = torch.empty((count, values.shape[1]), dtype=values.dtype, pin_memory=values.is_cuda)
        values.index_copy_(0, indices, torch.cat(plan.embeddings, out=staged).to(values.device, non_blocking=True))
        self._mask.index_fill_(0, indices, True)
        if self._axes is not None:
            # Each frequency rotates by the position on its own axis, and the table has its angle at that position.
            rows = stage(plan.rope_positions).to(values.device, non_blocking=True).long().index_select(1, self._axes)
            for table in self._cos_sin:
                table[self._context : self._context + count] = table.gather(0, rows)
