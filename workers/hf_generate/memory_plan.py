"""Whether a checkpoint's weights fit the device, known from its config."""

import copy
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers.common import devices, hub
from scaffolding.workers.common.memory_check import Footprint, gib, plan_log
from scaffolding.workers.common.pretrained import quantization_of


def check_fit(kind: Any, config: Any, name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Say what the weights take, or raise. There is no cache to plan, as `generate` makes one for each batch."""
    if (parameters := _count(kind, config)) is None:
        return
    free, quantization = devices.free_bytes(device), quantization_of(config)
    weights = parameters * _least_bits(quantization) // 8 if quantization else parameters * dtype.itemsize
    size = f"at least {gib(weights)} of quantized weights" if quantization else f"{gib(weights)} of weights"
    if weights <= free:
        plan_log.info(f"{name}: {size}, of {gib(free)} free on {device}.")
    elif quantization:
        raise ConfigError(f"{name} has {size}, and {device} has {gib(free)} free: use a smaller model.")
    else:
        raise _footprint(parameters, config.get_text_config()).refusal(name, device, weights, free)


def _count(kind: Any, config: Any) -> int | None:
    """Parameters, with tied ones once. None if the model cannot be built, which loading it then explains."""
    try:
        with hub.quiet(), torch.device("meta"):  # the config's own choice of kernels might download them
            model = kind._from_config(copy.deepcopy(config), attn_implementation="eager", experts_implementation=None)
    except Exception:
        return None
    return sum(parameter.numel() for parameter in model.parameters())


def _least_bits(quantization: dict[str, Any]) -> int:
    """For each weight. Most methods may mix widths, and then only one bit is certain."""
    if quantization.get("load_in_4bit"):
        return 4
    if quantization.get("load_in_8bit"):
        return 8
    uniform = quantization.get("quant_method") in ("awq", "gptq") and not quantization.get("dynamic")
    return bits if uniform and isinstance(bits := quantization.get("bits"), int) else 1


def _footprint(parameters: int, text: Any) -> Footprint:
    """A model that states no heads, such as Mamba, counts as one that cannot be split."""

    def stated(field: str, otherwise: int) -> int:
        value = getattr(text, field, None)
        return value if isinstance(value, int) and value > 0 else otherwise

    heads = stated("num_attention_heads", 1)
    kv_heads, head_dim = stated("num_key_value_heads", heads), stated("head_dim", stated("hidden_size", 0) // heads)
    token_bytes = 2 * stated("num_hidden_layers", 0) * kv_heads * head_dim * 2  # keys and values, in 16 bits
    return Footprint(parameters, token_bytes, heads, kv_heads)
