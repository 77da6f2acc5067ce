"""Matrix products with a fixed weight."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

Linear: TypeAlias = Callable[[Tensor], Tensor]
LinearMethod: TypeAlias = Callable[[Tensor, Tensor | None], Linear]  # from a weight and a bias
# Several projections of one input as a single product, from their weights by module name, and their joined biases.
LinearFactory: TypeAlias = Callable[[dict[str, Tensor], Tensor | None], Linear]


def split_k(product: Linear) -> Linear:
    """For a product that only ever goes to `Ops.add_norm` as its update, and so may leave it some of the adding."""
    return getattr(product, "split_k", product)


def joined(weights: Iterable[Tensor]) -> Tensor:
    """A single one is not copied, since a head may share it with the embedding."""
    first, *others = weights
    return torch.cat([first, *others]) if others else first


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """On a CPU, a weight that is laid out once for the matrix library is faster than one it reorders at each call."""
    if weight.device.type == "cpu":
        if weight.dtype == torch.float32 and _works(_half_width, weight.dtype) and _fits_half(weight):
            return _half_width(weight, bias)
        if _works(_packed, weight.dtype):
            return _packed(weight, bias)
    return lambda x: F.linear(x, weight, bias)


def _half_width(weight: Tensor, bias: Tensor | None) -> Linear:
    """FBGEMM computes in float32 from float16 weights. A small batch is bound by reading them, so this halves it."""
    with warnings.catch_warnings(action="ignore"):  # torch means to retire these operators; `_works` will notice
        packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
    product = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: product(x, packed)


def _fits_half(weight: Tensor) -> bool:
    """True of 16-bit checkpoints, but for the last bits of weights that are nearly zero."""
    return bool((weight.half() - weight).abs().max() <= 2**-25)


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


@cache
def _works(pack: LinearMethod, dtype: torch.dtype) -> bool:
    """The operators are private to torch, so use them only where they exist and give the right product."""
    weight = (torch.arange(32 * 48).reshape(32, 48) % 5).to(dtype)
    x = torch.eye(3, 48, dtype=dtype)
    try:
        return torch.equal(pack(weight, weight[:, 0].clone())(x), F.linear(x, weight, weight[:, 0]))
    except (AttributeError, RuntimeError, TypeError):
        return False
