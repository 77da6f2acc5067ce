"""`ReportThrottle`: limits the rate of progress reports on running requests."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class ReportThrottle(Generic[T]):
    """Visits the items round-robin, a few in each step. Reporting a large batch at once would leave the GPU waiting."""

    def __init__(self, items: Callable[[], Iterable[T]], *, seconds_each: float, shortest_round: float = 0.0) -> None:
        self._items = items
        self._seconds_each = seconds_each
        self._shortest_round = shortest_round
        self._left: list[T] = []  # the rest of the current round, in reverse order
        self._next_round = self._last = 0.0

    def due(self, now: float) -> list[T]:
        """The items to report now: one for each `seconds_each` that has passed. Some may have ended in the meantime."""
        if not (count := int((now - self._last) / self._seconds_each)):
            return []
        self._last = now
        if not self._left and now >= self._next_round:
            self._left, self._next_round = list(self._items())[::-1], now + self._shortest_round
        return [self._left.pop() for _ in range(min(count, len(self._left)))]
