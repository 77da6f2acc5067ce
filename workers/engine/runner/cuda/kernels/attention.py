"""Shared-prefix attention in two kernels.

The first works through a list of tiles: prefill chunks, and ranges that several sequences share, which it reads once
for all of them. The second runs once for each decoding sequence and key head. It attends to the sequence's own tokens,
and merges in the tiles' partial results by their log-sum-exp. Both take their work from device memory, so one CUDA
graph serves any tree.

A program serves one key head, and its rows are (token, query head) pairs. All layers have the same tiles, and
one with a sliding window skips what lies before it.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from scaffolding.workers.engine.models.config import ModelConfig
from scaffolding.workers.engine.runner.cuda import attention_plan as layout
from scaffolding.workers.engine.runner.cuda.kernels.contiguous import NO_RUN, find_runs
from scaffolding.workers.engine.runner.cuda.kernels.online_softmax import LOWEST, OVERFLOWING, averaged, scan, skim
from scaffolding.workers.engine.runner.cuda.kernels.pdl import copies_in_bulk, follow, overlapped
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.scheduler.scheduler import SchedulerConfig

_FIELDS = tl.constexpr(layout.FIELDS)
_WHOLE = tl.constexpr(layout.WHOLE)
_MAX_PARTS = tl.constexpr(layout.MAX_PARTS + 1)  # with that of a sequence's own tokens


@dataclass(frozen=True)
class AttentionMetadata:
    """A step's int32 inputs on the device. T counts padding too."""

    positions: Tensor  # [T], as are the next five
    tokens: Tensor
    rows: Tensor
    slots: Tensor
    own_start: Tensor  # -1 for a token that is not a decode
    parts: Tensor
    tile_count: Tensor  # [1]
    tiles: Tensor


