"""Attention of a program's queries q [M, D] over a range of positions, N at a time. Scores are in base 2.

Its state is, for each row, a reference score, the sum of the weights relative to that, and the weighted sum of values.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # a row's reference until it has seen a key: finite, so that it can be subtracted
OVERFLOWING = tl.constexpr(1e30)  # a sum of weights, beyond which their products with values might not fit float32
_HIDDEN = tl.constexpr(float("-inf"))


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
    ahead = _slots(slots, start, stop, N)
    for at in range(start, stop, N):
        k, v = _gather(keys, values, ahead, KV, D)
        ahead = _slots(slots, at + N, stop, N)  # so that the next keys do not wait for two loads in a row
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
    STAGES: tl.constexpr, BULK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`scan` with far fewer instructions, where every row sees `start`. Not for float16, whose weights would overflow.

    The highest score among the first N keys stays the reference, so nothing is rescaled. That is as exact, unless a
    later score is so much higher that a sum is `OVERFLOWING`: then the result is void.

    In BULK, `keys` and `values` are tensor descriptors, and `slots` is just the first of N or more that lie in a row.
    """
    last = tl.minimum(own, stop - 1)
    plain = tl.min(last) + 1 - N  # a block that starts here or earlier needs no mask
    top = tl.full([M], LOWEST, tl.float32)
    total = tl.zeros([M], tl.float32)
    acc = tl.zeros([M, D], tl.float32)
    # A gather needs two stages for each buffer after the first, since its slots are loaded ahead of its keys.
    for at in tl.range(start, stop, N, num_stages=STAGES if BULK else 2 * STAGES - 1):
        if BULK:
            first = tl.minimum(at, stop - N)  # the last block steps back, as the slots after the range may hold NaN
            corner = [slots + first - start, tl.program_id(0) % KV * D]
            k, v = keys.load(corner), values.load(corner)
        else:
            first = at
            k, v = _gather(keys, values, _slots(slots, at, stop, N), KV, D)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if (at == start) | (at > plain):
            n = tl.arange(0, N)[None, :]
            scores = tl.where((n >= at - first) & (n <= (last - first)[:, None]), scores, _HIDDEN)
            top = tl.where(at == start, tl.max(scores, 1) * SCALE, top)
        weights = tl.exp2(scores * SCALE - top[:, None])
        acc = tl.dot(weights.to(v.dtype), v, acc, input_precision="ieee")
        total += tl.sum(weights, 1)
    return top, total, acc


@triton.jit
def averaged(acc: tl.tensor, total: tl.tensor) -> tl.tensor:
    return acc * (1 / total)[:, None]  # a division is several instructions


@triton.jit
def _slots(slots: tl.tensor, at: int, stop: int, N: tl.constexpr) -> tl.tensor:
    """Past the end of the range they repeat its last, for the caller to hide."""
    return tl.load(slots + tl.minimum(at + tl.arange(0, N), stop - 1))


@triton.jit
def _gather(
    keys: tl.tensor, values: tl.tensor, slots: tl.tensor, KV: tl.constexpr, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the program's key head."""
    where = slots.to(tl.int64)[:, None] * (KV * D) + (tl.program_id(0) % KV * D + tl.arange(0, D))[None, :]
    return tl.load(keys + where), tl.load(values + where)
