"""`LoRALinear`: a fused linear layer that holds all adapters side by side, and gives each token only its own.

The layer fuses P projections, such as Q, K and V. Each has K ranks: those of its adapters in turn, and then padding.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.linear import LinearMethods
from scaffolding.workers.engine.models.quantization.weight import Weight

NO_ADAPTER = -1  # the adapter index of a token that uses the base model
PADDING_RANK = -2  # the owner of a rank that only pads K, which no token matches


@dataclass
class LoRAMapping:
    """Which adapter each token of the current step uses. All layers share one instance."""

    adapters: Tensor  # [T] int32, at a fixed address for CUDA graphs; empty while the model loads
    any: bool = False  # some token of the step uses an adapter


class LoRALinear:
    """A `Linear` with adapters, in plain torch. Its LoRA weights start at zero, and `LoRAManager` writes them."""

    def __init__(
        self,
        parts: list[Weight],
        bias: Tensor | None,
        owners: Tensor,
        mapping: LoRAMapping,
        methods: LinearMethods,
    ) -> None:
        self.sizes = [len(part) for part in parts]
        self.owners, self._mapping = owners, mapping  # `owners` is [P, K]: the adapter index of each rank
        self.lora_b = owners.new_zeros((sum(self.sizes), owners.shape[1]), dtype=parts[0].dtype)  # [outputs, K]
        self.lora_a = self._init_weights(parts, bias, methods)  # [P K, inputs]

    def _init_weights(self, parts: list[Weight], bias: Tensor | None, methods: LinearMethods) -> Tensor:
        """Set up the base layer, and return the zeroed storage for `lora_a`."""
        self._base = methods.fuse(parts, bias)
        return self.lora_b.new_zeros(self.owners.numel(), parts[0].shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        out = self._base(x)
        if self._mapping.any:
            own = self.owners.view(1, -1) == self._mapping.adapters[: len(x), None]
            inner = torch.where(own, F.linear(x, self.lora_a), 0).chunk(len(self.sizes), 1)
            for part, ranks, lora_b in zip(out.split(self.sizes, 1), inner, self.lora_b.split(self.sizes), strict=True):
                part += F.linear(ranks, lora_b)
        return out
