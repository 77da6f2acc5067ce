"""`TritonGatedDelta`: `Ops.gated_delta` on a GPU, and the buffer from which its kernels read a step's `StatePlan`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.interface import GatedDeltaWeights
from scaffolding.workers.engine.runner.cuda.kernels.gated_delta import decode, prefill
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_options
from scaffolding.workers.engine.runner.state_pool import StatePool
from scaffolding.workers.engine.scheduler.batch import StatePlan
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig

_LEVELS = 6
_BLOCK = 2**_LEVELS  # tokens
_ROWS = 16  # of a matrix, which a decode takes at a time
_COLUMNS = 16  # of a matrix, for each program of the scan: 32 heads of 128 columns then fill a large GPU
# With four warps, Triton 3.6 compiles the scan's narrow products to Hopper's wgmma, and the kernel then faults.
_SCAN_WARPS = 2


class TritonGatedDelta:
    def __init__(self, config: ModelConfig, pools: list[StatePool], scheduler_config: SchedulerConfig) -> None:
        assert config.recurrent is not None
        self._config, self._eps, self._pools = config.recurrent, config.norm_eps, pools
        self._max_batch = scheduler_config.max_batch
        # The buffer holds the decodes, in which a target of -1 marks padding, and then the blocks' count and fields.
        self._count_at = 3 * self._max_batch
        length = self._count_at + 1 + 5 * scheduler_config.prefill_tokens
        self._inputs = torch.full((length,), -1, dtype=torch.int32, device=pools[0].ring.device)

    def write(self, plan: StatePlan, stage: Callable[[NDArray[Any]], Tensor]) -> None:
        blocks = plan.blocks(_BLOCK)
        joined = np.full(self._count_at + 1 + blocks.size, -1, np.int32)
        joined[: plan.decodes.size], joined[self._count_at] = plan.decodes.ravel(), len(blocks)
        joined[self._count_at + 1 :] = blocks.ravel()
        self._inputs[: len(joined)].copy_(stage(joined), non_blocking=True)

    def __call__(
        self, layer: int, projected: Tensor, weights: GatedDeltaWeights, positions: Tensor, *, prefills: bool
    ) -> Tensor:
        config, pool = self._config, self._pools[layer]
        out = projected.new_empty(len(projected), config.output_size)
        options = {"KEY_HEADS": config.key_heads, "N": config.value_heads, "K": config.key_dim, "V": config.value_dim}
        options |= pdl_options(out.device)
        if prefills:
            self._prefill(projected, weights, pool, positions, out, options)
        sequences = min(len(out), self._max_batch)
        scratch = out.new_empty(sequences, config.value_heads, 2, config.key_dim, dtype=torch.float32)
        # With 128 registers four programs share an SM, which keeps enough loads in flight.
        decode.decode[(config.value_heads, sequences)](
            projected, *weights, *pool, self._inputs, positions, scratch, out, self._eps,
            W=config.conv_width, ROWS=_ROWS, num_warps=4, maxnreg=128, **options,
        )  # fmt: skip
        return out

    def _prefill(
        self, projected: Tensor, weights: GatedDeltaWeights, pool: StatePool, positions: Tensor, out: Tensor,
        options: dict[str, int],
    ) -> None:  # fmt: skip
        config, tokens, heads = self._config, len(projected), self._config.value_heads
        blocks = self._inputs[self._count_at + 1 :], self._inputs[self._count_at :]
        mixed = projected.new_empty(tokens, config.channels)
        inverses, scores = projected.new_empty(2, tokens, heads, _BLOCK)
        totals = projected.new_empty(tokens, heads, dtype=torch.float32)
        # With more stages, a loop would fetch a block's state before the previous block has written it.
        options = {**options, "L": _BLOCK, "num_stages": 1}
        parallel, columns = (heads, triton.cdiv(tokens, _BLOCK) + 1), min(_COLUMNS, config.value_dim)
        prefill.convolve[(triton.cdiv(config.channels, config.key_dim),)](
            projected, weights.conv, pool.ring, *blocks, positions, mixed,
            W=config.conv_width, RING_ROWS=triton.next_power_of_2(config.conv_width), num_warps=16, **options,
        )  # fmt: skip
        prefill.solve[parallel](
            projected, mixed, weights.decay_rate, weights.dt_bias, *blocks, inverses, scores, totals,
            LEVELS=_LEVELS, PRECISION="ieee" if out.dtype == torch.float32 else "tf32", num_warps=4, **options,
        )  # fmt: skip
        prefill.scan[(config.value_dim // columns, heads)](
            mixed, inverses, scores, totals, *pool[:-1], *blocks, positions, out,
            COLUMNS=columns, num_warps=_SCAN_WARPS, **options,
        )  # fmt: skip
        prefill.gated_norm[parallel](projected, weights.norm, *blocks, out, self._eps, num_warps=8, **options)
