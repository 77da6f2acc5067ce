"""Which recording each task of one run gets. It is decided at launch, before any queue, so timing has no say."""

from collections import Counter
from collections.abc import Hashable, Sequence

from scaffolding.tracing.span import Span
from scaffolding.workers.replay.format import Recording


class Dealer:
    """The state of one run on one file. `spans` is the run's own list, which grows."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.dealt: dict[tuple[int, ...], Recording] = {}  # by the task's path
        self._spans = spans
        self._read = 0
        self._drawn = Counter[Hashable]()
        self._idle: dict[int, Span] = {}  # branches of the outermost controller that have asked no worker for text yet
        self._held: dict[tuple[Hashable, int], int] = {}  # by input and branch

    def draw(self, start: Hashable, path: tuple[int, ...]) -> int:
        """This task's number among the run's generations from the input `start`."""
        for span in self._spans[self._read :]:
            if span.kind == "generate":
                self._idle.pop(span.path[0], None)
            elif span.kind == "controller" and len(span.path) == 1:
                self._idle[span.path[0]] = span
        self._read = len(self._spans)
        for late in sorted(branch for branch in self._idle if branch < path[0]):
            if self._idle.pop(late).end is None:  # launched earlier, and still waiting for something: keep its turn
                self._held[start, late] = self._next(start)
        held = self._held.pop((start, path[0]), None)
        return self._next(start) if held is None else held

    def _next(self, start: Hashable) -> int:
        self._drawn[start] += 1
        return self._drawn[start] - 1
