"""Rounds a product's inputs to FP8, with a scale for each token, so that FP8 tensor cores can multiply them."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.models.quantization.packing import PackedWeight
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_options, pdl_wait
from scaffolding.workers.engine.runner.cuda.kernels.quantized.mainloop import CHUNK


@cache
def has_fp8_tensor_cores(device: torch.device) -> bool:
    """Ada, Hopper and newer GPUs have them. Triton's interpreter emulates them, so this is true on a CPU."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def can_quantize(x: Tensor, weight: PackedWeight) -> bool:
    """float32 is for exact results, so its inputs are never rounded."""
    return weight.fp8_activations and x.itemsize == 2 and has_fp8_tensor_cores(x.device)


def quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """From [T, K] to e4m3 [T, K padded to whole chunks], in the order of a packed weight's bytes, and scales [T]."""
    tokens, inputs = x.shape
    padded = inputs + -inputs % CHUNK.value
    out, scales = x.new_empty((tokens, padded), dtype=torch.float8_e4m3fn), x.new_empty(tokens, dtype=torch.float32)
    block = triton.next_power_of_2(padded)
    warps = min(16, max(1, block // 512))
    _quantize[(tokens,)](x, out, scales, inputs, padded, block, num_warps=warps, **pdl_options(x.device))
    return out, scales


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(USE_PDL)
    token, word, byte = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK // 2), tl.arange(0, BLOCK)
    column = word // (CHUNK // 2) * CHUNK + word % (CHUNK // 2)
    low = tl.load(x + token * INPUTS + column, column < INPUTS, other=0.0).to(tl.float32)
    high = tl.load(x + token * INPUTS + column + CHUNK // 2, column + CHUNK // 2 < INPUTS, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), 1e-30) / 448  # e4m3's largest number
    tl.store(out + token * PADDED + byte, (tl.interleave(low, high) * (1 / scale)).to(tl.float8e4nv), byte < PADDED)
    tl.store(scales + token, scale)
