"""Small memory-bound kernels: RMSNorm, the gated activation, and updates of the slot table. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_options, pdl_wait
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.scheduler.batch import ON_DEVICE

_ON_DEVICE = tl.constexpr(ON_DEVICE)


def prepare_inputs(kv_cache: KVCache, tokens: Tensor, rows: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
    """`KVCache.prepare_inputs` as one kernel, where torch launches eight."""
    out, block = torch.empty_like(tokens), 256
    _prepare_inputs[(triton.cdiv(len(tokens), block),)](
        tokens, rows, positions, slots, kv_cache.last_tokens, kv_cache.table, kv_cache.slot_tokens, out,
        len(tokens), kv_cache.table.shape[1], block,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _prepare_inputs(
    tokens: tl.tensor, rows: tl.tensor, positions: tl.tensor, slots: tl.tensor, last_tokens: tl.tensor,
    table: tl.tensor, slot_tokens: tl.tensor, out: tl.tensor, count: int, CONTEXT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # Lanes past the end repeat the last token, so no mask is needed.
    at = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1)
    token, row, slot = tl.load(tokens + at), tl.load(rows + at).to(tl.int64), tl.load(slots + at)
    token = tl.where(token == _ON_DEVICE, tl.load(last_tokens + row), token)
    tl.store(table + row * CONTEXT + tl.load(positions + at), slot)
    tl.store(slot_tokens + slot, token)
    tl.store(out + at, token)


def add_rms_norm(residual: Tensor, update: Tensor | None, norm_weight: Tensor, eps: float) -> Tensor:
    """`Ops.add_rms_norm`. `update` may be a stack of split-K partial sums, which the kernel adds up."""
    tokens, width = residual.shape
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    warps = min(16, max(1, block // 256))
    splits = 0 if update is None else update.numel() // residual.numel()
    _add_rms_norm[(tokens,)](
        residual, update, norm_weight, out, eps, splits, width, block, num_warps=warps, **pdl_options(out.device)
    )
    return out


@triton.jit
def _add_rms_norm(
    residual: tl.tensor, update: tl.tensor, norm_weight: tl.tensor, out: tl.tensor, eps: float,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(USE_PDL)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0) * WIDTH + column
    x = tl.load(residual + at, inside, other=0.0)
    scale = tl.load(norm_weight + column, inside).to(tl.float32)
    if SPLITS > 0:
        total = x.to(tl.float32)
        for split in tl.static_range(SPLITS):
            total += tl.load(update + split * tl.num_programs(0) * WIDTH + at, inside, other=0.0).to(tl.float32)
        x = total.to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * scale, inside)


def act_and_mul(gate_up: Tensor, gelu: bool, dtype: torch.dtype) -> Tensor:
    """`Ops.act_and_mul`, of a stack of split-K partial sums [splits, T, 2 I]."""
    splits, tokens, width = len(gate_up), gate_up.shape[1], gate_up.shape[2] // 2
    out, block = gate_up.new_empty((tokens, width), dtype=dtype), 1024
    grid = tokens, triton.cdiv(width, block)
    _act_and_mul[grid](gate_up, out, gelu, splits, width, block, **pdl_options(out.device))
    return out


@triton.jit
def activation(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """SiLU, or the tanh approximation of GELU, which can also be written as x times a sigmoid."""
    return x * tl.sigmoid(x * (1.59576912 + 0.07135482 * x * x) if GELU else x)


@triton.jit
def _act_and_mul(
    gate_up: tl.tensor,
    out: tl.tensor,
    GELU: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate, up = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        at = gate_up + (split * tl.num_programs(0) + token) * 2 * WIDTH + column
        gate += tl.load(at, inside).to(tl.float32)
        up += tl.load(at + WIDTH, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, activation(gate, GELU) * up, inside)


def fill_rows(table: Tensor, packed: Tensor, rows: int) -> None:
    """Fill rows of the slot table.

    `packed` starts with (row, start, length) for each, where `start` indexes `packed`.
    """
    _fill_rows[(rows,)](table, packed, table.shape[1], 1024)


@triton.jit
def _fill_rows(table: tl.tensor, packed: tl.tensor, CONTEXT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    header = packed + 3 * tl.program_id(0)
    row, start, length = tl.load(header).to(tl.int64), tl.load(header + 1), tl.load(header + 2)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(table + row * CONTEXT + at, tl.load(packed + start + at, at < length), at < length)
