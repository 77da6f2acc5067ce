"""Fused MoE: a routing kernel and two grouped GEMMs. The host never reads the routing, so a CUDA graph can hold it.

A pick is a token-expert pair: the k-th of a token's K experts has the number token * K + k. Routing appends each pick
to its expert's list. A GEMM is launched with as many tiles as any routing could need, and each tile finds its expert
from the lengths of the lists. A pick's result does not depend on its place in a list, so the order of the atomic
appends does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.models.interface import Experts
from scaffolding.workers.engine.runner.cuda.kernels.elementwise import activation
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_options, pdl_wait
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT

_SCRATCH_SLOT = tl.constexpr(SCRATCH_SLOT)


def fused_moe(config: ModelConfig, experts: Experts, x: Tensor, slots: Tensor) -> Tensor:
    """`Ops.fused_moe`. Padding tokens, which have the scratch slot, pick no expert, so they cause no weight reads."""
    assert config.moe is not None
    tokens, count, active, pdl = len(x), config.moe.num_experts, config.moe.top_k, pdl_options(x.device)
    picks, lanes = tokens * active, triton.next_power_of_2(count)
    lengths = torch.zeros(count, dtype=torch.int32, device=x.device)
    lists = torch.empty((count, tokens), dtype=torch.int32, device=x.device)
    weights = torch.empty(picks, dtype=torch.float32, device=x.device)
    _route[(tokens,)](
        experts.router(x), slots, lengths, lists, weights, tokens,
        count, lanes, active, config.moe.norm_topk_prob, num_warps=1, **pdl,
    )  # fmt: skip

    def product(inputs: Tensor, matrices: Tensor, outputs: int, *, gated: bool) -> Tensor:
        out, launch = x.new_empty(picks, outputs), _launch(picks / count, x, gated)
        tiles = (picks + min(picks, count) * (launch["M"] - 1)) // launch["M"]
        _product[(triton.cdiv(outputs, launch["N"]), tiles)](
            inputs, matrices, out, lengths, lists, tokens,
            count, lanes, active, inputs.shape[1], outputs, gated, config.gelu, **launch, **pdl,
        )  # fmt: skip
        return out

    inner = product(x, experts.gate_up, config.moe.intermediate_size, gated=True)
    by_pick, out = product(inner, experts.down, config.hidden_size, gated=False), torch.empty_like(x)
    _add_up[(tokens, triton.cdiv(config.hidden_size, 512))](
        by_pick, weights, out, active, config.hidden_size, 512, **pdl
    )
    return out


def _launch(picks_each: float, x: Tensor, gated: bool) -> dict[str, int]:
    """The tile sizes.

    With few picks per expert a GEMM is bound by reading weights, which many small programs do best.
    """
    block_k = 256 // x.itemsize
    if picks_each <= 8:
        return {"M": 16, "N": 32 if gated else 64, "BLOCK_K": block_k, "num_warps": 4, "num_stages": 4}
    return {"M": 64, "N": 64 if gated else 128, "BLOCK_K": block_k // 2, "num_warps": 4, "num_stages": 4}


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, slots: tl.tensor, lengths: tl.tensor, lists: tl.tensor, weights: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, K: tl.constexpr, NORMALIZED: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(USE_PDL)
    token, expert = tl.program_id(0), tl.arange(0, LANES)
    if tl.load(slots + token) != _SCRATCH_SLOT:
        scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, other=float("-inf")).to(tl.float32)
        shares = tl.exp(scores - tl.max(scores))
        # Even with NaN scores, a token picks K valid experts, which keeps every index in range.
        left = tl.where(expert < EXPERTS, tl.where(shares >= 0, shares, 0.0), -1.0)
        place = tl.full([LANES], -1, tl.int32)  # each expert's rank among the token's picks, or -1
        for k in tl.static_range(K):
            best = expert == tl.argmax(left, 0)
            place, left = tl.where(best, k, place), tl.where(best, -1.0, left)
        picked, pick = place >= 0, token * K + place
        tl.store(weights + pick, shares / tl.sum(tl.where(picked, shares, 0.0) if NORMALIZED else shares), picked)
        tl.store(lists + expert * tokens + tl.atomic_add(lengths + expert, 1, picked, sem="relaxed"), pick, picked)


@triton.jit(do_not_specialize=["tokens"])
def _product(
    inputs: tl.tensor, matrices: tl.tensor, out: tl.tensor, lengths: tl.tensor, lists: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, LANES: tl.constexpr, K: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GATED: tl.constexpr, GELU: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grouped GEMM. A program computes M picks of one expert by N outputs.

    With GATED it is the gate and up projection with the activation, and has an input row for each token. Otherwise it
    is the down projection, and has one for each pick.
    """
    pdl_wait(USE_PDL)
    lane, tile = tl.arange(0, LANES), tl.program_id(1)
    tiles = tl.cdiv(tl.load(lengths + lane, lane < EXPERTS, other=0), M)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * M + tl.arange(0, M)
        live = place < tl.load(lengths + expert)
        pick = tl.load(lists + expert * tokens + place, live, other=0)
        column, i = tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, BLOCK_K)
        rows = inputs + (pick // K if GATED else pick).to(tl.int64)[:, None] * INPUTS + i[None, :]
        first_column = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
        columns = matrices + (first_column + tl.minimum(column, OUTPUTS - 1))[None, :] * INPUTS + i[:, None]
        result, up = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
        for at in range(0, INPUTS, BLOCK_K):
            inside = at + i < INPUTS
            x = tl.load(rows + at, live[:, None] & inside[None, :], other=0.0)
            result = tl.dot(x, tl.load(columns + at, inside[:, None], other=0.0), result, input_precision="ieee")
            if GATED:
                matrix = tl.load(columns + OUTPUTS * INPUTS + at, inside[:, None], other=0.0)
                up = tl.dot(x, matrix, up, input_precision="ieee")
        if GATED:
            result = activation(result, GELU) * up
        target = out + pick.to(tl.int64)[:, None] * OUTPUTS + column[None, :]
        tl.store(target, result, live[:, None] & (column < OUTPUTS)[None, :])


@triton.jit
def _add_up(
    by_pick: tl.tensor, weights: tl.tensor, out: tl.tensor,
    K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(USE_PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(K):
        pick = token * K + k
        total += tl.load(weights + pick) * tl.load(by_pick + pick * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
