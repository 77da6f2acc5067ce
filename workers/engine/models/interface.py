"""The two interfaces between a model and a runner: a runner calls a `Model`, which calls the runner's `Ops`.

Shapes throughout the engine use these letters: T tokens in a step, B decoding sequences, E the hidden size, H query
heads, KV key-value heads, D the head size, and V the vocabulary's size.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.linear import Linear
from scaffolding.workers.engine.models.quantization.packing import PackedWeight


@dataclass(frozen=True)
class Experts:
    """The weights of one mixture-of-experts block, with N experts of intermediate size I."""

    router: Linear  # from [T, E] to [T, N]
    gate_up: Tensor | PackedWeight  # [N, 2 I, E]; packed only for a runner that has quantized kernels
    down: Tensor | PackedWeight  # [N, E, I]
    gate_up_bias: Tensor | None = None  # [N, 2 I]
    down_bias: Tensor | None = None  # [N, E]
    scales: Tensor | None = None  # [N] float32, which multiply the routing weights


class GatedDeltaWeights(NamedTuple):
    """The float32 weights of a Gated DeltaNet block, apart from its two projections."""

    conv: Tensor  # [width, channels]; the last row multiplies the current token
    decay_rate: Tensor  # [value heads] exp(A_log)
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]


class ImageEmbeddings(NamedTuple):
    """The vision tower's output, which replaces the embeddings of a step's image tokens."""

    mask: Tensor  # [T, 1] bool
    values: Tensor  # [T, E]; anything where `mask` is False


class Ops(Protocol):
    """The operations between a model's linear layers, for one step. Each runner implements them with its own kernels.

    `attend` is what other engines call the attention backend.
    Norm weights are float32. A result may be a reused buffer, which the next call of the same operation overwrites.
    """

    positions: Tensor  # [T] int32

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, norm_weight: Tensor) -> Tensor:
        """Add `update` to `residual` in place, and return the RMSNorm of the sum.

        All are [T, E], except that an `update` from a `split_k` layer is a stack of partial sums.
        """

    def attend(
        self,
        layer: int,
        qkv: Tensor,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Apply QK-norm and RoPE, write the KV cache, and attend. `qkv` is [T, (H + 2 KV) D], and the result [T, H D].

        `qkv` may be overwritten, and has only the queries if the layer has a `kv_source`. The attention `sinks` are [H]
        float32: each is one more score in its head's softmax, which has no value.
        """

    def project_and_attend(
        self, layer: int, qkv: Linear, x: Tensor, qk_norms: tuple[Tensor, ...], sinks: Tensor | None
    ) -> Tensor:
        """The QKV projection and then `attend`. A runner overrides this to fuse the projection with RoPE.

        It is not for layers whose spec sets `heads`, `kv_source` or `v_norm`.
        """
        q_norm, k_norm = qk_norms or (None, None)
        return self.attend(layer, qkv(x), q_norm, k_norm, sinks)

    def gated_delta(self, layer: int, projected: Tensor, weights: GatedDeltaWeights) -> Tensor:
        """Gated DeltaNet between its projections: the convolution, the delta rule and the gated norm.

        `layer` counts only the recurrent layers, as that of `attend` counts only the attention layers. The widths of
        `projected` and of the result are in `GatedDeltaConfig`.
        """

    def act_and_mul(self, gate_up: Tensor) -> Tensor:
        """The gated activation (SwiGLU or GeGLU): the activation of each row's first half, times its second half."""

    def project_and_gate(self, gate_up: Linear, x: Tensor) -> Tensor:
        """The gate and up projection and then `act_and_mul`. A runner overrides this to fuse the two."""
        return self.act_and_mul(gate_up(x))

    def fused_moe(self, experts: Experts, x: Tensor, logits: Tensor) -> Tensor:
        """Route each token of `x` [T, E] by `logits`, and return the weighted sum of its experts' outputs."""


class Model(Protocol):
    """What a runner needs of a model. `Decoder` and `TransformersModel` implement it."""

    config: ModelConfig
    device: torch.device
    dtype: torch.dtype
    is_reward_model: bool  # `head` returns [B] log-probabilities that a step is good, instead of logits
    capturable: bool  # neither method synchronizes with the host, so a CUDA graph can capture them

    def hidden_states(self, tokens: Tensor, ops: Ops, images: ImageEmbeddings | None = None) -> Tensor:
        """The forward pass, from [T] int32 to [T, E].

        On a GPU some rows are padding, and may hold anything, even NaN. Only a model with `config.vision` gets
        `images`.
        """

    def head(self, hidden: Tensor, /) -> Tensor:
        """The LM head, from the hidden states [B, E] of the decoding rows to contiguous logits [B, V]."""
