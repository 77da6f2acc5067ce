"""An MLP's first product and its activation as one kernel, so that the gates never go through memory.

The GPU works through wide tiles in waves. A last wave that is mostly empty would take as long as a full one, so its
columns are cut into narrow tiles instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from scaffolding.workers.engine.runner.cuda.kernels.elementwise import activation
from scaffolding.workers.engine.runner.cuda.kernels.pdl import follow, hopper_programs, overlapped


class _Tile(NamedTuple):
    tokens: int
    columns: int
    depth: int  # inputs that it takes at a time
    stages: int


_WIDE, _NARROW = _Tile(128, 128, 64, 4), _Tile(128, 32, 128, 4)
_NARROW_TIME = 0.35  # of a wave, where a wave of wide tiles takes 1
_SAVED_INPUTS = 450  # a separate activation costs about as much as a product with this many more inputs


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether it saves more than cuBLAS does by fitting its tiles to the problem. Ours are for 16 bits on Hopper."""
    inner, hidden, programs = len(weight) // 2, weight.shape[1], hopper_programs(x.device)
    if not programs or x.itemsize != 2 or inner % 8 or hidden % 8:  # the copy engine needs rows of whole 16 bytes
        return False
    ideal = len(x) * inner / (_WIDE.tokens * _WIDE.columns * programs)
    return _plan(len(x), inner, programs)[0] * hidden <= ideal * (hidden + _SAVED_INPUTS)


def gated_product(x: Tensor, weight: Tensor, gelu: bool) -> Tensor:
    """From [T, E] and the gates' rows above the others' [2 I, E], to [T, I]."""
    inner, hidden, programs = len(weight) // 2, weight.shape[1], hopper_programs(x.device) or 8
    out, halves, blocks = x.new_empty(len(x), inner), weight.view(2, inner, hidden), TensorDescriptor.from_tensor
    descriptors = [
        each
        for tokens, columns, depth, _ in (_WIDE, _NARROW)
        for each in (blocks(x, [tokens, depth]), blocks(halves, [2, columns, depth]), blocks(out, [tokens, columns]))
    ]
    _gated_product[(programs,)](
        *descriptors, len(x), _plan(len(x), inner, programs)[1], gelu, hidden, inner, _WIDE.stages, _NARROW.stages,
        num_warps=8, num_stages=_WIDE.stages, **overlapped(x.device),
    )  # fmt: skip
    return out


def _plan(tokens: int, inner: int, programs: int) -> tuple[float, int]:
    """The time in waves, and how many columns the wide tiles take."""

    def waves(tile: _Tile, columns: int) -> int:
        return int(triton.cdiv(triton.cdiv(tokens, tile.tokens) * triton.cdiv(columns, tile.columns), programs))

    most = waves(_WIDE, inner)
    edge = (most - 1) * programs // triton.cdiv(tokens, _WIDE.tokens) * _WIDE.columns
    return min((most, inner), (most - 1 + _NARROW_TIME * waves(_NARROW, inner - edge), edge))


@triton.jit(do_not_specialize=["tokens", "edge"])
def _gated_product(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, narrow_x: tl.tensor, narrow_weight: tl.tensor,
    narrow_out: tl.tensor, tokens: int, edge: int, GELU: tl.constexpr, E: tl.constexpr, INNER: tl.constexpr,
    STAGES: tl.constexpr, NARROW_STAGES: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    follow(EARLY)
    _columns(x, weight, out, tokens, 0, edge, GELU, E, STAGES, True)
    _columns(narrow_x, narrow_weight, narrow_out, tokens, edge, INNER, GELU, E, NARROW_STAGES, False)


@triton.jit
def _columns(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: int, start: int, stop: int,
    GELU: tl.constexpr, E: tl.constexpr, STAGES: tl.constexpr, MANY: tl.constexpr,
) -> None:  # fmt: skip
    """Descriptors read zeros past a tensor's edges, and write nothing there. MANY tiles overlap their loads."""
    M: tl.constexpr = out.block_shape[0]
    N: tl.constexpr = out.block_shape[1]
    DEPTH: tl.constexpr = x.block_shape[1]
    rows = tl.cdiv(tokens, M)
    tiles = rows * tl.cdiv(stop - start, N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=MANY, num_stages=STAGES):
        token, column = tile % rows * M, start + tile // rows * N
        both = tl.zeros([M, 2 * N], tl.float32)
        for at in tl.range(0, E, DEPTH, num_stages=STAGES):
            both = tl.dot(x.load([token, at]), weight.load([0, column, at]).reshape(2 * N, DEPTH).T, both)
        gate, up = both.reshape(M, 2, N).permute(0, 2, 1).split()
        out.store([token, column], (activation(gate, GELU) * up).to(out.dtype))
