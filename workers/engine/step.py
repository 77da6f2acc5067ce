"""The work of one forward pass: what the batcher hands to a runner."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scaffolding.workers.engine.cache import Ints
from scaffolding.workers.engine.sequence import Sequence

ON_DEVICE = -1  # as a token: the one that the step before sampled for this row


class Shared(NamedTuple):
    """Positions `start` to `stop` have the same slots in the `size` sequences from index `first` of a batch."""

    first: int
    size: int
    start: int
    stop: int


class Chunk(NamedTuple):
    """`size` consecutive tokens of one prompt, from index `first` of a step."""

    first: int
    size: int


@dataclass(eq=False)
class Batch:
    """The sequences that decode together, ordered so that those with a common prefix are neighbours.

    One batch serves step after step until a sequence joins or leaves, so whatever is derived from it is paid for once.
    """

    sequences: list[Sequence]
    shared: list[Shared]  # parents before children

    @cached_property
    def rows(self) -> Ints:
        return np.array([sequence.row for sequence in self.sequences], np.int32)

    @cached_property
    def own_start(self) -> Ints:
        """For each sequence, the first position that it does not share."""
        start = np.zeros(len(self.sequences), np.int32)
        for span in self.shared:
            start[span.first : span.first + span.size] = span.stop
        return start

    @cached_property
    def seeds(self) -> NDArray[np.int64]:
        return np.array([sequence.seed for sequence in self.sequences], np.int64)


@dataclass(eq=False)
class Step:
    """One token for each sequence of the batch, in its order, and then the prefill chunks.

    A layer writes all its keys and values before it attends. So a prompt's chunk, and the first decode of every sample
    of that prompt, can be in one step.
    """

    batch: Batch
    chunks: list[Chunk]
    tokens: Ints
    rows: Ints
    positions: Ints
    slots: Ints  # where each token's keys and values go
    new_rows: list[tuple[int, Ints]]  # table rows to fill first, each with the slots of its prefix
