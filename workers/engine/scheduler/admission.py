"""How much more memory the running sequences will need, so that admission does not cause preemption.

Leaving room for every `max_tokens` would keep most of the memory empty, as answers are mostly far shorter. Leaving none
would admit a crowd that grows in step, and then throw away half of it.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np

from scaffolding.workers.engine.scheduler.sequence import Sequence

_FIRST_GUESS = 1024  # tokens in an answer, until some have ended
_QUANTILE = 0.9


class OutputLengths:
    """Of recent answers."""

    def __init__(self) -> None:
        self._recent = deque([_FIRST_GUESS] * 8, maxlen=256)

    def note(self, sequence: Sequence) -> None:
        if sequence.started and not sequence.sampling.ignore_eos:
            self._recent.append(len(sequence.tokens) - sequence.input_length)

    def typical(self) -> int:
        return sorted(self._recent)[int(len(self._recent) * _QUANTILE)]


class AdmissionEstimator:
    def __init__(self, typical_length: int, running: Iterable[Sequence], positions: list[int]) -> None:
        """`positions` are by row."""
        self._typical = typical_length
        self._steps: list[int] = []  # that each sequence has yet to take, at one slot a step
        self._frees: list[int] = []  # slots that it holds alone now, which its end gives back
        self._total = 0
        for sequence in running:
            node, position = sequence.node, positions[sequence.row]
            assert node is not None
            self.add(sequence, position, position - node.end + (len(node.tokens) if node.ref_count == 1 else 0))

    def add(self, sequence: Sequence, position: int, alone: int) -> None:
        steps = sequence.max_length - 1 - position
        if not sequence.sampling.ignore_eos:
            written = position + 1 - sequence.input_length
            steps = min(steps, max(self._typical - written, written // 2, 1))  # a long answer tends to go on
        self._steps.append(steps)
        self._frees.append(alone)
        self._total += steps

    def fits(self, available: int) -> bool:
        """Use peaks just before some sequence ends, when those that ended earlier have given back their slots."""
        if self._total <= available:
            return True
        order = np.argsort(self._steps)
        steps, frees = np.array(self._steps)[order], np.array(self._frees)[order]
        alive = np.arange(len(steps), 0, -1)
        return bool((steps * alive - (np.cumsum(frees) - frees)).max() <= available)
