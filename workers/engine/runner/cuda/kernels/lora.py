"""`FusedLoRALinear`: multi-LoRA at the cost of one extra kernel for each linear layer.

Every adapter's `lora_a` is appended to the base weight as further rows, so the base GEMM also does the shrink step. The
expand kernel then keeps each token's own ranks, multiplies them by `lora_b`, and adds the base output. A
quantized base weight cannot take such rows, so there the shrink step is a GEMM of its own.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.lora.layer import PADDING_RANK, LoRALinear
from scaffolding.workers.engine.models.linear import Linear, LinearMethods
from scaffolding.workers.engine.models.quantization.weight import Weight
from scaffolding.workers.engine.runner.cuda.kernels.linear import CublasLinear
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_options, pdl_wait

_PADDING_RANK = tl.constexpr(PADDING_RANK)
_ALIGNMENT = 16  # the widened GEMM's output width is padded to a multiple of this


class FusedLoRALinear(LoRALinear):
    _base_and_shrink: Linear  # gives partial sums of the base outputs, padding, and the ranks

    def _init_weights(self, parts: list[Weight], bias: Tensor | None, methods: LinearMethods) -> Tensor:
        outputs, ranks = len(self.lora_b), self.owners.numel()
        added = self.lora_b.new_zeros(ranks + -outputs % _ALIGNMENT, parts[0].shape[1])
        plain = [part for part in parts if isinstance(part, Tensor)]
        if len(plain) < len(parts):
            base = methods.fuse(parts, bias)
            self._base_and_shrink = lambda x: torch.cat([base(x), F.linear(x, added)], 1)[None]
            return added[-ranks:]
        weight = torch.cat([*plain, added])
        self._base_and_shrink = CublasLinear(weight, None if bias is None else F.pad(bias, (0, len(added)))).split_k
        return weight[-ranks:]

    def __call__(self, x: Tensor) -> Tensor:
        wide, out = self._base_and_shrink(x), x.new_empty(len(x), len(self.lora_b))
        assert len(x) <= len(self._mapping.adapters)
        rows, columns = (16, 64) if len(x) <= 32 else (64, 128)
        ranks = self.owners.shape[1]
        block_k = min(256 // x.itemsize, triton.next_power_of_2(ranks))
        _expand[(sum(triton.cdiv(size, columns) for size in self.sizes), triton.cdiv(len(x), rows))](
            wide, self.lora_b, self.owners, self._mapping.adapters, out, len(x),
            tuple(self.sizes), len(self.lora_b), len(wide), wide.shape[2], len(self.sizes), ranks,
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
    SIZES: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
    P: tl.constexpr, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program computes M tokens by N outputs, all within one of the layer's P fused projections.

    SIZES has the width of each.
    """
    start, stop, part = tl.program_id(0) * N, tl.full([], SIZES[0], tl.int32), tl.full([], 0, tl.int32)
    for later in tl.static_range(1, P):
        # Each projection starts a new block, so a program that is past one steps back over its last block's padding.
        past = (start >= stop).to(tl.int32)
        start -= past * (-SIZES[later - 1] % N)
        stop += past * SIZES[later]
        part += past
    column = start + tl.arange(0, N)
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
