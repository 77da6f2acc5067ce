"""Attention of a program's queries q [M, D] over a range of positions, N at a time. Scores are in base 2.

Its state is, for each row, a reference score, the sum of the weights relative to that, and the weighted sum of values.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # a row's reference until it has seen a key: finite, so that it can be subtracted
_HIDDEN = tl.constexpr(float("-inf"))
_OVERFLOWING = tl.constexpr(1e30)  # a sum of weights, beyond which their products with values might not fit float32
_WORTH_SKIMMING = tl.constexpr(768)  # positions; a second loop costs the wait for its first keys


@triton.jit
def scan(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, start: int, stop: int, own: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr,
    KV: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax, whose reference is the highest score so far. Row m is itself at position own[m]."""
    last = tl.minimum(own, stop - 1)
    if WINDOW:
        start = tl.maximum(start, tl.min(own) - WINDOW + 1)
    top = tl.full([M], LOWEST, tl.float32)
    total = tl.zeros([M], tl.float32)
    acc = tl.zeros([M, D], tl.float32)
    for at in range(start, stop, N):
        position = tl.minimum(at + tl.arange(0, N), stop - 1)  # past the end, read the last again and hide it below
        k, v = _read(keys, values, slots + position, KV, D)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP > 0:  # CAP tanh(scaled / CAP), before the scale
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1) * (CAP / SCALE)
        scores = tl.where(tl.arange(0, N)[None, :] <= (last - at)[:, None], scores, _HIDDEN)
        if WINDOW:
            scores = tl.where(tl.arange(0, N)[None, :] > (own - WINDOW - at)[:, None], scores, _HIDDEN)
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, fade = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        acc = tl.dot(weights.to(v.dtype), v, acc * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)
    if WINDOW:  # a row may have seen nothing, and its lowest top then gives it no weight in a merge
        total = tl.where(total == 0, 1.0, total)
    return top, total, acc


@triton.jit
def skim(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, slots: tl.tensor, start: int, stop: int, own: tl.tensor,
    SCALE: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`scan`, with a third fewer instructions on a long range. Not for float16, whose weights would overflow.

    It scans only the end of the range, which needs the mask. The highest score there stays the reference for the rest,
    so nothing is rescaled. That is as exact, unless a score is so much higher that it overflows: then it starts again.
    """
    plain = (tl.minimum(tl.min(own), stop - 1) - start) // N * N
    edge = start + tl.where(plain >= _WORTH_SKIMMING, plain, 0)
    top, total, acc = scan(q, keys, values, slots, edge, stop, own, SCALE, 0, 0, KV, D, M, N)
    if edge > start:
        for at in range(start, edge, N):
            k, v = _read(keys, values, slots + at + tl.arange(0, N), KV, D)
            weights = tl.exp2(tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE - top[:, None])
            acc = tl.dot(weights.to(v.dtype), v, acc, input_precision="ieee")
            total += tl.sum(weights, 1)
        if tl.max(total) > _OVERFLOWING:
            top, total, acc = scan(q, keys, values, slots, start, stop, own, SCALE, 0, 0, KV, D, M, N)
    return top, total, acc


@triton.jit
def _read(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, KV: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the program's key head."""
    where = tl.load(slots).to(tl.int64)[:, None] * (KV * D) + (tl.program_id(0) % KV * D + tl.arange(0, D))[None, :]
    return tl.load(keys + where), tl.load(values + where)
