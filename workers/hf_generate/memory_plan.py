"""Checks from the config, before any weights are downloaded, that a model fits its device."""

import copy
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers.common import devices, hub
from scaffolding.workers.common.memory_check import Footprint, gib, plan_log
from scaffolding.workers.common.pretrained import is_widened, quantization_of


def check_fit(model_cls: Any, config: Any, name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Log the weights' size, or raise if they do not fit. No KV cache is planned: `generate` makes one per batch."""
    if (parameters := _count_parameters(model_cls, config)) is None:
        return
    free, quantization = devices.free_bytes(device), quantization_of(config)
    if quantization and is_widened(quantization, device):
        quantization = None
    weights = parameters * _min_bits_per_weight(quantization) // 8 if quantization else parameters * dtype.itemsize
    size = f"at least {gib(weights)} of quantized weights" if quantization else f"{gib(weights)} of weights"
    if weights <= free:
        plan_log.info(f"{name}: {size}, of {gib(free)} free on {device}.")
    elif quantization:
        raise ConfigError(f"{name} has {size}, and {device} has {gib(free)} free: use a smaller model.")
    else:
        raise _footprint(parameters, config.get_text_config()).refusal(name, device, weights, free)


def _count_parameters(model_cls: Any, config: Any) -> int | None:
    """Count tied parameters once. Return None if the model cannot be built, since loading will then report why."""
    try:
        # The kernels are overridden because those that the config names might be downloaded.
        with hub.quiet(), torch.device("meta"):
            model = model_cls._from_config(
                copy.deepcopy(config), attn_implementation="eager", experts_implementation=None
            )
    except Exception:
        return None
    return sum(parameter.numel() for parameter in model.parameters())


def _min_bits_per_weight(quantization: dict[str, Any]) -> int:
    """A lower bound. Most quantization methods may mix widths, and for those it is 1."""
    if quantization.get("load_in_4bit"):
        return 4
    if quantization.get("load_in_8bit"):
        return 8
    uniform = quantization.get("quant_method") in ("awq", "gptq") and not quantization.get("dynamic")
    return bits if uniform and isinstance(bits := quantization.get("bits"), int) else 1


def _footprint(parameters: int, text_config: Any) -> Footprint:
    """A model without attention heads, such as Mamba, is given one, so tensor parallelism is never advised for it."""

    def stated(field: str, otherwise: int) -> int:
        value = getattr(text_config, field, None)
        return value if isinstance(value, int) and value > 0 else otherwise

    heads = stated("num_attention_heads", 1)
    kv_heads, head_dim = stated("num_key_value_heads", heads), stated("head_dim", stated("hidden_size", 0) // heads)
    token_bytes = 2 * stated("num_hidden_layers", 0) * kv_heads * head_dim * 2  # Keys and values, in 16 bits.
    return Footprint(parameters, token_bytes, heads, kv_heads)
