"""The chunked form of Gated DeltaNet, for the prefill chunks of a step, in four kernels.

The host cuts the chunks into blocks of at most L tokens, each of which reads a state and writes one. The kernels read
that list from device memory, so one CUDA graph serves any mix of lengths. `convolve` and `scan` take the blocks in
order, since a block may start from what an earlier one wrote, and divide the channels among their programs. `solve`
and `gated_norm` take them in parallel. The other letters are those of decode.py.
"""

import triton
import triton.language as tl

from scaffolding.workers.engine.runner.cuda.kernels.gated_delta.decode import L2_EPS, gates, resumed
from scaffolding.workers.engine.runner.cuda.kernels.pdl import pdl_wait


@triton.jit
def _block(blocks: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A row of `StatePlan.blocks`: the first token, the size, the source, whether it is pending, and the target."""
    at = blocks + 5 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2).to(tl.int64), tl.load(at + 3), tl.load(at + 4).to(tl.int64)


@triton.jit
def convolve(
    projected: tl.tensor, conv: tl.tensor, ring: tl.tensor, blocks: tl.tensor, count: tl.tensor, positions: tl.tensor,
    mixed: tl.tensor, KEY_HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, V: tl.constexpr, W: tl.constexpr,
    L: tl.constexpr, RING_ROWS: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the queries, keys and values to `mixed` [T, C]. A program has K channels: one head of queries or keys."""
    C: tl.constexpr = 2 * KEY_HEADS * K + N * V
    STRIDE: tl.constexpr = C + N * V + 2 * N
    pdl_wait(USE_PDL)
    part, t = tl.program_id(0), tl.arange(0, L)[:, None]
    channel = part * K + tl.arange(0, K)[None, :]
    inside = channel < C
    for index in range(tl.load(count)):
        first, size, source, _, target = _block(blocks, index)
        position = tl.load(positions + first)
        tokens, earlier = projected + first.to(tl.int64) * STRIDE + channel, ring + source * (W * C) + channel
        total = tl.zeros([L, K], tl.float32)
        for tap in tl.static_range(W):
            x = _inputs(tokens, earlier, t + (tap + 1 - W), position, size, inside, STRIDE, C, W)
            total += x.to(tl.float32) * tl.load(conv + tap * C + channel, inside, other=0.0)
        total *= tl.sigmoid(total)
        if part < 2 * KEY_HEADS:
            total *= tl.rsqrt((tl.sum(total * total, 1) + L2_EPS) * tl.where(part < KEY_HEADS, K, 1))[:, None]
        tl.store(mixed + (first + t).to(tl.int64) * C + channel, total, (t < size) & inside)

        back = tl.arange(0, RING_ROWS)[:, None]
        wanted = inside & (back < W - 1)
        last = _inputs(tokens, earlier, size - 1 - back, position, size, wanted, STRIDE, C, W)
        tl.debug_barrier()  # the target may be the source
        tl.store(ring + (target * W + (position + size - 1 - back + W) % W) * C + channel, last, wanted)
        tl.debug_barrier()  # the next block may read this


@triton.jit
def _inputs(
    tokens: tl.tensor, ring: tl.tensor, offset: tl.tensor, position: tl.tensor, size: tl.tensor, mask: tl.tensor,
    STRIDE: tl.constexpr, C: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution's inputs at offsets from a block's first token. Those before the block are in the ring."""
    own = mask & (offset >= 0) & (offset < size)
    before = mask & (offset < 0) & (position + offset >= 0)
    line = (position + offset + W) % W
    return tl.where(offset >= 0, tl.load(tokens + offset * STRIDE, own, 0.0), tl.load(ring + line * C, before, 0.0))


@triton.jit
def solve(
    projected: tl.tensor, mixed: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor, blocks: tl.tensor,
    count: tl.tensor, inverses: tl.tensor, scores: tl.tensor, totals: tl.tensor,
    KEY_HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, V: tl.constexpr, L: tl.constexpr, LEVELS: tl.constexpr,
    PRECISION: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Compute all that does not depend on the state, for each block and head.

    `inverses` [T, N, L] maps the tokens' errors, v - k S, to their deltas. `scores` [T, N, L] maps the deltas to their
    part of the outputs. `totals` [T, N] is the logarithm of the decay since the block's start.
    """
    C: tl.constexpr = 2 * KEY_HEADS * K + N * V
    pdl_wait(USE_PDL)
    head, t = tl.program_id(0), tl.arange(0, L)
    i, j = t[:, None], t[None, :]
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        first, size, _, _, _ = _block(blocks, index)
        token = (first + tl.minimum(t, size - 1)).to(tl.int64)  # rows past the end come last, so they affect nothing
        g, beta = gates(projected + token * (C + N * V + 2 * N) + C + N * V, decay_rate, dt_bias, head, N)
        total = tl.cumsum(g, 0)
        tl.store(totals + token * N + head, total, t < size)
        between = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))
        queries = mixed + token[:, None] * C + head // (N // KEY_HEADS) * K + tl.arange(0, K)[None, :]
        q, k = tl.load(queries), tl.load(queries + KEY_HEADS * K)
        at = (token[:, None] * N + head) * L + j
        tl.store(scores + at, tl.dot(q, k.T, input_precision="ieee") * between, i < size)

        # This inverts I + system by doubling. Given the inverse X of the diagonal blocks of one size, and the entries
        # B that join them in pairs, the blocks of twice that size have the inverse X - X B X.
        system = tl.where(i > j, tl.dot(k, k.T, input_precision="ieee") * between * beta[:, None], 0.0)
        inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -system, 0.0))
        for level in range(1, LEVELS):
            joining = tl.where((i ^ j) >> level == 1, system, 0.0)
            inverse -= tl.dot(tl.dot(inverse, joining, input_precision=PRECISION), inverse, input_precision=PRECISION)
        tl.store(inverses + at, inverse * beta[None, :], i < size)


