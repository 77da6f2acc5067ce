"""The work of one forward pass: what the batcher hands to a runner."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaffolding.workers.common.token_array import Tokens
from scaffolding.workers.engine.scheduler.radix_cache import Ints
from scaffolding.workers.engine.scheduler.sequence import Sequence

ON_DEVICE = -1  # as a token: the one that the step before sampled for this row


class SharedSpan(NamedTuple):
    """Positions `start` to `stop` have the same slots in the `size` sequences from index `first` of a batch."""

    first: int
    size: int
    start: int
    stop: int


class PrefillChunk(NamedTuple):
    """`size` consecutive tokens of one prompt, from index `first` of a step."""

    first: int
    size: int


@dataclass(eq=False)
class DecodeBatch:
    """The sequences that decode together, ordered so that those with a common prefix are neighbours.

    One batch serves step after step until a sequence joins or leaves, so whatever is derived from it is paid for once.
    """

    sequences: list[Sequence]
    shared: list[SharedSpan]  # parents before children

    def filtered(self, kept: Container[Sequence]) -> "DecodeBatch":
        """Far quicker than arranging them anew."""
        stays = [sequence in kept for sequence in self.sequences]
        before = [0, *accumulate(stays)]
        shared = [
            SharedSpan(before[first], left, start, stop)
            for first, size, start, stop in self.shared
            if (left := before[first + size] - before[first]) > 1
        ]
        return DecodeBatch(list(compress(self.sequences, stays)), shared)

    @cached_property
    def rows(self) -> Ints:
        return np.array([sequence.row for sequence in self.sequences], np.int32)

    @cached_property
    def own_start(self) -> Ints:
        """For each sequence, the first position that it does not share."""
        starts = [0] * len(self.sequences)
        for first, size, _, stop in self.shared:
            starts[first : first + size] = [stop] * size
        return np.array(starts, np.int32)

    @cached_property
    def seeds(self) -> NDArray[np.int64]:
        return np.array([sequence.seed for sequence in self.sequences], np.int64)

    @cached_property
    def stop_masks(self) -> NDArray[np.int64]:
        return np.array([sequence.stop_mask for sequence in self.sequences], np.int64)

    @cached_property
    def token_arrays(self) -> list[Tokens]:
        return [sequence.tokens for sequence in self.sequences]


@dataclass(eq=False)
class ForwardBatch:
    """One token for each sequence of the batch, in its order, and then the prefill chunks.

    A layer writes all its keys and values before it attends. So a prompt's chunk, and the first decode of every sample
    of that prompt, can be in one step.
    """

    decode_batch: DecodeBatch
    chunks: list[PrefillChunk]
    prefilling: list[Sequence]  # whose prompt each chunk is of
    tokens: Ints
    rows: Ints
    positions: Ints
    slots: Ints  # where each token's keys and values go
    new_rows: list[tuple[int, Ints]]  # table rows to fill first, each with the slots of its prefix
    exhausted: list[int]  # indices into the batch of those that reach their limit with this step

    def spans(self, window: int | None) -> list[SharedSpan]:
        """All that the decodes attend to, shared spans first. Each sequence of a span sees the whole of it."""
        batch = self.decode_batch
        stops = (self.positions[: len(batch.sequences)] + 1).tolist()
        own = [SharedSpan(index, 1, start, stops[index]) for index, start in enumerate(batch.own_start.tolist())]
        if window is None:
            return [*batch.shared, *own]
        common, edges = [], []
        for first, size, start, stop in (*batch.shared, *own):
            starts = [max(start, each - window) for each in stops[first : first + size]]
            edge = min(max(starts), stop)  # before this, the sequences' windows differ
            common.append(SharedSpan(first, size, edge, stop))
            edges += [SharedSpan(index, 1, at, edge) for index, at in enumerate(starts, first)]
        return [span for span in (*common, *edges) if span.start < span.stop]
