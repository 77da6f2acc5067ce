"""Splits a step's attention into tiles of about equal work for kernels/attention.py. This runs on the host, in NumPy.

The queries of one KV head are numbered token by token, with `group` of them for each token. A tile is a run of those
queries against one range of positions. Its five fields are the first query, the number of queries, the start and stop
positions, and the index of the partial result that it writes.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from scaffolding.workers.engine.scheduler.batch import DecodeBatch, ForwardBatch, SharedSpan
from scaffolding.workers.engine.scheduler.radix_cache import Ints
from scaffolding.workers.engine.scheduler.shared_prefix import MAX_LEVELS

FIELDS = 5
WHOLE = -1  # as a tile's last field: it covers all that its queries attend to, so it writes the final output
MAX_PARTS = 24  # the most partial results that tiles write for one sequence
_ALIGNMENT = 64  # a long range is split (as in split-KV) into pieces that are multiples of this many positions
_MIN_PIECE = 128


class Tiling(NamedTuple):
    group: int  # query heads for each KV head
    queries: int  # the most queries in a tile
    wave: int  # the number of tiles that the GPU runs at once

    def cut(self, first: ArrayLike, size: ArrayLike) -> Ints:
        """Split ranges of `size` tokens from `first` into runs of queries that fit a tile.

        Returns [runs, 3]: the index of the range, the first query, and the number of queries.
        """
        starts, lengths = (np.array(each, np.int32, ndmin=1) * self.group for each in (first, size))
        runs = -(-lengths // self.queries)
        which = np.arange(len(runs)).repeat(runs)
        offsets = (np.arange(len(which)) - (runs.cumsum() - runs)[which]) * self.queries
        counts = np.minimum(self.queries, lengths[which] - offsets)
        return np.stack([which, starts[which] + offsets, counts], axis=1, dtype=np.int32)


@dataclass(frozen=True)
class DecodePlan:
    """The tiles of a batch. They stay valid as sequences grow, as `_attend_suffix` reads from `suffix_start` on."""

    batch: DecodeBatch
    tiles: Ints  # [tiles, FIELDS]
    suffix_start: Ints  # [B]: the first position that no tile covers
    parts: Ints  # [B]: how many tiles cover the sequence


def plan_decode(batch: DecodeBatch, positions: Ints, tiling: Tiling) -> DecodePlan:
    """Tile the shared spans. Long ones are split so that the tiles fill one wave without spilling into a second."""
    suffix_start = batch.suffix_start.copy()
    own = positions - suffix_start
    # A single program reads a sequence's unshared tokens, so a far longer sequence would delay the rest. It is tiled
    # too.
    outliers = np.flatnonzero(own > 2 * max(2 * _MIN_PIECE, own.sum() // tiling.wave)).tolist()
    spans = [
        *batch.shared,
        *(SharedSpan(index, 1, int(suffix_start[index]), int(positions[index])) for index in outliers),
    ]
    suffix_start[outliers] = positions[outliers]

    if not spans:
        return DecodePlan(batch, np.empty((0, FIELDS), np.int32), suffix_start, np.zeros(len(positions), np.int32))
    work = sum([_ceil(size * tiling.group, tiling.queries) * (stop - start) for _, size, start, stop in spans])
    shortest = max(_MIN_PIECE, work // tiling.wave)
    parts, levels = [0] * len(positions), [0] * len(positions)
    cuts: list[int] = []  # each piece's five tile fields, with the first two in tokens and not yet in queries
    for first, size, start, stop in spans:
        part, level = parts[first], levels[first]  # the same for the whole span, since spans nest
        allowed = MAX_PARTS - part - (MAX_LEVELS - level)  # leave one for each deeper span
        pieces = min((stop - start + _ALIGNMENT // 2) // shortest, allowed)
        length = _ceil(stop - start, pieces * _ALIGNMENT) * _ALIGNMENT if pieces > 1 else stop - start
        for at in range(start, stop, length):
            cuts += first, size, at, min(at + length, stop), part
            part += 1
        parts[first : first + size], levels[first : first + size] = [part] * size, [level + 1] * size
    table = np.array(cuts, np.int32).reshape(-1, FIELDS)
    runs = tiling.cut(table[:, 0], table[:, 1])
    tiles = table[runs[:, 0]]
    tiles[:, :2] = runs[:, 1:]
    return DecodePlan(batch, _longest_first(tiles), suffix_start, np.array(parts, np.int32))


def plan_prefill(step: ForwardBatch, tiling: Tiling) -> Ints:
    """The tiles [tiles, FIELDS] of the prefill chunks. Each covers the whole causal range of its queries."""
    chunks = np.fromiter(chain(*step.chunks), np.int32).reshape(-1, 2)
    _, firsts, counts = tiling.cut(chunks[:, 0], chunks[:, 1]).T
    stops = step.positions[(firsts + counts - 1) // tiling.group] + 1
    return _longest_first(np.stack([firsts, counts, np.zeros_like(stops), stops, np.full_like(stops, WHOLE)], axis=1))


def _longest_first(tiles: Ints) -> Ints:
    """Sort the tiles so that the last to start are the quickest, which balances the GPU's load."""
    return tiles[np.argsort(tiles[:, 2] - tiles[:, 3], kind="stable")]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
