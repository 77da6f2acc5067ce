"""`StepInputs`: the one buffer from which the CUDA graphs read a step's tokens and its attention tiles."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.runner.cuda.attention_plan import FIELDS, DecodePlan, plan_decode, plan_prefill
from scaffolding.workers.engine.runner.cuda.kernels.attention import AttentionMetadata, TritonAttention
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.scheduler.batch import ForwardBatch
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT, Ints

_REPLAN_STEPS = 128  # sequences grow, so an old plan is redone to tile their unshared tokens too


class StepInputs:
    """Tiles depend on the shape of the heads, so a model has one of these for each shape. Most have only one."""

    def __init__(
        self, attention: TritonAttention, kv_cache: KVCache, sizes: list[int], stage: Callable[[NDArray[Any]], Tensor]
    ) -> None:
        self.attention, self._scratch_row, self._stage = attention, kv_cache.scratch_row, stage
        length = _tiles_offset(max(sizes)) + attention.max_tiles * FIELDS
        self._buffer = torch.zeros(length, dtype=torch.int32, device=kv_cache.table.device)
        self.metadata = {size: self._view(size) for size in sizes}  # each starts at the start of the buffer
        self._plan: DecodePlan | None = None
        self._plan_age = 0

    def write(self, step: ForwardBatch, size: int) -> None:
        """Upload a step, padded to `size` tokens."""
        plan = self._decode_plan(step)
        tiles = np.concatenate([plan_prefill(step, self.attention.tiling), plan.tiles]) if step.chunks else plan.tiles
        self._write(size, tiles, step.positions, step.tokens, step.rows, step.slots, plan.suffix_start, plan.parts)

    def write_padding(self, size: int) -> None:
        self._write(size, np.empty((0, FIELDS), np.int32))

    def _decode_plan(self, step: ForwardBatch) -> DecodePlan:
        self._plan_age += 1
        if self._plan is None or self._plan.batch is not step.decode_batch or self._plan_age > _REPLAN_STEPS:
            self._plan = plan_decode(
                step.decode_batch, step.positions[: len(step.decode_batch.sequences)], self.attention.tiling
            )
            self._plan_age = 0
        return self._plan

    def _view(self, size: int) -> AttentionMetadata:
        """The buffer as the metadata of a step of `size` tokens: six columns, the tile count, and the tiles."""
        offset = _tiles_offset(size)
        return AttentionMetadata(*self._buffer.tensor_split([size * column for column in range(1, 7)] + [offset]))

    def _write(self, size: int, tiles: Ints, *columns: Ints) -> None:
        """Upload the fields of `AttentionMetadata`, in order.

        Padding attends to nothing, and writes to the scratch slot.
        """
        offset = _tiles_offset(size)
        joined = np.empty(offset + tiles.size, np.int32)
        table = joined[: 6 * size].reshape(6, size)
        table[:] = [[0], [0], [self._scratch_row], [SCRATCH_SLOT], [-1], [0]]
        for line, column in zip(table, columns, strict=False):
            line[: len(column)] = column
        joined[6 * size : offset] = len(tiles)
        joined[offset:] = tiles.reshape(-1)
        self._buffer[: len(joined)].copy_(self._stage(joined), non_blocking=True)


def _tiles_offset(size: int) -> int:
    """Where the tiles start in the buffer. The tile count takes 4 ints, which keeps them 16-byte aligned."""
    return 6 * size + 4
