"""Linear layers: the types that models are built from, and the default implementation on torch's libraries."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.models.quantization.weight import QuantizedWeight, Weight, can_concat, concat_weights

Linear: TypeAlias = Callable[[Tensor], Tensor]
# A runner's way to make a `Linear` from a weight [outputs, inputs] and a bias. It may repack the weight.
LinearMethod: TypeAlias = Callable[[Tensor, Tensor | None], Linear]
QuantizedMethod: TypeAlias = Callable[[QuantizedWeight, Tensor | None], Linear]
# Makes one fused `Linear` for several projections of the same input, from their weights by module name and their
# concatenated bias. The names let `LoRAManager.make_linear` attach adapters.
LinearFactory: TypeAlias = Callable[[Mapping[str, Weight], Tensor | None], Linear]


def split_k(product: Linear) -> Linear:
    """The split-K form of a layer, if it has one. It returns partial sums, which only `Ops.add_rms_norm` can take."""
    return getattr(product, "split_k", product)


@dataclass(frozen=True)
class LinearMethods:
    """A runner's ways to make a `Linear`. One that has no `quantized` method is given only plain tensors."""

    plain: LinearMethod
    quantized: QuantizedMethod | None = None

    def fuse(self, parts: Sequence[Weight], bias: Tensor | None) -> Linear:
        """One layer whose outputs are those of `parts` side by side. Neighbours of one format share a product."""
        starts = [index for index, part in enumerate(parts) if index == 0 or not can_concat(parts[index - 1], part)]
        weights = [concat_weights(parts[start:stop]) for start, stop in pairwise([*starts, len(parts)])]
        biases = [None] * len(weights) if bias is None else bias.split([len(weight) for weight in weights])
        layers = [self._single(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        return layers[0] if len(layers) == 1 else lambda x: torch.cat([layer(x) for layer in layers], 1)

    def _single(self, weight: Weight, bias: Tensor | None) -> Linear:
        if isinstance(weight, Tensor):
            return self.plain(weight, bias)
        assert self.quantized is not None
        return self.quantized(weight, bias)


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """The default `LinearMethod`.

    On a CPU it prepacks the weight, which the library would otherwise do at every call.
    """
    if weight.device.type == "cpu":
        if weight.dtype == torch.float32 and _works(_fbgemm_fp16, weight.dtype) and _fits_half(weight):
            return _fbgemm_fp16(weight, bias)
        if _works(_mkldnn_packed, weight.dtype):
            return _mkldnn_packed(weight, bias)
    return lambda x: F.linear(x, weight, bias)


def _fbgemm_fp16(weight: Tensor, bias: Tensor | None) -> Linear:
    """FBGEMM computes in float32 from float16 weights. That halves the memory traffic, which bounds a small batch."""
    with warnings.catch_warnings(action="ignore"):  # these operators are deprecated; `_works` detects their removal
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: product(x, packed)


def _fits_half(weight: Tensor) -> bool:
    """Whether float16 holds the weight. That is true of 16-bit checkpoints, except for the last bits of tiny values."""
    return bool((weight.half() - weight).abs().max() <= 2**-25)


def _mkldnn_packed(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


@cache
def _works(pack: LinearMethod, dtype: torch.dtype) -> bool:
    """Whether a method's operators exist and compute correctly. They are private to torch, and may change."""
    weight = (torch.arange(32 * 48).reshape(32, 48) % 5).to(dtype)
    x = torch.eye(3, 48, dtype=dtype)
    try:
        return torch.equal(pack(weight, weight[:, 0].clone())(x), F.linear(x, weight, weight[:, 0]))
    except (AttributeError, RuntimeError, TypeError):
        return False
