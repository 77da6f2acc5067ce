"""How large a batch and a cache the memory allows: foreseen from the config, and settled beside the loaded weights."""

from dataclasses import dataclass

import torch

from scaffolding.errors import ConfigError
from scaffolding.types.base import check_count
from scaffolding.workers.common import devices
from scaffolding.workers.common.memory_check import Footprint, gib, plan_log
from scaffolding.workers.engine.models.config import Architecture
from scaffolding.workers.engine.scheduler.scheduler import Sizes

_LEAST_CACHE_TOKENS = 256


@dataclass(frozen=True)
class Limits:
    """The user's. None leaves the choice to us."""

    max_batch: int | None = None
    max_context: int | None = None
    cache_tokens: int | None = None
    prefill_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size is not None:
                check_count(name, size, least=2 if name in ("max_context", "cache_tokens") else 1)


@dataclass(frozen=True)
class Sizing:
    name: str
    shape: Architecture
    limits: Limits
    device: torch.device
    dtype: torch.dtype
    narrow: int  # parameters that a CPU keeps in 16 bits, also where it computes in 32

    def foresee(self, adapter_parameters: int) -> Sizes:
        """Say what will fit if no other model loads beside this one, or raise if the model will not."""
        shape, device = self.shape, self.device
        parameters = shape.parameters + adapter_parameters
        footprint = Footprint(parameters, shape.kv_bytes(self.dtype), shape.heads, shape.kv_heads)
        narrow = self.narrow if device.type == "cpu" else 0
        free, weights = devices.free_bytes(device), 2 * narrow + self.dtype.itemsize * (parameters - narrow)
        sizes = self._within(devices.cache_bytes(device, free - weights))
        if weights > free or self._cramped(sizes):
            raise footprint.refusal(self.name, device, weights, free)
        if (cache := sizes.cache_tokens * footprint.token_bytes) > devices.most_cache_bytes(device, free - weights):
            raise ConfigError(
                f"cache_tokens={sizes.cache_tokens} takes {gib(cache)}, and {self.name} leaves "
                f"{gib(free - weights)} on {device}: lower it, or leave it out."
            )
        plan_log.info(
            f"{self.name}: {gib(weights)} of weights, of {gib(free)} free on {device}; "
            f"the cache can hold up to {sizes.cache_tokens:,} tokens."
        )
        return sizes

    def settle(self, memory: int) -> Sizes:
        """With `memory` bytes beside the weights."""
        if self._cramped(sizes := self._within(memory)):
            raise ConfigError(
                f"{self.name} leaves no room for its cache on {self.device}: use a smaller model or max_batch."
            )
        return sizes

    @property
    def _context(self) -> int:
        return min(self.shape.context, self.limits.max_context or self.shape.context)

    def _cramped(self, sizes: Sizes) -> bool:
        return not self.limits.cache_tokens and sizes.cache_tokens < min(self._context, _LEAST_CACHE_TOKENS)

    def _within(self, memory: int) -> Sizes:
        shape, limits, context, width = self.shape, self.limits, self._context, self.dtype.itemsize
        on_gpu = self.device.type == "cuda"
        batch, prefill = (64, 512) if not on_gpu else (1024, 4096) if memory > 16 * 2**30 else (256, 2048)
        batch, prefill = limits.max_batch or batch, limits.prefill_tokens or prefill
        picks = shape.mixture.active * 2 * (shape.mixture.intermediate + shape.hidden) if shape.mixture else 0
        if on_gpu:
            memory -= (
                batch * shape.vocab * 14  # logits in the graphs and outside, and two float32 copies under penalties
                + batch * (context * 4 + shape.heads * shape.head_dim * 32 * width)  # the table; partial attention
                + (batch + prefill) * (6 * shape.intermediate + 24 * shape.hidden + picks) * width  # activations
            )
        cache_tokens = limits.cache_tokens or min(memory // shape.kv_bytes(self.dtype), batch * context, 2**30)
        return Sizes(cache_tokens, min(context, cache_tokens), batch, prefill)
