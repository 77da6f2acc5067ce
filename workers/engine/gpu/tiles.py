"""Cuts a step's attention into tiles of about equal work. NumPy only.

A tile is a few neighbouring tokens of the step against one range of positions, and has five fields: first token, number
of tokens, start, stop, and which of its tokens' partial results it writes.
"""

from dataclasses import dataclass

import numpy as np

from scaffolding.workers.engine.cache import Ints
from scaffolding.workers.engine.sharing import MAX_LEVELS
from scaffolding.workers.engine.step import Batch, Shared, Step

FIELDS = 5
WHOLE = -1  # as a part: the tile sees all that its tokens attend to, and writes their output itself
MAX_PARTS = 24  # partial results for one sequence
_GRAIN = 64  # positions; a piece of a range is a multiple of this
_MIN_PIECE = 128


@dataclass(frozen=True)
class DecodePlan:
    """It stays right while its batch grows, since each sequence reads on from `own_start` by itself."""

    batch: Batch
    tiles: Ints  # [tiles, FIELDS]
    own_start: Ints  # [B]: the first position that no tile covers
    parts: Ints  # [B]: how many tiles cover the sequence


def plan_decode(batch: Batch, positions: Ints, tile_tokens: int, wanted_tiles: int) -> DecodePlan:
    """Long ranges are cut into pieces until there are about `wanted_tiles`, so that a small batch fills the GPU too."""
    own_start, parts = batch.own_start.copy(), np.zeros(len(positions), np.int32)
    levels = np.zeros(len(positions), np.int32)
    own = positions - own_start
    # One program reads a sequence's own tokens, so a sequence far above its fair share would hold up the rest.
    outliers = np.flatnonzero(own > 2 * max(2 * _MIN_PIECE, own.sum() // wanted_tiles)).tolist()
    spans = [*batch.shared, *(Shared(index, 1, int(own_start[index]), int(positions[index])) for index in outliers)]
    own_start[outliers] = positions[outliers]

    work = sum(_ceil(span.size, tile_tokens) * (span.stop - span.start) for span in spans)
    tiles = []
    for first, size, start, stop in spans:
        part = int(parts[first])  # the same for the whole span, since spans nest
        allowed = MAX_PARTS - part - (MAX_LEVELS - int(levels[first]))  # each level below may need one
        pieces = min(_ceil(stop - start, max(_MIN_PIECE, work // wanted_tiles)), allowed)
        length = _ceil(_ceil(stop - start, pieces), _GRAIN) * _GRAIN
        starts = range(start, stop, length)
        tiles += [
            (token, min(tile_tokens, first + size - token), at, min(at + length, stop), part + piece)
            for piece, at in enumerate(starts)
            for token in range(first, first + size, tile_tokens)
        ]
        parts[first : first + size] += len(starts)
        levels[first : first + size] += 1
    return DecodePlan(batch, np.array(tiles, np.int32).reshape(-1, FIELDS), own_start, parts)


def plan_prefill(step: Step, tile_tokens: int) -> Ints:
    """The longest tiles come first, so that the last to start are quick."""
    tiles = []
    for first, size in step.chunks:
        offset = int(step.positions[first]) - first
        for token in range(first, first + size, tile_tokens):
            end = min(token + tile_tokens, first + size)
            tiles.append((token, end - token, 0, offset + end, WHOLE))
    return np.array(sorted(tiles, key=lambda tile: -tile[3]), np.int32).reshape(-1, FIELDS)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
