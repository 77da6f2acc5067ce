"""Matrix products with a fixed weight."""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

Linear: TypeAlias = Callable[[Tensor], Tensor]


def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """On a CPU, oneDNN is faster with a weight that is laid out for it once than with one it reorders at each call."""
    if weight.device.type == "cpu" and _can_pack(weight.dtype):
        return _packed(weight, bias)
    return lambda x: F.linear(x, weight, bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 64)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so use them only where they exist and give the right product."""
    weight = (torch.arange(32 * 48).reshape(32, 48) % 5).to(dtype)
    x = torch.eye(3, 48, dtype=dtype)
    try:
        return torch.equal(_packed(weight, weight[:, 0].clone())(x), F.linear(x, weight, weight[:, 0]))
    except (AttributeError, RuntimeError, TypeError):
        return False
