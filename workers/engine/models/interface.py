"""What a model and a runner ask of each other. Shapes: T tokens, E hidden, H and KV heads of size D."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.linear import Linear


@dataclass(frozen=True)
class Experts:
    """One layer's mixture of N experts, each with I inner units."""

    router: Linear  # to [T, N]
    gate_up: Tensor  # [N, 2 I, E]
    down: Tensor  # [N, E, I]


class Ops(Protocol):
    """All that lies between the matrix products of one step, which each runner does in its own way.

    Gains are float32. A result is good until the next call of the same operation.
    """

    positions: Tensor  # [T] int32

    def add_norm(self, residual: Tensor, update: Tensor | None, gain: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the sum's RMS norm. All are [T, E], but see `split_k`."""

    def attend(self, layer: int, qkv: Tensor, q_gain: Tensor | None = None, k_gain: Tensor | None = None) -> Tensor:
        """Rotate [T, (H + 2 KV) D] in place, write its keys and values to the cache, and attend. Returns [T, H D]."""

    def project_and_attend(self, layer: int, qkv: Linear, x: Tensor, head_norms: tuple[Tensor, ...]) -> Tensor:
        """For a runner that can make the product and the rotation one kernel."""
        return self.attend(layer, qkv(x), *head_norms)

    def gated(self, gate_up: Tensor) -> Tensor:
        """The activation of the first half of each row, times its second half."""

    def project_and_gate(self, gate_up: Linear, x: Tensor) -> Tensor:
        """For a runner that can make the product and the activation one kernel."""
        return self.gated(gate_up(x))

    def mix(self, experts: Experts, x: Tensor) -> Tensor:
        """The weighted sum of each token's experts, from [T, E] to [T, E]."""


class Model(Protocol):
    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    is_reward_model: bool  # `head` gives [B] log-probabilities that a step is good, in place of logits
    capturable: bool  # neither method waits for the device or reads the host, so a CUDA graph can replay them

    def hidden_states(self, tokens: Tensor, ops: Ops) -> Tensor:
        """[T] int32 to [T, E]. On a GPU some tokens are padding, whose rows may hold anything, NaN included."""

    def head(self, hidden: Tensor, /) -> Tensor:
        """From the rows that matter to contiguous logits [B, V]."""
