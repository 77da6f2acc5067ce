"""The MLP's gate and up GEMM fused with its activation (SwiGLU or GeGLU), so the gates never go through memory.

The kernel is persistent, and works through wide tiles in waves. A mostly empty last wave would take as long as a full
one, so its columns are split into narrow tiles instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from scaffolding.workers.engine.runner.cuda.kernels.elementwise import activation
from scaffolding.workers.engine.runner.cuda.kernels.pdl import hopper_sm_count, pdl_options, pdl_wait


class _Tile(NamedTuple):
    tokens: int
    columns: int
    block_k: int  # input features in each iteration of the inner loop
    stages: int


_WIDE, _NARROW = _Tile(128, 128, 64, 4), _Tile(128, 32, 128, 4)
_NARROW_TIME = 0.35  # the time of a wave of narrow tiles, where a wave of wide ones takes 1
_SAVED_INPUTS = 450  # a separate activation kernel costs about as much as this many more input features


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether this beats cuBLAS and a separate activation kernel. Its tiles are tuned for 16-bit types on Hopper."""
    inner, hidden, programs = len(weight) // 2, weight.shape[1], hopper_sm_count(x.device)
    if not programs or x.itemsize != 2 or inner % 8 or hidden % 8:  # TMA needs rows that are multiples of 16 bytes
        return False
    ideal = len(x) * inner / (_WIDE.tokens * _WIDE.columns * programs)
    return _plan(len(x), inner, programs)[0] * hidden <= ideal * (hidden + _SAVED_INPUTS)


def fused_swiglu(x: Tensor, weight: Tensor, gelu: bool) -> Tensor:
    """From `x` [T, E] and `weight` [2 I, E], whose gate rows come before its up rows, to [T, I]."""
    inner, hidden, programs = len(weight) // 2, weight.shape[1], hopper_sm_count(x.device) or 8
    out, halves, describe = x.new_empty(len(x), inner), weight.view(2, inner, hidden), TensorDescriptor.from_tensor
    descriptors = [
        each
        for tokens, columns, block_k, _ in (_WIDE, _NARROW)
        for each in (
            describe(x, [tokens, block_k]),
            describe(halves, [2, columns, block_k]),
            describe(out, [tokens, columns]),
        )
    ]
    _gated_product[(programs,)](
        *descriptors, len(x), _plan(len(x), inner, programs)[1], gelu, hidden, inner, _WIDE.stages, _NARROW.stages,
        num_warps=8, num_stages=_WIDE.stages, **pdl_options(x.device),
    )  # fmt: skip
    return out


def _plan(tokens: int, inner: int, programs: int) -> tuple[float, int]:
    """The estimated time in waves, and the number of columns that the wide tiles cover."""

    def waves(tile: _Tile, columns: int) -> int:
        return int(triton.cdiv(triton.cdiv(tokens, tile.tokens) * triton.cdiv(columns, tile.columns), programs))

    most = waves(_WIDE, inner)
    edge = (most - 1) * programs // triton.cdiv(tokens, _WIDE.tokens) * _WIDE.columns
    return min((most, inner), (most - 1 + _NARROW_TIME * waves(_NARROW, inner - edge), edge))


@triton.jit(do_not_specialize=["tokens", "edge"])
def _gated_product(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, narrow_x: tl.tensor, narrow_weight: tl.tensor,
    narrow_out: tl.tensor, tokens: int, edge: int, GELU: tl.constexpr, E: tl.constexpr, INNER: tl.constexpr,
    STAGES: tl.constexpr, NARROW_STAGES: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(USE_PDL)
    _columns(x, weight, out, tokens, 0, edge, GELU, E, STAGES, True)
    _columns(narrow_x, narrow_weight, narrow_out, tokens, edge, INNER, GELU, E, NARROW_STAGES, False)


@triton.jit
def _columns(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: int, start: int, stop: int,
    GELU: tl.constexpr, E: tl.constexpr, STAGES: tl.constexpr, MANY: tl.constexpr,
) -> None:  # fmt: skip
    """Compute output columns `start` to `stop`. With MANY, loads are pipelined across tiles.

    No masks are needed, since a descriptor reads zeros past a tensor's edges and writes nothing there.
    """
    M: tl.constexpr = out.block_shape[0]
    N: tl.constexpr = out.block_shape[1]
    BLOCK_K: tl.constexpr = x.block_shape[1]
    rows = tl.cdiv(tokens, M)
    tiles = rows * tl.cdiv(stop - start, N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=MANY, num_stages=STAGES):
        token, column = tile % rows * M, start + tile // rows * N
        both = tl.zeros([M, 2 * N], tl.float32)
        for at in tl.range(0, E, BLOCK_K, num_stages=STAGES):
            both = tl.dot(x.load([token, at]), weight.load([0, column, at]).reshape(2 * N, BLOCK_K).T, both)
        gate, up = both.reshape(M, 2, N).permute(0, 2, 1).split()
        out.store([token, column], (activation(gate, GELU) * up).to(out.dtype))
