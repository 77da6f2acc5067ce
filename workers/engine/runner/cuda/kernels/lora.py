"""`FusedLoRALinear`: multi-LoRA at the cost of one extra kernel for each linear layer.

Every adapter's `lora_a` is appended to the base weight as further rows, so the base GEMM also does the shrink step. The
expand kernel then keeps each token's own ranks, multiplies them by `lora_b`, and adds the base output.
"""

from itertools import accumulate

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.lora.layer import PADDING_RANK, LoRALinear
from scaffolding.workers.engine.models.linear import LinearMethod
from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_options, pdl_wait

_PADDING_RANK = tl.constexpr(PADDING_RANK)
_ALIGNMENT = 16  # the widened GEMM's output width is padded to a multiple of this


class FusedLoRALinear(LoRALinear):
    def _init_weights(self, parts: list[Tensor], bias: Tensor | None, linear_method: LinearMethod) -> Tensor:
        outputs, ranks = len(self.lora_b), self.owners.numel()
        added = ranks + -outputs % _ALIGNMENT
        weight = torch.cat([*parts, parts[0].new_zeros(added, parts[0].shape[1])])
        self._widened = CublasLinear(weight, None if bias is None else F.pad(bias, (0, added)))
        return weight[-ranks:]

    def __call__(self, x: Tensor) -> Tensor:
        wide, out = self._widened.split_k(x), x.new_empty(len(x), len(self.lora_b))
        assert len(x) <= len(self._mapping.adapters)
        rows, columns = (16, 64) if len(x) <= 32 else (64, 128)
        ranks = self.owners.shape[1]
        block_k = min(256 // x.itemsize, triton.next_power_of_2(ranks))
        # The output columns at which the second and third of the fused projections start.
        _, second, third, *_ = accumulate([*self.sizes, 0], initial=0)
        _expand[(sum(triton.cdiv(size, columns) for size in self.sizes), triton.cdiv(len(x), rows))](
            wide, self.lora_b, self.owners, self._mapping.adapters, out, len(x),
            second, third, len(self.lora_b), len(wide), wide.shape[2], len(self.sizes), ranks,
            rows, columns, block_k, num_stages=2, **pdl_options(x.device),
        )  # fmt: skip
        return out


@triton.jit
def _summed(at: tl.tensor, wanted: tl.tensor, stride: int, SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(at, wanted, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(at + split * stride, wanted, other=0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    wide: tl.tensor, lora_b: tl.tensor, owners: tl.tensor, adapters: tl.tensor, out: tl.tensor, tokens: int,
    SECOND: tl.constexpr, THIRD: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
    P: tl.constexpr, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes M tokens by N outputs, all within one of the layer's P fused projections (at most three)."""
    block, FIRSTS, SECONDS = tl.program_id(0), tl.cdiv(SECOND, N), tl.cdiv(THIRD - SECOND, N)
    past_first, past_second = (block >= FIRSTS).to(tl.int32), (block >= FIRSTS + SECONDS).to(tl.int32)
    start = block * N + past_first * (SECOND - FIRSTS * N) + past_second * (THIRD - SECOND - SECONDS * N)
    stop = SECOND + past_first * (THIRD - SECOND) + past_second * (OUTPUTS - THIRD)
    part, column = past_first + past_second, start + tl.arange(0, N)
    token = tl.program_id(1).to(tl.int64) * M + tl.arange(0, M)[:, None]
    live, inside = token < tokens, (column < stop)[None, :]
    pdl_wait(USE_PDL)
    adapter = tl.load(adapters + token, live, other=-1)
    total = _summed(wide + token * WIDTH + column[None, :], live & inside, tokens * WIDTH, SPLITS)
    for at in range(0, K, BLOCK_K):
        rank = at + tl.arange(0, BLOCK_K)
        owner = tl.load(owners + part * K + rank, rank < K, other=_PADDING_RANK)
        ranks = wide + token * WIDTH + WIDTH - (P - part) * K + rank[None, :]
        inner = _summed(ranks, live & (rank < K)[None, :], tokens * WIDTH, SPLITS)
        matrix = tl.load(lora_b + column[None, :] * K + rank[:, None], inside & (rank < K)[:, None], other=0.0)
        total = tl.dot(
            tl.where(owner[None, :] == adapter, inner, 0.0).to(matrix.dtype), matrix, total, input_precision="ieee"
        )
    tl.store(out + token * OUTPUTS + column[None, :], total, live & inside)
