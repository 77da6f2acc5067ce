"""One decode step of Gated DeltaNet as one kernel: the convolution, the delta rule and the gated norm.

A program serves one value head of one sequence, and reads and writes its matrix once. It applies the previous token's
update and leaves its own pending (see state_pool.py), so the write waits for no reduction. reference/gated_delta.py
has the arithmetic. There are KEY_HEADS heads of size K for queries and keys, N of size V for values, and W taps.
"""

import triton
import triton.language as tl

from scaffolding.workers.engine.models.config import L2_NORM_EPS
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_wait

L2_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def gates(
    b: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor, head: tl.tensor, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The logarithm of the decay, and beta. `b` points at the tokens' `in_proj_b`, which `in_proj_a` follows."""
    a = tl.load(b + N + head).to(tl.float32) + tl.load(dt_bias + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return -tl.load(decay_rate + head) * softplus, tl.sigmoid(tl.load(b + head).to(tl.float32))


@triton.jit
def resumed(
    stored: tl.tensor, decay: tl.tensor, key: tl.tensor, delta: tl.tensor, position: tl.tensor, pending: tl.tensor
) -> tl.tensor:
    """A part of the matrix before `position`, from what its slot holds. What is not chosen may be NaN."""
    return tl.where(position > 0, tl.where(pending != 0, stored * decay + key * delta, stored), 0.0)


@triton.jit
def decode(
    projected: tl.tensor, conv: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor, norm: tl.tensor,
    matrices: tl.tensor, keys: tl.tensor, deltas: tl.tensor, decays: tl.tensor, ring: tl.tensor,
    decodes: tl.tensor, positions: tl.tensor, scratch: tl.tensor, out: tl.tensor, eps: float,
    KEY_HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, V: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The matrix streams through ROWS rows at a time, which keeps a program small enough that several share an SM.

    Triton cannot slice registers, so the query and the key go through `scratch` [B, N, 2, K].
    """
    C: tl.constexpr = 2 * KEY_HEADS * K + N * V
    head, token = tl.program_id(0), tl.program_id(1)
    source, pending = tl.load(decodes + 3 * token).to(tl.int64), tl.load(decodes + 3 * token + 1)
    target, position = tl.load(decodes + 3 * token + 2).to(tl.int64), tl.load(positions + token)
    pdl_wait(USE_PDL)  # the loads above read only what was written before the first layer
    if target >= 0:
        k, v, r = tl.arange(0, K), tl.arange(0, V), tl.arange(0, ROWS)[:, None]
        old, new, tile = source * N + head, target * N + head, r * V + v[None, :]
        stored, old_key = tl.load(matrices + old * (K * V) + tile), tl.load(keys + old * K + r)
        old_delta, old_decay = tl.load(deltas + old * V + v[None, :]), tl.load(decays + old)

        row, key_head = projected + token * (C + N * V + 2 * N), head // (N // KEY_HEADS)
        q_at, k_at, v_at = key_head * K + k, (KEY_HEADS + key_head) * K + k, C - N * V + head * V + v
        query = _convolved(row, conv, ring + source * (W * C), position, q_at, C, W)
        key = _convolved(row, conv, ring + source * (W * C), position, k_at, C, W)
        value = _convolved(row, conv, ring + source * (W * C), position, v_at, C, W)
        z = tl.load(row + C + head * V + v).to(tl.float32)
        gain = tl.load(norm + v) * z * tl.sigmoid(z)
        g, beta = gates(row + C + N * V, decay_rate, dt_bias, head, N)
        query *= tl.rsqrt((tl.sum(query * query) + L2_EPS) * K)
        key *= tl.rsqrt(tl.sum(key * key) + L2_EPS)
        overlap, own = tl.sum(query * key), scratch + (token * N + head) * (2 * K)
        tl.store(own + k, query)
        tl.store(own + K + k, key)
        tl.debug_barrier()

        by_query, by_key = tl.zeros([ROWS, V], tl.float32), tl.zeros([ROWS, V], tl.float32)
        for first in range(0, K, ROWS):
            state = resumed(stored, old_decay, old_key, old_delta, position, pending)
            ahead = first + ROWS + r < K  # the next rows are fetched before these are stored
            stored = tl.load(matrices + old * (K * V) + (first + ROWS) * V + tile, ahead)
            old_key = tl.load(keys + old * K + first + ROWS + r, ahead)
            by_query += state * tl.load(own + first + r)
            by_key += state * tl.load(own + K + first + r)
            tl.store(matrices + new * (K * V) + first * V + tile, state)

        decay = tl.exp(g)
        delta = beta * (value - decay * tl.sum(by_key, 0))
        result = decay * tl.sum(by_query, 0) + overlap * delta
        tl.store(out + (token * N + head) * V + v, result * tl.rsqrt(tl.sum(result * result) / V + eps) * gain)
        tl.debug_barrier()  # every thread must have read the old update
        tl.store(keys + new * K + k, key)
        tl.store(deltas + new * V + v, delta)
        tl.store(decays + new, decay)
        _record(row, ring, source, target, position, q_at, C, W)
        _record(row, ring, source, target, position, k_at, C, W)
        _record(row, ring, source, target, position, v_at, C, W)


@triton.jit
def _convolved(
    row: tl.tensor, conv: tl.tensor, ring: tl.tensor, position: tl.tensor, channel: tl.tensor,
    C: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution and SiLU of some channels."""
    total = tl.load(row + channel).to(tl.float32) * tl.load(conv + (W - 1) * C + channel)
    for back in tl.static_range(1, W):
        earlier = tl.load(ring + (position + W - back) % W * C + channel)
        total += tl.where(position >= back, earlier.to(tl.float32), 0.0) * tl.load(conv + (W - 1 - back) * C + channel)
    return total * tl.sigmoid(total)


@triton.jit
def _record(
    row: tl.tensor, ring: tl.tensor, source: tl.tensor, target: tl.tensor, position: tl.tensor, channel: tl.tensor,
    C: tl.constexpr, W: tl.constexpr,
) -> None:  # fmt: skip
    """Bring the ring of `target` up to this token.

    Heads that share a key head write the same values, and no program needs a row that another writes.
    """
    tl.store(ring + (target * W + position % W) * C + channel, tl.load(row + channel))
    if source != target:
        for back in tl.static_range(1, W):
            at = (position + W - back) % W * C + channel
            tl.store(ring + target * (W * C) + at, tl.load(ring + source * (W * C) + at))