class Attention:
    def __init__(self, config: ModelConfig, kv_cache: KVCache, scheduler_config: SchedulerConfig) -> None:
        max_batch = scheduler_config.max_batch
        self._config, self._kv_cache, self._max_batch = config, kv_cache, max_batch
        device, dtype = kv_cache.keys.device, kv_cache.keys.dtype
        self._partials = torch.empty(
            (max_batch, layout.MAX_PARTS + 1, config.num_heads, config.head_dim), dtype=dtype, device=device
        )
        self._sums = torch.empty(self._partials.shape[:3], dtype=torch.float32, device=device)
        self._tickets = torch.zeros(
            max_batch * config.num_kv_heads, dtype=torch.int32, device=device
        )  # even between steps

        gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
        # The fastest of a sweep on an H200. Other GPUs have less shared memory to stage keys and values in.
        keys = max(16, min(64, 16384 // (config.head_dim * dtype.itemsize)))
        stages = 3 if gpu and gpu.shared_memory_per_multiprocessor > 200_000 else 2
        heads = triton.next_power_of_2(config.group_size)
        self._tile_launch = {"M": 64, "N": keys, "num_warps": 4, "num_stages": stages, "STAGES": stages}
        self._tile_launch |= overlapped(device)
        own = {"M": max(16, heads), "R": heads, **overlapped(device)}
        # Few sequences each want many threads. Many want small programs, so that all are resident at once.
        self._few_launch = {**own, "N": keys, "num_warps": 4, "num_stages": stages, "PAIRED": False}
        self._many_launch = {
            **own,
            "N": max(16, keys // 2),
            "num_warps": 1 if config.head_dim <= 128 else 2,
            "num_stages": 2,
            "PAIRED": True,
            "maxnreg": 255,  # left to itself the compiler takes 168, which slows a long scan
        }
        wave = 2 * (gpu.multi_processor_count if gpu else 4) // config.num_kv_heads
        self.tiling = layout.Tiling(config.group_size, self._tile_launch["M"], max(1, wave))
        self.most_tiles = (max_batch * layout.MAX_PARTS + scheduler_config.prefill_tokens) * len(self.tiling.cut(0, 1))
        self._runs = torch.zeros(self.most_tiles, dtype=torch.int32, device=device)

        def blocks(cache: Tensor) -> TensorDescriptor | None:
            bulk = copies_in_bulk(device)
            return TensorDescriptor.from_tensor(cache.flatten(1), [keys, config.head_dim]) if bulk else None

        self._blocks = [(blocks(k), blocks(v)) for k, v in zip(kv_cache.keys, kv_cache.values, strict=True)]

    def prepare(self, work: AttentionMetadata) -> None:
        """Once for all layers, when the table has the step's slots."""
        table, group, block = self._kv_cache.table, self._config.group_size, self._tile_launch["N"]
        if copies_in_bulk(table.device):
            find_runs(table, work.rows, work.tiles, work.tile_count, self._runs, group=group, shortest=block)

    def __call__(self, qkv: Tensor, layer: int, work: AttentionMetadata) -> Tensor:
        config, kv_cache, tokens = self._config, self._kv_cache, len(qkv)
        out = qkv.new_empty(tokens, config.num_heads * config.head_dim)
        tensors = (qkv, kv_cache.keys[layer], kv_cache.values[layer], kv_cache.table, work.rows, work.positions)
        results = (out, self._partials, self._sums)
        scale, window, cap, _ = config.attention_specs[layer]
        scores = scale * math.log2(math.e), (cap or 0) * math.log2(math.e), window or 0  # 0 is no cap, or no window
        constants = (*scores, kv_cache.table.shape[1], config.num_heads, config.num_kv_heads, config.head_dim)
        programs = max(self.tiling.wave, 2 * triton.cdiv(tokens * config.group_size, self.tiling.queries))
        skims = not (window or cap) and qkv.dtype != torch.float16
        _attend_tiles[(programs * config.num_kv_heads,)](
            *tensors, *self._blocks[layer], work.tiles, work.tile_count, self._runs, *results, *constants,
            SKIMS=skims, **self._tile_launch,
        )  # fmt: skip
        sequences = min(tokens, self._max_batch)
        launch = self._many_launch if sequences > 2 * self.tiling.wave else self._few_launch
        _attend_own[(sequences * config.num_kv_heads, 1 + launch["PAIRED"])](
            *tensors, work.own_start, work.parts, self._tickets, *results, *constants, **launch
        )
        return out


@triton.jit
def _attend_tiles(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    key_blocks: tl.tensor, value_blocks: tl.tensor, tiles: tl.tensor, tile_count: tl.tensor, runs: tl.tensor,
    out: tl.tensor, partials: tl.tensor, sums: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, CONTEXT: tl.constexpr,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    STAGES: tl.constexpr, SKIMS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    G: tl.constexpr = H // KV
    m, d = tl.arange(0, M), tl.arange(0, D)[None, :]
    for index in range(tl.program_id(0) // KV, tl.load(tile_count), tl.num_programs(0) // KV):
        tile = tiles + index * _FIELDS
        first, size, start, stop = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
        part, run = tl.load(tile + 4), tl.load(runs + index)
        token, head, live = (first + m) // G, tl.program_id(0) % KV * G + (first + m) % G, m < size
        own = tl.load(positions + token, live, other=CONTEXT)
        slots = table + tl.load(rows + first // G).to(tl.int64) * CONTEXT
        follow(EARLY)  # only now, since all that was read so far was written before the first layer
        q = tl.load(qkv + (token * (H + 2 * KV) + head)[:, None] * D + d, live[:, None], other=0.0)
        if SKIMS and key_blocks is not None and run != NO_RUN:
            top, total, acc = skim(q, key_blocks, value_blocks, run, start, stop, own, SCALE, KV, D, M, N, STAGES, True)
        elif SKIMS:
            top, total, acc = skim(q, keys, values, slots, start, stop, own, SCALE, KV, D, M, N, STAGES, False)
        if not SKIMS or tl.max(total) > OVERFLOWING:
            top, total, acc = scan(q, keys, values, slots, start, stop, own, SCALE, CAP, WINDOW, KV, D, M, N)
        result = averaged(acc, total).to(q.dtype)
        if part == _WHOLE:
            tl.store(out + (token * H + head)[:, None] * D + d, result, live[:, None])
        else:
            at = (token * _MAX_PARTS + part) * H + head
            tl.store(partials + at[:, None] * D + d, result, live[:, None])
            tl.store(sums + at, top + tl.log2(total), live)
    follow(EARLY)  # for a program that had no tile


@triton.jit
def _attend_own(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, rows: tl.tensor, positions: tl.tensor,
    own_start: tl.tensor, parts: tl.tensor, tickets: tl.tensor, out: tl.tensor, partials: tl.tensor, sums: tl.tensor,
    SCALE: tl.constexpr, CAP: tl.constexpr, WINDOW: tl.constexpr, CONTEXT: tl.constexpr,
    H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    R: tl.constexpr, PAIRED: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """It starts once the queries and keys are written, so sequences scan their own tokens while the tiles still run.

    In a large batch, a program that waited for the tiles would keep others from starting. So each is PAIRED with a
    later one that does the waiting, and whichever of the two ends second merges.
    """
    G: tl.constexpr = H // KV
    token, scans = tl.program_id(0) // KV, tl.program_id(1) == 0
    start, position, part_count = tl.load(own_start + token), tl.load(positions + token), tl.load(parts + token)
    slots = table + tl.load(rows + token).to(tl.int64) * CONTEXT
    m, d = tl.arange(0, M), tl.arange(0, D)[None, :]
    head, live = tl.program_id(0) % KV * G + m, m < G
    relayed = (part_count > 0) & PAIRED
    if scans & (start >= 0):
        q = tl.load(qkv + (token * (H + 2 * KV) + head)[:, None] * D + d, live[:, None], other=0.0)
        own = tl.zeros([M], tl.int32) + position
        top, total, acc = scan(q, keys, values, slots, start, position + 1, own, SCALE, CAP, WINDOW, KV, D, M, N)
        if relayed:
            at = (token * _MAX_PARTS + part_count) * H + head
            tl.store(partials + at[:, None] * D + d, averaged(acc, total), live[:, None])
            tl.store(sums + at, top + tl.log2(total), live)
        else:
            follow(EARLY)
            _merge(top, total, acc, part_count, out, partials, sums, H, KV, D, M)
    else:
        follow(EARLY)
    if relayed:
        tl.debug_barrier()  # the ticket vouches for every thread's stores
        if tl.atomic_add(tickets + tl.program_id(0), 1) & 1:
            follow(EARLY)
            none = tl.zeros([R], tl.float32)  # all from memory, so that the rounding does not depend on who merges
            _merge(none + LOWEST, none, tl.zeros([R, D], tl.float32), part_count + 1, out, partials, sums, H, KV, D, R)


@triton.jit
def _merge(
    top: tl.tensor, total: tl.tensor, acc: tl.tensor, part_count: int, out: tl.tensor, partials: tl.tensor,
    sums: tl.tensor, H: tl.constexpr, KV: tl.constexpr, D: tl.constexpr, M: tl.constexpr,
) -> None:  # fmt: skip
    """Add the program's partial results to what `scan` gave, and write its output."""
    token, m, d = tl.program_id(0) // KV, tl.arange(0, M), tl.arange(0, D)[None, :]
    head, live = tl.program_id(0) % KV * (H // KV) + m, m < H // KV
    for part in range(part_count):
        at = (token * _MAX_PARTS + part) * H + head
        log_sum = tl.load(sums + at, live, other=0.0)
        partial = tl.load(partials + at[:, None] * D + d, live[:, None], other=0.0).to(tl.float32)
        new_top = tl.maximum(top, log_sum)
        weight, fade = tl.exp2(log_sum - new_top), tl.exp2(top - new_top)
        acc = acc * fade[:, None] + partial * weight[:, None]
        top, total = new_top, total * fade + weight
    tl.store(out + (token * H + head)[:, None] * D + d, averaged(acc, total), live[:, None])
