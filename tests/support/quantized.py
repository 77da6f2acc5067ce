"""Small quantized checkpoints whose tensors other libraries wrote, each with its widened twin as the reference."""

import json
import lzma
import re
import shutil
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from scaffolding.apps.bench import quantize as bench

from tests.support import ROOT, need_module
from tests.support.models import edit_weights, save_random, small_config

# Every projection of this shape is 96 by 64 or 64 by 96, like the recorded matrices.
RECORDED_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 32,
}
# This one has several blocks and groups of 128.
BLOCK_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 32,
}


class Format(NamedTuple):
    fields: dict  # the `quantization_config`
    write: Callable  # from a weight to a module's tensors by name, and under "widened" what they stand for
    shape: dict


def compressed(preset, layout, **changes):
    """One of compressed-tensors' presets, with `changes` to its weights' arguments."""
    need_module("compressed_tensors")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import (
        QuantizationConfig,
        initialize_module_for_quantization,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args = scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    scheme.format = layout

    @torch.no_grad()
    def write(weight):
        layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
        layer.weight.data = weight.clone()
        initialize_module_for_quantization(layer, scheme)
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        groups, overall = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)), None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        for name, value in zip(
            ("weight_scale", "weight_zero_point"),
            calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, overall),
            strict=True,
        ):
            getattr(layer, name).copy_(value.view_as(getattr(layer, name)))
        for name, parameter in layer.named_parameters():
            if name.startswith("input_") and name.endswith("scale"):
                parameter.fill_(1)
        compress_module(layer)
        tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        if args.type == "float" and args.num_bits == 4:
            return tensors | {"widened": _exact_fp4(tensors, args, overall)}
        decompress_module(layer)
        return tensors | {"widened": layer.weight.float()}

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=layout,
        quantization_status="compressed",
        ignore=["lm_head", r"re:.*\.gate$"],
    )
    return Format(config.model_dump(mode="json"), write, BLOCK_SHAPE)


def _exact_fp4(tensors, args, overall):
    """The library's own steps, in float32. `decompress_module` would round the result to bfloat16."""
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    packed = tensors["weight_packed"]
    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    scales = decompress_mx_scale(tensors["weight_scale"]) if overall is None else tensors["weight_scale"]
    return dequantize(values, scales.float(), args=args, global_scale=overall, dtype=torch.float32)


def block_fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config()

    def write(weight):
        tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"module.weight": [weight]})
        codes, scales = tensors["module.weight"], tensors["module.weight_scale_inv"]
        widened = codes.float() * torch.kron(scales, torch.ones(128, 128))
        return {"weight": codes, "weight_scale_inv": scales, "widened": widened}

    return Format(json.loads(json.dumps(config.to_dict())), write, BLOCK_SHAPE)


@cache
def _recorded_tensors():
    return load(lzma.decompress((ROOT / "tests/fixtures/quantized.safetensors.xz").read_bytes()))


def recorded(name, **fields):
    """A format from record_formats.py. A weight is replaced by the recorded matrix of its shape."""

    def write(weight):
        prefix = f"{name}/{len(weight)}/"
        return {key[len(prefix) :]: each.clone() for key, each in _recorded_tensors().items() if key.startswith(prefix)}

    return Format(fields, write, RECORDED_SHAPE)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
_ORDERED = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "actorder": "group"}
FORMATS = {
    "block fp8": block_fp8,
    "fp8 by tensor": partial(compressed, "FP8", "float-quantized"),
    "fp8 by channel": partial(compressed, "FP8_DYNAMIC", "float-quantized"),
    "fp8 by block": partial(compressed, "FP8_BLOCK", "float-quantized"),
    "int4": partial(compressed, "W4A16", "pack-quantized"),
    "int4 by channel": partial(compressed, "W4A16", "pack-quantized", strategy="channel", group_size=None),
    "int4 asymmetric": partial(compressed, "W4A16_ASYM", "pack-quantized", group_size=64),
    "nvfp4": partial(compressed, "NVFP4", "nvfp4-pack-quantized"),
    "mxfp4": partial(compressed, "MXFP4A16", "mxfp4-pack-quantized"),
    "int4 activation order": partial(
        recorded,
        "int4 activation order",
        quant_method="compressed-tensors",
        format="pack-quantized",
        config_groups={"group_0": {"targets": ["Linear"], "weights": _ORDERED}},
    ),
    "awq": partial(recorded, "awq", quant_method="awq", bits=4, group_size=32, version="GEMM", zero_point=True),
    "gptq": partial(recorded, "gptq", **_GPTQ),
    "gptq desc_act": partial(recorded, "gptq desc_act", **_GPTQ, desc_act=True),
    "gptq v2": partial(recorded, "gptq v2", **_GPTQ, checkpoint_format="gptq_v2"),
    "modelopt nvfp4": partial(recorded, "modelopt nvfp4", quant_method="modelopt", quant_algo="NVFP4"),
    "modelopt fp8": partial(recorded, "modelopt fp8", quant_method="modelopt", quant_algo="FP8"),
}


def save_quantized(folder, format, family="qwen3", writers=None, **fields):
    """Write a checkpoint to `folder`, and return transformers' model of its widened twin, which is beside it.

    `writers` maps a pattern of names to another format's `write`, or to None for modules that stay unquantized.
    """
    config = small_config(family, **{"num_hidden_layers": 1} | format.shape | fields)
    save_random(folder, config)
    return quantize(folder, format, writers)


def quantize(folder, format, writers=None, kind=AutoModelForCausalLM):
    """`save_quantized` for a checkpoint that is already in `folder`."""
    twin, widened = shutil.copytree(folder, folder.with_name(f"{folder.name}-widened")), {}
    writers = (writers or {}) | {r"(_proj\w*|\.w\d)$": format.write}

    def change(tensors):
        for module in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
            if write := next((write for pattern, write in writers.items() if re.search(pattern, module)), None):
                written = write(tensors.pop(f"{module}.weight"))
                widened[f"{module}.weight"] = written.pop("widened").contiguous()
                tensors |= {f"{module}.{name}": tensor.contiguous() for name, tensor in written.items()}

    edit_weights(folder, change)
    edit_weights(twin, lambda tensors: tensors.update(widened))
    set_quantization(folder, format.fields)
    return kind.from_pretrained(twin).eval()


def save_as_benchmark(folder, config, quantization):
    """A checkpoint from the benchmark's own writer. Returns the model, whose weights that writer has rounded."""
    model = save_random(folder, config)
    (folder / "model.safetensors").unlink()
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    bench.save_quantized(model, folder, quantization)
    return model


def set_quantization(folder, fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": fields}))
