"""Decides which recording each task of a run gets. It decides at launch, so that timing cannot change a replay."""

from collections import Counter
from collections.abc import Hashable, Sequence

from scaffolding.tracing.span import Span
from scaffolding.workers.replay.format import Recording


class SampleAssigner:
    """Numbers the generations of one run on one file. `spans` is the run's own list, which grows.

    Each input (a question, a prefix and an adapter) has its own count. A branch of the outermost controller that is
    slow to ask for its first sample has a number reserved for it, so that the k-th branch gets the k-th recording.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.assigned: dict[tuple[int, ...], Recording] = {}  # by the task's path
        self._spans = spans
        self._spans_read = 0
        self._counts = Counter[Hashable]()
        self._silent: dict[int, Span] = {}  # branches of the outermost controller that have not generated yet
        self._reserved: dict[tuple[Hashable, int], int] = {}  # by input and branch

    def next_index(self, key: Hashable, path: tuple[int, ...]) -> int:
        """The number of the task at `path` among the run's generations from the input `key`."""
        for span in self._spans[self._spans_read :]:
            if span.kind == "generate":
                self._silent.pop(span.path[0], None)
            elif span.kind == "controller" and len(span.path) == 1:
                self._silent[span.path[0]] = span
        self._spans_read = len(self._spans)
        for earlier in sorted(branch for branch in self._silent if branch < path[0]):
            if self._silent.pop(earlier).end is None:  # It is still running, so it may yet ask for a sample.
                self._reserved[key, earlier] = self._take(key)
        reserved = self._reserved.pop((key, path[0]), None)
        return self._take(key) if reserved is None else reserved

    def _take(self, key: Hashable) -> int:
        self._counts[key] += 1
        return self._counts[key] - 1
