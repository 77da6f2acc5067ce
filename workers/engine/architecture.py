"""A Hugging Face config as the numbers that the decoder needs. What the decoder cannot compute is refused here."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from scaffolding.errors import ConfigError
from scaffolding.workers.hub import is_classifier

FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# "dynamic" changes nothing up to the trained length, which is as far as we go.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    norm_eps: float
    tied_head: bool
    head_norms: bool  # queries and keys are normalized before they are rotated
    biased: frozenset[str]  # the projections that have a bias
    rope_frequencies: torch.Tensor  # [head_dim / 2], in radians a position
    rope_gain: float

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.kv_heads

    def kv_bytes(self, dtype: torch.dtype) -> int:
        """For one token."""
        return 2 * self.layers * self.kv_heads * self.head_dim * dtype.itemsize


def architecture_of(config: Any, name: str, *, generates: bool) -> Architecture:
    _check_family(config, name, generates)
    rope = config.rope_parameters
    rope_type = rope.get("rope_type", "default")
    unsupported = {
        "quantized weights": getattr(config, "quantization_config", None),
        "sliding-window attention": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"the rope scaling {rope_type!r}": rope_type not in _ROPE_TYPES,
        "partial rotary embeddings": rope.get("partial_rotary_factor", 1.0) != 1.0,
    }
    if features := [feature for feature, used in unsupported.items() if used]:
        raise ConfigError(f"{name} uses {' and '.join(features)}, which the engine lacks: use another checkpoint.")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope_type == "default":
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[rope_type](config)
    context = config.max_position_embeddings
    if rope_type == "yarn":  # Qwen's instructions add the scaling to a config and leave its length as it was
        context = max(context, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    if config.model_type == "mistral" and config.sliding_window:  # within its window, it attends to everything
        context = min(context, config.sliding_window)
    return Architecture(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocab=config.vocab_size,
        context=context,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        head_norms=config.model_type == "qwen3",
        biased=_biased(config),
        rope_frequencies=frequencies,
        rope_gain=gain,
    )


def _check_family(config: Any, name: str, generates: bool) -> None:
    declared = (config.architectures or [FAMILIES.get(config.model_type, config.model_type)])[0]
    if is_classifier(config.architectures):
        raise ConfigError(f"{name} is a classifier and cannot generate: use it as a reward, with ClassifierWorker.")
    if config.model_type not in FAMILIES or (generates and FAMILIES[config.model_type] != declared):
        raise ConfigError(f"{name} is a {declared}: use a Llama, SmolLM2, Mistral, Qwen2 or Qwen3 language model.")


def _biased(config: Any) -> frozenset[str]:
    if config.model_type == "qwen2":
        return frozenset({"q_proj", "k_proj", "v_proj"})
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if getattr(config, "attention_bias", False) else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.model_type == "llama" and config.mlp_bias else []
    return frozenset(attention + mlp)
