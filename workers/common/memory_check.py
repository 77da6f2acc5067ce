"""Builds the error for a model that does not fit its device, with advice on the dtype or tensor-parallel size."""

import logging
from dataclasses import dataclass

import torch

from scaffolding.errors import ConfigError

plan_log = logging.getLogger("scaffolding.memory")

_DEFAULT_GPU_BYTES = 80 * 10**9  # The advice assumes this GPU when the device is a CPU.
_USABLE_FRACTION = 0.9  # The rest of a GPU's memory is for activations and communication buffers.
_MIN_CACHE_TOKENS = 8192  # With a smaller KV cache, a model would load but be of little use.


@dataclass(frozen=True)
class Footprint:
    """A model's memory needs, which are known from its config before any weights are downloaded."""

    parameters: int
    token_bytes: int  # KV cache bytes per token.
    heads: int
    kv_heads: int

    def tensor_parallel_size(self, gpu_bytes: int) -> int | None:
        """The fewest GPUs that hold the model in 16 bits, or None.

        The size must divide the attention heads. KV heads are split too, or replicated if there are more GPUs.
        """
        for size in range(1, self.heads + 1):
            if self.heads % size == 0 and (self.kv_heads % size == 0 or size % self.kv_heads == 0):
                cache = _MIN_CACHE_TOKENS * self.token_bytes / min(size, self.kv_heads)
                if 2 * self.parameters / size + cache <= _USABLE_FRACTION * gpu_bytes:
                    return size
        return None

    def refusal(self, name: str, device: torch.device, weights: int, free: int) -> ConfigError:
        """The error to raise. `weights` and `free` are in bytes, and `free` is what earlier models have left."""
        on_gpu = device.type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if on_gpu else _DEFAULT_GPU_BYTES
        gpu = "like this one" if on_gpu else "of 80 GB"
        match self.tensor_parallel_size(gpu_bytes):
            case None:
                advice = f"No tensor-parallel size fits it on GPUs {gpu}: use a smaller or a quantized model."
            case 1:
                advice = f"In 16 bits it fits one GPU {gpu}, if nothing else runs there."
            case size:
                advice = f"It fits {size} GPUs {gpu}: use trtllm:{name} with --tensor-parallel-size {size}."
        if (bytes_in_16_bits := 2 * self.parameters) < min(weights, free):
            advice = f"With the dtype bfloat16 they take {gib(bytes_in_16_bits)}."
        cache = ", which leaves no room for a cache" if weights <= free else ""
        return ConfigError(f"{name} has {gib(weights)} of weights, and {device} has {gib(free)} free{cache}. {advice}")


def gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
