"""A fused projection with the updates of all adapters side by side, of which each token takes only its own.

Shapes: P fused parts, each with K ranks; these are its adapters' in turn, and then padding.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.linear import LinearMethod, joined

BASE = -1  # as a token's adapter
NOBODY = -2  # as the owner of a rank that pads


@dataclass
class Choice:
    """Of the step that is running."""

    adapters: Tensor  # int32 for each token, always in the same tensor; empty while the model loads
    any: bool = False


class LoRALinear:
    """A `Linear` in plain torch. It starts with all updates at zero, and the bank writes them."""

    def __init__(
        self, parts: list[Tensor], bias: Tensor | None, owners: Tensor, choice: Choice, pack: LinearMethod
    ) -> None:
        self.sizes = [len(part) for part in parts]
        self.owners, self._choice = owners, choice  # [P, K]
        self.up = parts[0].new_zeros(sum(self.sizes), owners.shape[1])
        self.down = self._lay_out(parts, bias, pack)  # [P K, inputs]

    def _lay_out(self, parts: list[Tensor], bias: Tensor | None, pack: LinearMethod) -> Tensor:
        self._base = pack(joined(parts), bias)
        return parts[0].new_zeros(self.owners.numel(), parts[0].shape[1])

    def __call__(self, x: Tensor) -> Tensor:
        out = self._base(x)
        if self._choice.any:
            own = self.owners.view(1, -1) == self._choice.adapters[: len(x), None]
            inner = torch.where(own, F.linear(x, self.down), 0).chunk(len(self.sizes), 1)
            for part, ranks, up in zip(out.split(self.sizes, 1), inner, self.up.split(self.sizes), strict=True):
                part += F.linear(ranks, up)
        return out
