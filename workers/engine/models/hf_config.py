"""Translates Hugging Face configs of the natively supported families into a `ModelConfig`.

These have Llama's layers, and the others are in families/. A feature that the decoder lacks raises `Unsupported`.
"""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from scaffolding.errors import ConfigError
from scaffolding.workers.engine.models.config import AttentionSpec, ModelConfig, MoEConfig, Rope, Unsupported

# Each supported `model_type`, and the class that its checkpoints declare.
FAMILIES = {
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "llama": "LlamaForCausalLM",
    "ministral": "MinistralForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
# "dynamic" scaling has no effect up to the trained length, and the engine never goes past that.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
FULL, SLIDING = "full_attention", "sliding_attention"


def model_config_of(hf_config: Any) -> ModelConfig:
    family = hf_config.model_type
    if family not in FAMILIES:
        raise Unsupported(f"it is of the family {family!r}")
    if getattr(hf_config, "is_heterogeneous", False):
        raise Unsupported("its config has other settings for some layers")
    gemma = family.startswith("gemma")
    activation = hf_config.hidden_activation if gemma else hf_config.hidden_act
    if activation not in _GELU:
        raise Unsupported(f"it uses the activation {activation!r}")
    check_causal(hf_config)

    head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads
    kinds = layer_kinds(hf_config)
    # Gemma 3 has one RoPE for each kind of layer.
    rope_kinds: list[str | None] = [*sorted(set(kinds))] if family == "gemma3_text" else [None]
    config = ModelConfig(
        hidden_size=hf_config.hidden_size,
        intermediate_size=hf_config.intermediate_size,
        num_heads=hf_config.num_attention_heads,
        num_kv_heads=hf_config.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=hf_config.vocab_size,
        context=context_of(hf_config),
        attention_specs=tuple(
            AttentionSpec(
                scale=(hf_config.query_pre_attn_scalar if gemma else head_dim) ** -0.5,
                window=hf_config.sliding_window if kind == SLIDING else None,
                softcap=hf_config.attn_logit_softcapping if family == "gemma2" else None,  # Gemma 3 ignores the field
                rope=rope_kinds.index(kind) if kind in rope_kinds else 0,
            )
            for kind in kinds
        ),
        ropes=tuple(whole_rope(hf_config, head_dim, kind) for kind in rope_kinds),
        num_parameters=0,
        norm_eps=hf_config.rms_norm_eps,
        tied_head=hf_config.tie_word_embeddings,
        qk_norm=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        biased=biased_projections(hf_config),
        gelu=_GELU[activation],
        gemma=gemma,
        logit_softcap=hf_config.final_logit_softcapping if gemma else None,
        moe=_moe_config(hf_config),
    )
    return replace(config, num_parameters=count_parameters(config))


def check_causal(hf_config: Any) -> None:
    bidirectional = getattr(hf_config, "use_bidirectional_attention", None)  # "vision" leaves text causal
    if bidirectional not in (None, False, "vision") or not getattr(hf_config, "is_causal", True):
        raise Unsupported("its attention is bidirectional")


def layer_kinds(hf_config: Any) -> list[str]:
    """Whether each layer has full or sliding attention. This follows what transformers' code for the family reads."""
    layers = hf_config.num_hidden_layers
    if hf_config.model_type in ("llama", "mistral", "mixtral", "qwen3_moe"):
        kind = SLIDING if hf_config.model_type != "llama" and hf_config.sliding_window else FULL
        if set(getattr(hf_config, "layer_types", None) or ()) - {kind}:
            # This is not `Unsupported`, since `TransformersWorker` would ignore the field too.
            raise ConfigError(
                f"This {hf_config.model_type} config has layer_types that its family's code would ignore, with {kind} "
                "in every layer: use another checkpoint."
            )
        return [kind] * layers
    kinds = list(hf_config.layer_types[:layers])
    if len(kinds) < layers or not set(kinds) <= ({FULL, SLIDING} if hf_config.sliding_window else {FULL}):
        raise Unsupported("its layer_types name other layers than full and sliding attention")
    return kinds


def whole_rope(hf_config: Any, head_dim: int, kind: str | None = None) -> Rope:
    rope = hf_config.rope_parameters[kind] if kind else hf_config.rope_parameters
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise Unsupported("it rotates only a part of each head")
    return rope_of(hf_config, head_dim, kind)


def rope_of(hf_config: Any, size: int, kind: str | None = None) -> Rope:
    """The RoPE of one kind of layer, for the `size` dimensions of a head that rotate."""
    rope = hf_config.rope_parameters[kind] if kind else hf_config.rope_parameters
    if (rope_type := rope.get("rope_type", "default")) not in _ROPE_TYPES:
        raise Unsupported(f"it uses the rope scaling {rope_type!r}")
    if rope_type == "default":
        return Rope(1.0 / rope["rope_theta"] ** (torch.arange(0, size, 2).float() / size))
    return Rope(*ROPE_INIT_FUNCTIONS[rope_type](hf_config, layer_type=kind))


def context_of(hf_config: Any) -> int:
    context, rope = int(hf_config.max_position_embeddings), hf_config.rope_parameters
    # Qwen tells users to add YaRN to a config without raising its `max_position_embeddings`.
    if rope.get("rope_type") == "yarn":
        return max(context, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    return context


def biased_projections(hf_config: Any) -> frozenset[str]:
    """The names of the projections that have a bias."""
    if hf_config.model_type == "qwen2":
        return frozenset({"q_proj", "k_proj", "v_proj"})
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if getattr(hf_config, "attention_bias", False) else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if hf_config.model_type == "llama" and hf_config.mlp_bias else []
    return frozenset(attention + mlp)


def _moe_config(hf_config: Any) -> MoEConfig | None:
    layers = range(hf_config.num_hidden_layers)
    if hf_config.model_type == "mixtral":
        experts, active = hf_config.num_local_experts, hf_config.num_experts_per_tok
        return MoEConfig(frozenset(layers), experts, active, hf_config.intermediate_size, norm_topk_prob=True)
    if hf_config.model_type == "qwen3_moe" and hf_config.num_experts:
        sparse = frozenset(layers[hf_config.decoder_sparse_step - 1 :: hf_config.decoder_sparse_step])
        sizes = hf_config.num_experts, hf_config.num_experts_per_tok, hf_config.moe_intermediate_size
        return MoEConfig(sparse - set(hf_config.mlp_only_layers), *sizes, norm_topk_prob=hf_config.norm_topk_prob)
    return None


def count_parameters(config: ModelConfig) -> int:
    """The number of parameters, without the norm weights and biases, which are a thousandth or less."""
    rows = config.vocab_size * (1 if config.tied_head else 2)  # counted in rows of `hidden_size`
    rows += len(config.attention_specs) * 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    rows += config.num_layers * 3 * config.intermediate_size
    if moe := config.moe:
        rows += len(moe.layers) * (moe.num_experts * (3 * moe.intermediate_size + 1) - 3 * config.intermediate_size)
    return rows * config.hidden_size
