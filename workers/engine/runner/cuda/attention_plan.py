"""Cuts a step's attention into tiles of about equal work. NumPy only.

The queries of one key head are numbered token by token, `group` of them to a token. A tile is a run of those against
one range of positions. Its fields are: first query, number of queries, start, stop, and the partial result it writes.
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
WHOLE = -1  # as a part: the tile sees all that its queries attend to, and writes their output itself
MAX_PARTS = 24  # partial results for one sequence
_GRAIN = 64  # positions; a piece of a range is a multiple of this
_MIN_PIECE = 128


class Tiling(NamedTuple):
    group: int  # queries for each token
    queries: int  # in a tile, at most
    wave: int  # tiles that the GPU runs at once

    def cut(self, first: ArrayLike, size: ArrayLike) -> Ints:
        """Cut ranges of `size` tokens from `first` into runs of queries. [runs, 3]: range, first query, queries."""
        starts, lengths = (np.array(each, np.int32, ndmin=1) * self.group for each in (first, size))
        runs = -(-lengths // self.queries)
        which = np.arange(len(runs)).repeat(runs)
        offsets = (np.arange(len(which)) - (runs.cumsum() - runs)[which]) * self.queries
        counts = np.minimum(self.queries, lengths[which] - offsets)
        return np.stack([which, starts[which] + offsets, counts], axis=1, dtype=np.int32)


@dataclass(frozen=True)
class DecodePlan:
    """It stays right while its batch grows, since each sequence reads on from `own_start` by itself."""

    batch: DecodeBatch
    tiles: Ints  # [tiles, FIELDS]
    own_start: Ints  # [B]: the first position that no tile covers
    parts: Ints  # [B]: how many tiles cover the sequence


def plan_decode(batch: DecodeBatch, positions: Ints, tiling: Tiling) -> DecodePlan:
    """Long ranges are cut into pieces, so that the tiles fill one wave and do not spill into a second."""
    own_start = batch.own_start.copy()
    own = positions - own_start
    # One program reads a sequence's own tokens, so a sequence far above its fair share would hold up the rest.
    outliers = np.flatnonzero(own > 2 * max(2 * _MIN_PIECE, own.sum() // tiling.wave)).tolist()
    spans = [*batch.shared, *(SharedSpan(index, 1, int(own_start[index]), int(positions[index])) for index in outliers)]
    own_start[outliers] = positions[outliers]

    if not spans:
        return DecodePlan(batch, np.empty((0, FIELDS), np.int32), own_start, np.zeros(len(positions), np.int32))
    work = sum([_ceil(size * tiling.group, tiling.queries) * (stop - start) for _, size, start, stop in spans])
    shortest = max(_MIN_PIECE, work // tiling.wave)
    parts, levels = [0] * len(positions), [0] * len(positions)
    cuts: list[int] = []  # five numbers for each piece: a tile's fields, but in tokens where that has queries
    for first, size, start, stop in spans:
        part, level = parts[first], levels[first]  # the same for the whole span, since spans nest
        allowed = MAX_PARTS - part - (MAX_LEVELS - level)  # each level below may need one
        pieces = min((stop - start + _GRAIN // 2) // shortest, allowed)
        length = _ceil(stop - start, pieces * _GRAIN) * _GRAIN if pieces > 1 else stop - start
        for at in range(start, stop, length):
            cuts += first, size, at, min(at + length, stop), part
            part += 1
        parts[first : first + size], levels[first : first + size] = [part] * size, [level + 1] * size
    table = np.array(cuts, np.int32).reshape(-1, FIELDS)
    runs = tiling.cut(table[:, 0], table[:, 1])
    tiles = table[runs[:, 0]]
    tiles[:, :2] = runs[:, 1:]
    return DecodePlan(batch, _longest_first(tiles), own_start, np.array(parts, np.int32))


def plan_prefill(step: ForwardBatch, tiling: Tiling) -> Ints:
    chunks = np.fromiter(chain(*step.chunks), np.int32).reshape(-1, 2)
    _, firsts, counts = tiling.cut(chunks[:, 0], chunks[:, 1]).T
    stops = step.positions[(firsts + counts - 1) // tiling.group] + 1
    return _longest_first(np.stack([firsts, counts, np.zeros_like(stops), stops, np.full_like(stops, WHOLE)], axis=1))


def _longest_first(tiles: Ints) -> Ints:
    """So that the last to start are quick."""
    return tiles[np.argsort(tiles[:, 2] - tiles[:, 3], kind="stable")]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
