"""Whether a model can fit a device, known from its config before any weights are fetched."""

import logging
from dataclasses import dataclass

import torch

from scaffolding.errors import ConfigError

plan_log = logging.getLogger("scaffolding.memory")

_USUAL_GPU_BYTES = 80 * 10**9  # what advice assumes where there is no GPU to ask
_USABLE = 0.9  # of a GPU's memory; the rest is for activations and communication
_USEFUL_TOKENS = 8192  # of cache, without which a model loads and is of little use


@dataclass(frozen=True)
class Footprint:
    parameters: int
    token_bytes: int  # in the KV cache
    heads: int
    kv_heads: int

    def tensor_parallel_size(self, gpu_bytes: int) -> int | None:
        """The fewest GPUs that hold it in 16 bits. They split the heads, and copy key heads when those run out."""
        for size in range(1, self.heads + 1):
            if self.heads % size == 0 and (self.kv_heads % size == 0 or size % self.kv_heads == 0):
                cache = _USEFUL_TOKENS * self.token_bytes / min(size, self.kv_heads)
                if 2 * self.parameters / size + cache <= _USABLE * gpu_bytes:
                    return size
        return None

    def refusal(self, name: str, device: torch.device, weights: int, free: int) -> ConfigError:
        """`weights` and `free` are in bytes. What is free leaves out the models that have loaded before this one."""
        on_gpu = device.type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if on_gpu else _USUAL_GPU_BYTES
        gpu = "like this one" if on_gpu else "of 80 GB"
        match self.tensor_parallel_size(gpu_bytes):
            case None:
                advice = f"No tensor-parallel size fits it on GPUs {gpu}: use a smaller or a quantized model."
            case 1:
                advice = f"In 16 bits it fits one GPU {gpu}, if nothing else runs there."
            case size:
                advice = f"It fits {size} GPUs {gpu}: use trtllm:{name} with --tensor-parallel-size {size}."
        if (narrow := 2 * self.parameters) < min(weights, free):
            advice = f"With the dtype bfloat16 they take {gib(narrow)}."
        cache = ", which leaves no room for a cache" if weights <= free else ""
        return ConfigError(f"{name} has {gib(weights)} of weights, and {device} has {gib(free)} free{cache}. {advice}")


def gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
