"""Saves a model in a quantized format, rounding each weight to the nearest code. It is for timing, not for quality."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

# A weight's tensors by the suffix of their names, and the weight that they stand for.
_Rounded: TypeAlias = tuple[dict[str, Tensor], Tensor]

_PROJECTIONS = re.compile(r"\.((q|k|v|o|out|gate|up|gate_up|down)_proj|in_proj_(qkv|z))(\.weight)?$")
_SKIPPED = ["lm_head", "in_proj_a", "in_proj_b", "gate", "shared_expert_gate", "router", "router.proj"]
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_SHARD_BYTES = 4 * 10**9


@torch.no_grad()
def save_quantized(model: Any, folder: Path, quantization: str) -> None:
    """Write the weights and the config. The model's own weights are rounded in place, so that it can be a reference."""
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for index, shard in enumerate(_shards(_tensors(model, quantization))):
        save_file(shard, folder / (file := f"model-{index:05}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    fields = {
        "architectures": [type(model).__name__],
        "dtype": "bfloat16",
        "quantization_config": _config(quantization),
    }
    (folder / "config.json").write_text(json.dumps(json.loads(model.config.to_json_string()) | fields, indent=2))


def _config(quantization: str) -> dict[str, Any]:
    if quantization == "mxfp4":
        return {"quant_method": "mxfp4"}
    if quantization == "fp8":
        blocks = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {"quant_method": "fp8", **blocks, "modules_to_not_convert": _SKIPPED}
    layout, number, strategy, size = {
        "int4": ("pack-quantized", "int", "group", 128),
        "nvfp4": ("nvfp4-pack-quantized", "float", "tensor_group", 16),
    }[quantization]
    weights = {"num_bits": 4, "type": number, "strategy": strategy, "group_size": size, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [rf"re:(.*\.)?{name}$" for name in _SKIPPED],
    }


def _tensors(model: Any, quantization: str) -> Iterator[tuple[str, Tensor]]:
    state = model.state_dict()
    if model.config.tie_word_embeddings:
        del state["lm_head.weight"]
    for name, weight in state.items():
        if not _PROJECTIONS.search(name) or (quantization == "mxfp4" and weight.ndim == 2):
            yield name, weight.bfloat16()
            continue
        matrices = {name: weight.mT if f"{name}_bias" in state else weight}  # gpt-oss's experts are transposed
        if weight.ndim == 3 and quantization in ("int4", "nvfp4"):  # compressed-tensors does not stack experts
            block, _, stacked = name.rpartition(".")
            parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" else [stacked]
            matrices = {
                f"{block}.{index}.{part}.weight": matrix
                for index, expert in enumerate(weight)
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
            }
        for matrix_name, matrix in matrices.items():
            # A few experts at a time, since the model may leave little memory for float32 temporaries.
            pieces = [_round(each, quantization) for each in (matrix.split(32) if matrix.ndim == 3 else [matrix])]
            yield from ((matrix_name + suffix, torch.cat([each[suffix] for each in pieces])) for suffix in pieces[0])


def _round(weight: Tensor, quantization: str) -> dict[str, Tensor]:
    tensors, rounded = _ROUNDERS[quantization](weight.float())
    weight.copy_(rounded)
    return tensors


def _shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor.contiguous().cpu(), size + tensor.nbytes
    yield shard


def _fp8(weight: Tensor) -> _Rounded:
    outputs, inputs = weight.shape[-2:]
    blocks = _groups(F.pad(weight, (0, 0, 0, -outputs % 128)), 128).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    flat, rounded = (
        each.flatten(-2).flatten(-3, -2)[..., :outputs, :inputs] for each in (codes, codes.float() * scales)
    )
    return {"": flat, "_scale_inv": scales[..., 0, :, 0]}, rounded


def _int4(weight: Tensor) -> _Rounded:
    groups, inputs = _groups(weight, 128), weight.shape[1]
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
    values = (groups / scales).round().clamp(-8, 7)
    packed = _packed((values + 8).byte().flatten(1)[:, :inputs]).view(torch.int32)
    tensors = {"_packed": packed, "_scale": scales[..., 0], "_shape": torch.tensor(weight.shape)}
    return tensors, (values * scales).flatten(1)[:, :inputs]


def _mxfp4(weight: Tensor) -> _Rounded:
    groups = _groups(weight, 32)
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes, rounded = _fp4(groups, exponents.exp2())
    return {"_blocks": _packed(codes), "_scales": (exponents[..., 0] + 127).byte()}, rounded


def _nvfp4(weight: Tensor) -> _Rounded:
    groups, overall = _groups(weight, 16), 448 * 6 / weight.abs().max()
    scales = (groups.abs().amax(-1, keepdim=True) / 6 * overall).to(torch.float8_e4m3fn)
    codes, rounded = _fp4(groups, scales.float() / overall)
    return {"_packed": _packed(codes).flatten(1), "_scale": scales[..., 0], "_global_scale": overall[None]}, rounded


def _fp4(groups: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    magnitudes = groups.new_tensor(_E2M1)
    codes = torch.bucketize(
        (groups / scales).abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2, out_int32=True
    )
    return codes.byte() + 8 * (groups < 0).byte(), (magnitudes[codes].copysign(groups) * scales).flatten(-2)


def _groups(weight: Tensor, size: int) -> Tensor:
    return torch.unflatten(F.pad(weight, (0, -weight.shape[-1] % size)), -1, (-1, size))


def _packed(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


_ROUNDERS: dict[str, Callable[[Tensor], _Rounded]] = {"fp8": _fp8, "int4": _int4, "mxfp4": _mxfp4, "nvfp4": _nvfp4}
