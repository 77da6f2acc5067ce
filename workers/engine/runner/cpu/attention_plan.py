"""Splits a step's attention into the tiles that csrc/attention.c computes."""

import ctypes
import math
from collections.abc import Iterator

import numpy as np
import torch

from scaffolding.workers.engine.models.config import AttentionSpec, ModelConfig
from scaffolding.workers.engine.runner.cpu.bindings import address, is_bf16
from scaffolding.workers.engine.runner.kv_cache import KVCache
from scaffolding.workers.engine.scheduler.batch import ForwardBatch

_TILE_QUERIES = 96  # the most queries of one KV head in a tile, which keeps them and their outputs on the stack
_TILE_KEYS = 512  # a decode tile has up to twice this many keys, so a long sequence occupies several threads

_POINTERS = (
    "tiles", "table", "rows", "positions", "slots", "parts", "bounds",
    "rope_positions", "cos", "sin", "partials", "log_sums",
)  # fmt: skip
_NUMBERS = "tile_count", "tokens", "attending", "context", "heads", "kv_heads", "size", "qkv_heads", "v_norm", "bf16"


class AttentionMetadata(ctypes.Structure):
    """Mirrors the struct in csrc/attention_metadata.h, field for field."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_long) for name in _NUMBERS),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
    )


class AttentionPlan:
    """The tiles for one step and one `AttentionSpec`, and the buffer `out` for their results.

    `metadata` points into tensors that the plan owns, so the plan must outlive every use of it.
    """

    def __init__(
        self, step: ForwardBatch, config: ModelConfig, spec: AttentionSpec, kv_cache: KVCache, *, with_chunks: bool
    ) -> None:
        shape = config.head_shape(spec)
        tile_tokens = max(1, _TILE_QUERIES // shape.group)
        chunks = _prefill_tiles(step, tile_tokens) if with_chunks else ()
        spans = [*chunks, *_decode_tiles(step, spec.window, tile_tokens)]
        attending = len(step.tokens if with_chunks else step.decode_batch.sequences)

        tiles = np.array(spans, np.int32).reshape(-1, 4)
        first, size = tiles[:, 0], tiles[:, 1]
        part = size.cumsum() - size
        owners = np.repeat(first - part, size) + np.arange(size.sum())  # the token that each partial result is for
        parts = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[parts], np.arange(attending + 1))
        self._tensors = (
            torch.from_numpy(np.column_stack([tiles, part])).int(),
            kv_cache.table,
            *(torch.from_numpy(each).int() for each in (step.rows, step.positions, step.slots, parts, bounds)),
            torch.from_numpy(step.rope_positions).int(),
            *kv_cache.cos_sin[spec.rope],
            torch.empty((len(parts), shape.heads, shape.size), dtype=torch.float32),
            torch.empty((len(parts), shape.heads), dtype=torch.float32),
        )
        self.out = torch.empty((len(step.tokens), shape.heads * shape.size), dtype=kv_cache.dtype)
        sizes = len(tiles), len(step.tokens), attending, kv_cache.table.shape[1]
        heads = *shape, shape.heads + (2 * shape.kv_heads if spec.kv_source is None else 0), spec.v_norm
        scores = spec.scale, spec.softcap or 0
        self.metadata = ctypes.byref(
            AttentionMetadata(*map(address, self._tensors), *sizes, *heads, is_bf16(kv_cache.keys[0]), *scores)
        )


def _decode_tiles(step: ForwardBatch, window: int | None, tile_tokens: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields (first token, number of tokens, start position, stop position), as `_prefill_tiles` does."""
    for first, size, start, stop in step.spans(window):
        length = max(_TILE_KEYS, math.ceil((stop - start) / max(1, (stop - start) // _TILE_KEYS)))
        for token in range(first, first + size, tile_tokens):
            for key in range(start, stop, length):
                yield token, min(tile_tokens, first + size - token), key, min(key + length, stop)


def _prefill_tiles(step: ForwardBatch, tile_tokens: int) -> Iterator[tuple[int, int, int, int]]:
    for first, size in step.chunks:
        # The longest tiles first, which balances the threads.
        for token in reversed(range(first, first + size, tile_tokens)):
            count = min(tile_tokens, first + size - token)
            yield token, count, 0, int(step.positions[token]) + count