@triton.jit
def scan(
    mixed: tl.tensor, inverses: tl.tensor, scores: tl.tensor, totals: tl.tensor,
    matrices: tl.tensor, keys: tl.tensor, deltas: tl.tensor, decays: tl.tensor,
    blocks: tl.tensor, count: tl.tensor, positions: tl.tensor, out: tl.tensor,
    KEY_HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, V: tl.constexpr, L: tl.constexpr, COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Carry some columns of one head's matrix through the blocks, and write the outputs before their norm."""
    C: tl.constexpr = 2 * KEY_HEADS * K + N * V
    pdl_wait(USE_PDL)
    head, t, d = tl.program_id(1), tl.arange(0, L), tl.arange(0, K)
    v = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    for index in range(tl.load(count)):
        first, size, source, pending, target = _block(blocks, index)
        token, live = (first + t).to(tl.int64), (t < size)[:, None]
        row, at = mixed + token[:, None] * C, (token * N + head)[:, None]
        queries = row + head // (N // KEY_HEADS) * K + d[None, :]
        q, k = tl.load(queries, live, other=0.0), tl.load(queries + KEY_HEADS * K, live, other=0.0)
        value = tl.load(row + (C - N * V) + head * V + v[None, :], live, other=0.0)
        inverse = tl.load(inverses + at * L + t[None, :], live, other=0.0)
        score = tl.load(scores + at * L + t[None, :], live, other=0.0)
        last = tl.load(totals + (first + size - 1) * N + head)
        total = tl.where(live, tl.load(totals + at, live, other=0.0), last)
        old, tile = source * N + head, d[:, None] * V + v[None, :]
        state = resumed(
            tl.load(matrices + old * (K * V) + tile), tl.load(decays + old), tl.load(keys + old * K + d[:, None]),
            tl.load(deltas + old * V + v[None, :]), tl.load(positions + first), pending,
        )  # fmt: skip

        narrow, kept = state.to(q.dtype), tl.exp(total)
        error = value.to(tl.float32) - kept * tl.dot(k, narrow, input_precision="ieee")
        delta = tl.dot(inverse, error.to(q.dtype), input_precision="ieee")
        result = tl.dot(score, delta.to(q.dtype), kept * tl.dot(q, narrow, input_precision="ieee"), "ieee")
        tl.store(out + at * V + v[None, :], result, live)
        state = tl.dot(k.T, (delta * tl.exp(last - total)).to(q.dtype), state * tl.exp(last), "ieee")
        tl.store(matrices + (target * N + head) * (K * V) + tile, state)
        tl.debug_barrier()  # the next block may read this


@triton.jit
def gated_norm(
    projected: tl.tensor, norm: tl.tensor, blocks: tl.tensor, count: tl.tensor, out: tl.tensor, eps: float,
    KEY_HEADS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, V: tl.constexpr, L: tl.constexpr, USE_PDL: tl.constexpr,
) -> None:  # fmt: skip
    C: tl.constexpr = 2 * KEY_HEADS * K + N * V
    pdl_wait(USE_PDL)
    t, v = tl.arange(0, L)[:, None], tl.arange(0, V)[None, :]
    column = tl.program_id(0) * V + v
    for index in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        first, size, _, _, _ = _block(blocks, index)
        token, live = (first + t).to(tl.int64), t < size
        x = tl.load(out + token * (N * V) + column, live, other=0.0).to(tl.float32)
        z = tl.load(projected + token * (C + N * V + 2 * N) + C + column, live, other=0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1) / V + eps)[:, None] * tl.load(norm + v) * z * tl.sigmoid(z)
        tl.store(out + token * (N * V) + column, x, live)
