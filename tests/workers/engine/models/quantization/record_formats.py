"""Writes tests/fixtures/quantized.safetensors.xz: two matrices in each format whose library is too heavy to install.

It needs autoawq 0.2.7, auto-gptq 0.7.1, auto-round 0.16, nvidia-modelopt 0.49 and compressed-tensors 0.12 (later ones
have no `g_idx`). Each library packs the tensors, and `widened` is what it then makes of them.
"""

import importlib
import importlib.util
import lzma
import sys
from pathlib import Path

import torch
from safetensors.torch import save

SHAPES, GROUP = [(96, 64), (64, 96)], 32


def module_alone(name):
    """Import a module without its packages' `__init__`, which need a GPU or an old transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def rounded(weight, g_idx):
    """A layer whose weight lies on an asymmetric 4-bit grid, with that grid's scales and zero points."""
    groups = weight[:, g_idx.argsort()].unflatten(1, (-1, GROUP))
    scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
    zeros = (-groups.amin(2) / scales).round()
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 15)
    layer.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx]
    return layer, scales, zeros


def groups_of(weight, shuffled=False):
    return (torch.randperm if shuffled else torch.arange)(weight.shape[1], dtype=torch.int32) // GROUP


def awq(weight):
    layer, scales, zeros = rounded(weight, groups_of(weight))
    packed = module_alone("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
        layer, 4, GROUP, False, scales.T, zeros.T
    )
    dequantize = module_alone("awq.utils.packing_utils").dequantize_gemm
    return packed.state_dict() | {
        "widened": dequantize(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    }


def gptq(weight, module="auto_gptq.nn_modules.qlinear.qlinear_cuda", shuffled=False):
    g_idx = groups_of(weight, shuffled)

    packed = module_alone(module).QuantLinear(4, GROUP, *reversed(weight.shape), False)
    packed.device = "cpu"  # AutoRound expects its caller to set this
    packed.pack(*rounded(weight, g_idx), g_idx)
    tensors = {name: tensor.half() if name == "scales" else tensor for name, tensor in packed.state_dict().items()}
    return tensors | {"widened": packed.float()(torch.eye(weight.shape[1])).T}


def activation_order(weight):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    g_idx, compressor = groups_of(weight, shuffled=True), PackedQuantizationCompressor()
    args = QuantizationArgs(num_bits=4, group_size=GROUP, actorder="group")
    scales = weight[:, g_idx.argsort()].unflatten(1, (-1, GROUP)).abs().amax(2) / 7.5
    tensors = compressor.compress_weight(weight, scales, args, g_idx=g_idx)
    tensors |= {"weight_scale": scales, "weight_g_idx": g_idx}
    return tensors | {"widened": compressor.decompress_weight(tensors, args)}


def modelopt_nvfp4(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(weight, 16)
    widened = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    return {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall, "widened": widened}


def modelopt_fp8(weight):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scale = FP8QTensor.quantize(weight)
    return {"weight": packed._quantized_data, "weight_scale": scale, "widened": packed.dequantize(scale=scale)}


WRITERS = {
    "awq": awq,
    "gptq": gptq,
    "gptq desc_act": lambda weight: gptq(weight, shuffled=True),
    "gptq v2": lambda weight: gptq(weight, "auto_round_extension.torch.qlinear_torch"),
    "int4 activation order": activation_order,
    "modelopt nvfp4": modelopt_nvfp4,
    "modelopt fp8": modelopt_fp8,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    recorded = {}
    for name, write in WRITERS.items():
        for outputs, inputs in SHAPES:
            weight = 0.15 * torch.randn(outputs, inputs)
            tensors = write(weight)
            assert (tensors["widened"] - weight).norm() < 0.15 * weight.norm(), name
            recorded |= {f"{name}/{outputs}/{key}": each.detach().contiguous() for key, each in tensors.items()}
    (Path(__file__).parents[4] / "fixtures/quantized.safetensors.xz").write_bytes(lzma.compress(save(recorded)))
