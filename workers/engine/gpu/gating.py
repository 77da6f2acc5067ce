"""An MLP's first product and its activation as one kernel, so that the gates never go through memory."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from scaffolding.workers.engine.gpu.fused import activation
from scaffolding.workers.engine.gpu.launch import follow, overlapped

_M, _N, _DEPTH = 128, 128, 64  # a tile's tokens, its outputs, and the inputs that it takes at a time
_LEAST_TOKENS = 1024  # with fewer, cuBLAS gains more by fitting its tiles to the problem


def pays(x: Tensor, weight: Tensor) -> bool:
    """The tiles are tuned for Hopper, and for 16 bits. The copy engine needs rows of whole 16 bytes."""
    inner, hidden = len(weight) // 2, weight.shape[1]
    suits = _hopper_programs(x.device) > 0 and x.itemsize == 2 and inner % 8 == hidden % 8 == 0
    return suits and len(x) >= _LEAST_TOKENS


def gated_product(x: Tensor, weight: Tensor, gelu: bool) -> Tensor:
    """From [T, E] and the gates' rows above the others' [2 I, E], to [T, I]."""
    inner, hidden = len(weight) // 2, weight.shape[1]
    out, blocks = x.new_empty(len(x), inner), TensorDescriptor.from_tensor
    _gated_product[(_hopper_programs(x.device) or 2,)](
        blocks(x, [_M, _DEPTH]), blocks(weight.view(2, inner, hidden), [2, _N, _DEPTH]), blocks(out, [_M, _N]),
        triton.cdiv(len(x), _M), gelu, hidden, inner, _M, _N, _DEPTH,
        num_warps=8, num_stages=4, **overlapped(x.device),
    )  # fmt: skip
    return out


@cache
def _hopper_programs(device: torch.device) -> int:
    """One for each multiprocessor, whose shared memory it fills. Other devices have none."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return gpu.multi_processor_count if gpu and gpu.major == 9 else 0


@triton.jit(do_not_specialize=["rows"])
def _gated_product(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: int, GELU: tl.constexpr, E: tl.constexpr, INNER: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Descriptors read zeros past a tensor's edges, and write nothing there."""
    follow(EARLY)
    for tile in tl.range(tl.program_id(0), rows * tl.cdiv(INNER, N), tl.num_programs(0), flatten=True):
        token, column = tile % rows * M, tile // rows * N
        both = tl.zeros([M, 2 * N], tl.float32)
        for at in range(0, E, DEPTH):
            both = tl.dot(x.load([token, at]), weight.load([0, column, at]).reshape(2 * N, DEPTH).T, both)
        gate, up = both.reshape(M, 2, N).permute(0, 2, 1).split()
        out.store([token, column], (activation(gate, GELU) * up).to(out.dtype))
