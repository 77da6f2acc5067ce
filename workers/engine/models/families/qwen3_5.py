"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet and gated attention, with an MLP or with experts and a shared expert.

Their multimodal RoPE gives a text token the same position on all three axes, so for text it is the usual RoPE.
vision/families.py has what images need.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.config import (
    AttentionSpec,
    GatedDeltaConfig,
    ModelConfig,
    MoEConfig,
    Unsupported,
)
from scaffolding.workers.engine.models.decoder import Block, LayerLoader, Mlp
from scaffolding.workers.engine.models.hf_config import biased_projections, context_of, count_parameters, rope_of
from scaffolding.workers.engine.models.interface import GatedDeltaWeights, Ops
from scaffolding.workers.engine.models.linear import Linear

# Each `model_type`, and the class that its checkpoints declare.
CLASSES = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
_FULL, _LINEAR = "full_attention", "linear_attention"


def model_config_of(hf_config: Any) -> ModelConfig:
    """The text model of a config with or without the vision wrapper."""
    text = hf_config.get_text_config()
    kinds, head_dim = text.layer_types[: text.num_hidden_layers], text.head_dim
    if set(kinds) != {_FULL, _LINEAR} or len(kinds) < text.num_hidden_layers:
        raise Unsupported("its layer_types are not a mix of full and linear attention")
    if text.hidden_act not in ("silu", "swish"):
        raise Unsupported(f"it uses the activation {text.hidden_act!r}")
    rope = rope_of(text, int(head_dim * text.rope_parameters.get("partial_rotary_factor", 1.0)))
    moe = None
    if "moe" in text.model_type:
        sizes = text.num_experts, text.num_experts_per_tok, text.moe_intermediate_size
        moe = MoEConfig(frozenset(range(len(kinds))), *sizes, norm_topk_prob=True)
    recurrent = GatedDeltaConfig(
        layers=tuple(index for index, kind in enumerate(kinds) if kind == _LINEAR),
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_dim=text.linear_key_head_dim,
        value_dim=text.linear_value_head_dim,
        conv_width=text.linear_conv_kernel_dim,
    )
    config = ModelConfig(
        hidden_size=text.hidden_size,
        intermediate_size=text.shared_expert_intermediate_size if moe else text.intermediate_size,
        num_heads=text.num_attention_heads,
        num_kv_heads=text.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=text.vocab_size,
        context=context_of(text),
        attention_specs=(AttentionSpec(head_dim**-0.5),) * kinds.count(_FULL),
        ropes=(rope._replace(frequencies=F.pad(rope.frequencies, (0, head_dim // 2 - len(rope.frequencies)))),),
        num_parameters=0,
        norm_eps=text.rms_norm_eps,
        tied_head=hf_config.tie_word_embeddings,
        qk_norm=True,
        biased=biased_projections(text),
        moe=moe,
        recurrent=recurrent,
    )
    # The recurrent blocks, attention's gates and the shared experts, in rows of `hidden_size`.
    rows = len(recurrent.layers) * (recurrent.projected + recurrent.output_size)
    rows += kinds.count(_FULL) * config.num_heads * head_dim + (
        len(kinds) * (3 * config.intermediate_size + 1) if moe else 0
    )
    return replace(config, num_parameters=count_parameters(config) + rows * config.hidden_size)


@dataclass(frozen=True)
class GatedDeltaNet:
    index: int  # among the recurrent layers
    qkv: Linear  # it also gives z, b and a
    weights: GatedDeltaWeights
    out: Linear

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        return self.out(ops.gated_delta(self.index, self.qkv(x), self.weights))


@dataclass(frozen=True)
class GatedAttention:
    """`q_proj` gives each head a query and then a gate, whose sigmoid multiplies that head's output."""

    index: int  # among the attention layers
    qkv: Linear
    columns: Tensor  # picks the queries, keys and values from the projection, in the order that `Ops.attend` takes
    qk_norms: tuple[Tensor, ...]
    heads: int
    out: Linear

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        projected = self.qkv(x)
        attended = ops.attend(self.index, projected.gather(1, self.columns.expand(len(x), -1)), *self.qk_norms)
        gates = projected[:, : 2 * attended.shape[1]].unflatten(1, (self.heads, 2, -1))[:, :, 1]
        return self.out(attended.mul_(gates.sigmoid().flatten(1)))


@dataclass(frozen=True)
class SharedExpertMoE:
    routed: Block
    shared: Mlp
    shared_gate: Linear  # from [T, E] to [T, 1]

    def __call__(self, x: Tensor, ops: Ops) -> Tensor:
        return self.routed(x, ops).addcmul_(self.shared(x, ops), self.shared_gate(x).sigmoid_())


class Qwen35LayerLoader(LayerLoader):
    def norm_weight(self, name: str, size: int) -> Tensor:
        return super().norm_weight(name, size) + 1

    def attention(self, layer: str, index: int) -> Block:
        recurrent = self.config.recurrent
        assert recurrent is not None
        before = sum(each < index for each in recurrent.layers)
        if index in recurrent.layers:
            return self._gated_delta_net(f"{layer}.linear_attn", before, recurrent)
        return self._gated_attention(f"{layer}.self_attn", index - before)

    def moe(self, layer: str, moe: MoEConfig) -> Block:
        name, hidden, inner = f"{layer}.mlp.shared_expert", self.config.hidden_size, self.config.intermediate_size
        gate_up = self._fused(name, hidden, gate_proj=inner, up_proj=inner)
        shared = Mlp(gate_up, self._fused(name, inner, down_proj=hidden))
        return SharedExpertMoE(
            super().moe(layer, moe), shared, self._fused(f"{layer}.mlp", hidden, shared_expert_gate=1)
        )

    def _gated_delta_net(self, name: str, index: int, recurrent: GatedDeltaConfig) -> Block:
        take, hidden = partial(self.weights.take, dtype=torch.float32), self.config.hidden_size
        channels, inner, heads = recurrent.channels, recurrent.output_size, recurrent.value_heads
        weights = GatedDeltaWeights(
            conv=take(f"{name}.conv1d.weight", channels, 1, recurrent.conv_width)[:, 0].T.contiguous(),
            decay_rate=take(f"{name}.A_log", heads).exp(),
            dt_bias=take(f"{name}.dt_bias", heads),
            norm=take(f"{name}.norm.weight", recurrent.value_dim),  # unlike the others, this gain is w itself
        )
        qkv = self._fused(name, hidden, in_proj_qkv=channels, in_proj_z=inner, in_proj_b=heads, in_proj_a=heads)
        return GatedDeltaNet(index, qkv, weights, self._fused(name, inner, out_proj=hidden))

    def _gated_attention(self, name: str, index: int) -> Block:
        config, size = self.config, self.config.head_dim
        q, kv = config.num_heads * size, config.num_kv_heads * size
        # The model pairs the two halves of a head's rotating part, and the kernels those of the whole head. So the
        # dimensions of queries and keys are reordered alike, which changes no dot product.
        pairs = int(config.ropes[0].frequencies.count_nonzero())
        first, second, still = torch.arange(size).tensor_split([pairs, 2 * pairs])
        order = torch.cat([first, still[: len(still) // 2], second, still[len(still) // 2 :]])
        heads = torch.cat([torch.arange(0, 2 * q, 2 * size), torch.arange(2 * q, 2 * q + kv, size)])
        columns = torch.cat([(heads[:, None] + order).flatten(), 2 * q + kv + torch.arange(kv)])
        norms = tuple(self.norm_weight(f"{name}.{each}", size)[order] for each in ("q_norm", "k_norm"))
        qkv = self._fused(name, config.hidden_size, q_proj=2 * q, k_proj=kv, v_proj=kv)
        out = self._fused(name, q, o_proj=config.hidden_size)
        return GatedAttention(index, qkv, columns.to(norms[0].device), norms, config.num_heads, out)
