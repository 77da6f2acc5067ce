"""Admission control: estimates the KV slots that running sequences will still need, to avoid preempting them.

Reserving every sequence's `max_tokens` would leave most of the cache empty, since most outputs are far shorter.
Reserving nothing would admit a large batch that grows in lockstep until half of it has to be preempted.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from scaffolding.workers.engine.scheduler.sequence import Sequence

_FIRST_GUESS = 1024  # the assumed output length in tokens, until real ones have been seen
_QUANTILE = 0.9


class OutputLengths:
    """The lengths of recent outputs. Those with `ignore_eos` are left out, since the model did not choose them."""

    def __init__(self) -> None:
        self._recent = deque([_FIRST_GUESS] * 8, maxlen=256)

    def record(self, sequence: Sequence) -> None:
        if sequence.started and not sequence.sampling.ignore_eos:
            self._recent.append(len(sequence.tokens) - sequence.input_length)

    def typical(self) -> int:
        """A length that most outputs stay within. A few that loop until a large limit must not set it for all."""
        recent = self._recent
        return min(sorted(recent)[int(len(recent) * _QUANTILE)], max(_FIRST_GUESS, 2 * sum(recent) // len(recent)))


class AdmissionEstimator:
    """Predicts the peak use of slots by a set of sequences. The scheduler builds one for each round of admission."""

    def __init__(self, typical_length: int, running: Iterable[Sequence], positions: list[int]) -> None:
        """`positions` holds the next position to decode for each row of the request table."""
        self._typical = typical_length
        self._steps: list[int] = []  # the decodes that each sequence is expected to need, at one slot each
        self._frees: list[int] = []  # the slots that each sequence holds alone now, and will free when it ends
        self._total = 0
        for sequence in running:
            node, position = sequence.node, positions[sequence.row]
            assert node is not None
            self.add(sequence, position, position - node.end + (len(node.tokens) if node.ref_count == 1 else 0))

    def add(self, sequence: Sequence, position: int, unshared: int) -> None:
        """Count a sequence that decodes `position` next, and holds `unshared` slots that no other sequence does."""
        steps = sequence.max_length - 1 - position
        if not sequence.sampling.ignore_eos:
            written = position + 1 - sequence.input_length
            steps = min(steps, max(self._typical - written, written // 2, 1))  # a long output tends to go on
        self._steps.append(steps)
        self._frees.append(unshared)
        self._total += steps

    def fits(self, available: int) -> bool:
        """Whether the peak fits `available` more slots. A peak can only come just before some sequence ends."""
        if self._total <= available:
            return True
        order = np.argsort(self._steps)
        steps, frees = np.array(self._steps)[order], np.array(self._frees)[order]
        alive = np.arange(len(steps), 0, -1)
        return bool((steps * alive - (np.cumsum(frees) - frees)).max() <= available)
