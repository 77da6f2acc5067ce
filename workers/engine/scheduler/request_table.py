"""Where each running sequence stands, in arrays by its row, so that a step needs no Python for each sequence."""

import numpy as np

from scaffolding.workers.engine.scheduler.batch import ON_DEVICE
from scaffolding.workers.engine.scheduler.radix_cache import Ints
from scaffolding.workers.engine.scheduler.sequence import Sequence


class RequestTable:
    """A sequence starts with all but its last token in the prefix tree. Each one that it feeds takes a slot here."""

    def __init__(self, count: int, context: int) -> None:
        self.free = list(reversed(range(count)))  # the last is the next to be taken
        self.positions = np.zeros(count, np.int32)  # of the next token to feed
        self._tokens = np.zeros(count, np.int32)  # that token, which only for a first step is not `ON_DEVICE`
        self._starts = np.zeros(count, np.int32)  # the first position fed
        self._lasts = np.zeros(count, np.int32)  # and the last that may be
        # [steps, rows]: in this order, the system backs only as much of it as the longest answer has reached.
        self._slots = np.empty((context, count), np.int32)

    def take(self, sequence: Sequence) -> int:
        row = self.free.pop()
        self.positions[row] = self._starts[row] = len(sequence.tokens) - 1
        self._tokens[row], self._lasts[row] = sequence.tokens[-1], sequence.max_length - 2
        return row

    def feed(self, rows: Ints, slots: Ints) -> tuple[Ints, Ints]:
        """Move `rows` on by a token each, which goes into `slots`. Returns those tokens and their positions."""
        tokens, positions = self._tokens[rows], self.positions[rows]
        self._slots[positions - self._starts[rows], rows] = slots
        self._tokens[rows], self.positions[rows] = ON_DEVICE, positions + 1
        return tokens, positions

    def exhausted(self, rows: Ints) -> list[int]:
        """Indices into `rows` of those that have reached their limit."""
        return np.flatnonzero(self.positions[rows] > self._lasts[rows]).tolist()

    def slots(self, row: int) -> Ints:
        return self._slots[: self.positions[row] - self._starts[row], row].copy()
