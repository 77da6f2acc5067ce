"""Adapters for one more kernel in each product.

Their down projections are further rows of the base weight, so the product that runs anyway computes them all. The
kernel keeps each token's own ranks, projects them up, and adds the base model's output.
"""

from itertools import accumulate

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.lora.layer import NOBODY, LoRALinear
from scaffolding.workers.engine.models.linear import LinearMethod
from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
from scaffolding.workers.engine.runner.cuda.kernels.pdl import follow, overlapped

_NOBODY = tl.constexpr(NOBODY)
_ALIGNMENT = 16  # of the widened product's rows, in elements


class FusedLoRALinear(LoRALinear):
    def _lay_out(self, parts: list[Tensor], bias: Tensor | None, pack: LinearMethod) -> Tensor:
        outputs, ranks = len(self.up), self.owners.numel()
        added = ranks + -outputs % _ALIGNMENT
        weight = torch.cat([*parts, parts[0].new_zeros(added, parts[0].shape[1])])
        self._widened = CublasLinear(weight, None if bias is None else F.pad(bias, (0, added)))
        return weight[-ranks:]

    def __call__(self, x: Tensor) -> Tensor:
        wide, out = self._widened.split_k(x), x.new_empty(len(x), len(self.up))
        assert len(x) <= len(self._choice.adapters)
        rows, columns = (16, 64) if len(x) <= 32 else (64, 128)
        ranks = self.owners.shape[1]
        depth = min(256 // x.itemsize, triton.next_power_of_2(ranks))
        _, second, third, *_ = accumulate([*self.sizes, 0], initial=0)  # where those parts start
        _expand[(sum(triton.cdiv(size, columns) for size in self.sizes), triton.cdiv(len(x), rows))](
            wide, self.up, self.owners, self._choice.adapters, out, len(x),
            second, third, len(self.up), len(wide), wide.shape[2], len(self.sizes), ranks,
            rows, columns, depth, num_stages=2, **overlapped(x.device),
        )  # fmt: skip
        return out


@triton.jit
def _summed(at: tl.tensor, wanted: tl.tensor, stride: int, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.load(at, wanted, other=0.0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(at + term * stride, wanted, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    wide: tl.tensor, up: tl.tensor, owners: tl.tensor, adapters: tl.tensor, out: tl.tensor, tokens: int,
    SECOND: tl.constexpr, THIRD: tl.constexpr, OUTPUTS: tl.constexpr, TERMS: tl.constexpr, WIDTH: tl.constexpr,
    P: tl.constexpr, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """M tokens by N outputs, which all belong to one of at most three parts."""
    block, FIRSTS, SECONDS = tl.program_id(0), tl.cdiv(SECOND, N), tl.cdiv(THIRD - SECOND, N)
    past_first, past_second = (block >= FIRSTS).to(tl.int32), (block >= FIRSTS + SECONDS).to(tl.int32)
    start = block * N + past_first * (SECOND - FIRSTS * N) + past_second * (THIRD - SECOND - SECONDS * N)
    stop = SECOND + past_first * (THIRD - SECOND) + past_second * (OUTPUTS - THIRD)
    part, column = past_first + past_second, start + tl.arange(0, N)
    token = tl.program_id(1).to(tl.int64) * M + tl.arange(0, M)[:, None]
    live, inside = token < tokens, (column < stop)[None, :]
    follow(EARLY)
    adapter = tl.load(adapters + token, live, other=-1)
    total = _summed(wide + token * WIDTH + column[None, :], live & inside, tokens * WIDTH, TERMS)
    for at in range(0, K, DEPTH):
        rank = at + tl.arange(0, DEPTH)
        owner = tl.load(owners + part * K + rank, rank < K, other=_NOBODY)
        ranks = wide + token * WIDTH + WIDTH - (P - part) * K + rank[None, :]
        inner = _summed(ranks, live & (rank < K)[None, :], tokens * WIDTH, TERMS)
        matrix = tl.load(up + column[None, :] * K + rank[:, None], inside & (rank < K)[:, None], other=0.0)
        total = tl.dot(
            tl.where(owner[None, :] == adapter, inner, 0.0).to(matrix.dtype), matrix, total, input_precision="ieee"
        )
    tl.store(out + token * OUTPUTS + column[None, :], total, live & inside)
