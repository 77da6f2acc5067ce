"""The engine's state on the device."""

import torch
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig, Rope
from scaffolding.workers.engine.scheduler.batch import ON_DEVICE
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig


class KVCache:
    """Only a runner's steps change it, so the order of steps is the order of writes."""

    def __init__(
        self, config: ModelConfig, scheduler_config: SchedulerConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        slots = scheduler_config.cache_tokens + 1
        # Not zeroed, so a CPU pays only for the pages that it comes to use.
        self.keys, self.values = torch.empty(
            (2, config.num_layers, slots, config.num_kv_heads, config.head_dim), dtype=dtype, device=device
        )
        self.keys[:, SCRATCH_SLOT] = self.values[:, SCRATCH_SLOT] = 0
        self.scratch_row = scheduler_config.max_batch
        self.table = torch.zeros(
            (scheduler_config.max_batch + 1, scheduler_config.context), dtype=torch.int32, device=device
        )  # of slots
        self.slot_tokens = torch.zeros(slots, dtype=torch.int32, device=device)  # for the penalties
        self.last_tokens = torch.zeros(scheduler_config.max_batch + 1, dtype=torch.int32, device=device)  # by row
        self.rotations = [_rotation(rope, scheduler_config.context, device) for rope in config.ropes]

    def enter(self, tokens: Tensor, rows: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Note where a step's tokens go, and return them with those that were still on the device filled in."""
        tokens = torch.where(tokens == ON_DEVICE, self.last_tokens[rows], tokens)
        self.table[rows, positions] = slots
        self.slot_tokens[slots] = tokens
        return tokens

    def keep_sampled(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """For the next step to feed. It is launched before anyone has seen a `NOT_FINITE`, which so becomes a 0."""
        self.last_tokens[rows] = valid = tokens.clamp(min=0)
        return valid


def _rotation(rope: Rope, context: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [context, D / 2]."""
    angles = torch.outer(torch.arange(context, device=device).float(), rope.frequencies.to(device))
    return angles.cos() * rope.gain, angles.sin() * rope.gain
