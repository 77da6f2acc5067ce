"""Cuts a step's attention into tiles of about equal work. NumPy only.

The queries of one key head are numbered token by token, `group` of them to a token. A tile is a run of those against
one range of positions. Its fields are: first query, number of queries, start, stop, and the partial result it writes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scaffolding.workers.engine.cache import Ints
from scaffolding.workers.engine.sharing import MAX_LEVELS
from scaffolding.workers.engine.step import Batch, Shared, Step

FIELDS = 5
WHOLE = -1  # as a part: the tile sees all that its queries attend to, and writes their output itself
MAX_PARTS = 24  # partial results for one sequence
_GRAIN = 64  # positions; a piece of a range is a multiple of this
_MIN_PIECE = 128


class Tiling(NamedTuple):
    group: int  # queries for each token
    queries: int  # in a tile, at most
    wave: int  # tiles that the GPU runs at once

    def cut(self, first: int, size: int) -> list[tuple[int, int]]:
        """`size` tokens from `first`, as runs of queries."""
        start, stop = first * self.group, (first + size) * self.group
        return [(at, min(self.queries, stop - at)) for at in range(start, stop, self.queries)]


@dataclass(frozen=True)
class DecodePlan:
    """It stays right while its batch grows, since each sequence reads on from `own_start` by itself."""

    batch: Batch
    tiles: Ints  # [tiles, FIELDS]
    own_start: Ints  # [B]: the first position that no tile covers
    parts: Ints  # [B]: how many tiles cover the sequence


def plan_decode(batch: Batch, positions: Ints, tiling: Tiling) -> DecodePlan:
    """Long ranges are cut into pieces, so that the tiles fill one wave and do not spill into a second."""
    own_start = batch.own_start.copy()
    own = positions - own_start
    # One program reads a sequence's own tokens, so a sequence far above its fair share would hold up the rest.
    outliers = np.flatnonzero(own > 2 * max(2 * _MIN_PIECE, own.sum() // tiling.wave)).tolist()
    spans = [*batch.shared, *(Shared(index, 1, int(own_start[index]), int(positions[index])) for index in outliers)]
    own_start[outliers] = positions[outliers]

    runs = [tiling.cut(span.first, span.size) for span in spans]
    work = sum(len(queries) * (span.stop - span.start) for span, queries in zip(spans, runs, strict=True))
    shortest = max(_MIN_PIECE, work // tiling.wave)
    parts, levels, tiles = [0] * len(positions), [0] * len(positions), []
    for (first, size, start, stop), queries in zip(spans, runs, strict=True):
        part, level = parts[first], levels[first]  # the same for the whole span, since spans nest
        allowed = MAX_PARTS - part - (MAX_LEVELS - level)  # each level below may need one
        pieces = max(1, min((stop - start + _GRAIN // 2) // shortest, allowed))
        length = _ceil(_ceil(stop - start, pieces), _GRAIN) * _GRAIN
        for at in range(start, stop, length):
            tiles += [(*run, at, min(at + length, stop), part) for run in queries]
            part += 1
        parts[first : first + size], levels[first : first + size] = [part] * size, [level + 1] * size
    return DecodePlan(batch, _longest_first(tiles), own_start, np.array(parts, np.int32))


def plan_prefill(step: Step, tiling: Tiling) -> Ints:
    tiles = []
    for first, size in step.chunks:
        offset = int(step.positions[first]) - first
        tiles += [
            (at, count, 0, offset + _ceil(at + count, tiling.group), WHOLE) for at, count in tiling.cut(first, size)
        ]
    return _longest_first(tiles)


def _longest_first(tiles: list[tuple[int, int, int, int, int]]) -> Ints:
    """So that the last to start are quick."""
    array = np.array(tiles, np.int32).reshape(-1, FIELDS)
    return array[np.argsort(array[:, 2] - array[:, 3], kind="stable")]


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
