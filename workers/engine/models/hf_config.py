"""The Hugging Face configs that our own decoder computes. Any feature of theirs that it lacks is `Unsupported`."""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from scaffolding.errors import ConfigError
from scaffolding.workers.engine.models.config import Architecture, Mixture, Pattern, Rope, Unsupported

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
# "dynamic" changes nothing up to the trained length, which is as far as we go.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def architecture_of(config: Any) -> Architecture:
    family = config.model_type
    if family not in FAMILIES:
        raise Unsupported(f"it is of the family {family!r}")
    if getattr(config, "is_heterogeneous", False):
        raise Unsupported("its config has other settings for some layers")
    gemma = family.startswith("gemma")
    activation = config.hidden_activation if gemma else config.hidden_act
    if activation not in _GELU:
        raise Unsupported(f"it uses the activation {activation!r}")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise Unsupported("its attention is bidirectional")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = _layer_kinds(config)
    rope_kinds: list[str | None] = [*sorted(set(kinds))] if family == "gemma3_text" else [None]  # it has one for each
    shape = Architecture(
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab=config.vocab_size,
        context=_context(config),
        patterns=tuple(
            Pattern(
                scale=(config.query_pre_attn_scalar if gemma else head_dim) ** -0.5,
                window=config.sliding_window if kind == _SLIDING else None,
                cap=config.attn_logit_softcapping if family == "gemma2" else None,  # Gemma 3 ignores the field
                rope=rope_kinds.index(kind) if kind in rope_kinds else 0,
            )
            for kind in kinds
        ),
        ropes=tuple(_rope(config, head_dim, kind) for kind in rope_kinds),
        parameters=0,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        head_norms=family in ("qwen3", "qwen3_moe", "gemma3_text"),
        biased=_biased(config),
        gelu=_GELU[activation],
        gemma=gemma,
        logit_cap=config.final_logit_softcapping if gemma else None,
        mixture=_mixture(config),
    )
    return replace(shape, parameters=_parameters(shape))


def _layer_kinds(config: Any) -> list[str]:
    """Each family's code reads either a list of kinds, or a window for all layers, or neither."""
    layers = config.num_hidden_layers
    if config.model_type in ("llama", "mistral", "mixtral", "qwen3_moe"):
        kind = _SLIDING if config.model_type != "llama" and config.sliding_window else _FULL
        if set(getattr(config, "layer_types", None) or ()) - {kind}:  # not `Unsupported`: no other worker does better
            raise ConfigError(
                f"This {config.model_type} config has layer_types that its family's code would ignore, with {kind} "
                "in every layer: use another checkpoint."
            )
        return [kind] * layers
    kinds = list(config.layer_types[:layers])
    if len(kinds) < layers or not set(kinds) <= ({_FULL, _SLIDING} if config.sliding_window else {_FULL}):
        raise Unsupported("its layer_types name other layers than full and sliding attention")
    return kinds


def _rope(config: Any, head_dim: int, kind: str | None) -> Rope:
    rope = config.rope_parameters[kind] if kind else config.rope_parameters
    if (rope_type := rope.get("rope_type", "default")) not in _ROPE_TYPES:
        raise Unsupported(f"it uses the rope scaling {rope_type!r}")
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise Unsupported("it rotates only a part of each head")
    if rope_type == "default":
        return Rope(1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim))
    return Rope(*ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=kind))


def _context(config: Any) -> int:
    context, rope = int(config.max_position_embeddings), config.rope_parameters
    if rope.get("rope_type") == "yarn":  # Qwen's instructions add this to a config and leave its length as it was
        return max(context, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    return context


def _biased(config: Any) -> frozenset[str]:
    if config.model_type == "qwen2":
        return frozenset({"q_proj", "k_proj", "v_proj"})
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if getattr(config, "attention_bias", False) else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.model_type == "llama" and config.mlp_bias else []
    return frozenset(attention + mlp)


def _mixture(config: Any) -> Mixture | None:
    layers = range(config.num_hidden_layers)
    if config.model_type == "mixtral":
        experts, active = config.num_local_experts, config.num_experts_per_tok
        return Mixture(frozenset(layers), experts, active, config.intermediate_size, normalized=True)
    if config.model_type == "qwen3_moe" and config.num_experts:
        sparse = frozenset(layers[config.decoder_sparse_step - 1 :: config.decoder_sparse_step])
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return Mixture(sparse - set(config.mlp_only_layers), *sizes, normalized=config.norm_topk_prob)
    return None


def _parameters(shape: Architecture) -> int:
    """Without the gains and biases, which are a thousandth or less."""
    rows = shape.vocab * (1 if shape.tied_head else 2)  # each of `hidden` numbers
    rows += shape.layers * (2 * (shape.heads + shape.kv_heads) * shape.head_dim + 3 * shape.intermediate)
    if mixture := shape.mixture:
        rows += len(mixture.layers) * (mixture.experts * (3 * mixture.intermediate + 1) - 3 * shape.intermediate)
    return rows * shape.hidden
