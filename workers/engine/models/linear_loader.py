"""`LinearLoader`: builds linear layers and experts by their names in a checkpoint, whatever format they are in."""

from collections.abc import Container
from dataclasses import dataclass

import torch
from torch import Tensor

from scaffolding.workers.common.checkpoint import Weights
from scaffolding.workers.engine.models.interface import Experts
from scaffolding.workers.engine.models.linear import Linear, LinearFactory


@dataclass(frozen=True)
class LinearLoader:
    """Names are those of a text-only checkpoint, since `Weights` strips a vision wrapper's prefix."""

    weights: Weights
    make_linear: LinearFactory

    def fused(self, block: str, inputs: int, biased: Container[str] = (), /, **outputs: int) -> Linear:
        """One linear layer for the projections of one input, whose results it puts side by side.

        `outputs` maps their names within `block` to their widths. They have biases if they are named in `biased`.
        """
        take = self.weights.take
        parts = {f"{block}.{name}": take(f"{block}.{name}.weight", size, inputs) for name, size in outputs.items()}
        if not any(name in biased for name in outputs):
            return self.make_linear(parts, None)
        biases = [take(f"{block}.{name}.bias", size) for name, size in outputs.items()]
        return self.make_linear(parts, torch.cat(biases))

    def lm_head(self, embedding: Tensor, tied: bool) -> Linear:
        """The LM head. A `tied` one shares the embedding, unless the checkpoint has a head all the same."""
        shared = tied and "lm_head.weight" not in self.weights
        weight = embedding if shared else self.weights.take("lm_head.weight", *embedding.shape)
        return self.make_linear({"lm_head": weight}, None)

    def experts(self, block: str, router: Linear, count: int, hidden: int, inner: int) -> Experts:
        """The `count` experts under `block`. Checkpoints have a tensor for each expert, or stack them."""
        take = self.weights.take
        if f"{block}.gate_up_proj" in self.weights:
            gate_up = take(f"{block}.gate_up_proj", count, 2 * inner, hidden)
            return Experts(router, gate_up, take(f"{block}.down_proj", count, hidden, inner))

        def stacked(parts: list[str], *size: int) -> Tensor:
            tensors = [take(f"{block}.{index}.{part}.weight", *size) for index in range(count) for part in parts]
            return torch.cat(tensors).view(count, -1, size[1])

        mixtral = f"{block}.0.w1.weight" in self.weights
        gate, up, down = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
        return Experts(router, stacked([gate, up], inner, hidden), stacked([down], hidden, inner))
