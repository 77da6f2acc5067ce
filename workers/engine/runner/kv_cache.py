"""`KVCache`: the paged KV pool on the device, with the tables that steps need to find them."""

import torch
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig, Rope
from scaffolding.workers.engine.runner.state_pool import empty_pool
from scaffolding.workers.engine.scheduler.batch import ON_DEVICE
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig


class KVCache:
    """The engine's state on the device. Only steps write to it, and they run in order.

    `keys` and `values` are [attention layers, slots, KV, D]. `table` is the block table for pages of one token: it maps
    a sequence's row and a position to a slot, as SGLang's `req_to_token` does. `states` has a pool for each recurrent
    layer. The scheduler decides which slots are used for what.
    """

    def __init__(
        self, config: ModelConfig, scheduler_config: SchedulerConfig, device: torch.device, dtype: torch.dtype
    ) -> None:
        slots = scheduler_config.cache_tokens + 1
        # The cache is not zeroed, so on a CPU only the pages that are used take memory.
        self.keys, self.values = torch.empty(
            (2, len(config.attention_specs), slots, config.num_kv_heads, config.head_dim), dtype=dtype, device=device
        )
        self.keys[:, SCRATCH_SLOT] = self.values[:, SCRATCH_SLOT] = 0
        delta = config.recurrent
        self.states = [empty_pool(delta, scheduler_config.states, device, dtype) for _ in delta.layers] if delta else []
        self.scratch_row = scheduler_config.max_batch  # the row of padding tokens
        self.table = torch.zeros(
            (scheduler_config.max_batch + 1, scheduler_config.context), dtype=torch.int32, device=device
        )
        # The token in each slot, for the penalties.
        self.slot_tokens = torch.zeros(slots, dtype=torch.int32, device=device)
        # The token that each row sampled last, which replaces `ON_DEVICE` in the next step.
        self.last_tokens = torch.zeros(scheduler_config.max_batch + 1, dtype=torch.int32, device=device)
        # With M-RoPE, each image token of a step has a row past the context, which `ImageInputs` writes.
        image_rows = scheduler_config.prefill_tokens if config.vision and config.vision.rope_axes else 0
        self.cos_sin = [_cos_sin(rope, scheduler_config.context + image_rows, device) for rope in config.ropes]

    def prepare_inputs(self, tokens: Tensor, rows: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """Record a step's slot mapping in the tables, and return its input ids with `ON_DEVICE` resolved."""
        tokens = torch.where(tokens == ON_DEVICE, self.last_tokens[rows], tokens)
        self.table[rows, positions] = slots
        self.slot_tokens[slots] = tokens
        return tokens

    def store_sampled(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """Keep the sampled tokens as the next step's inputs, and return them as stored.

        The next step launches before the host checks this one, so `NOT_FINITE` is replaced by token 0 to keep the
        embedding lookup in range.
        """
        self.last_tokens[rows] = valid = tokens.clamp(min=0)
        return valid


def _cos_sin(rope: Rope, context: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and sines, each [context, D / 2]."""
    frequencies = rope.frequencies.to(device)
    angles = torch.outer(torch.arange(context, device=device).float(), frequencies)
    factors = torch.where(frequencies == 0, 1.0, rope.attention_factor)
    return angles.cos() * factors, angles.sin() * factors
