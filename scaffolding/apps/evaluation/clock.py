"""Divides wall-clock time among the questions that run concurrently."""

import time
from collections.abc import Callable


class SharedClock:
    """Splits each interval evenly among the running questions, so that their shares sum to the total busy time.

    A question's own latency would be a poor cost, because it mostly measures how many others were in flight.
    """

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._running = 0
        self._updated = now()
        self._share = 0.0  # This is the seconds that a question would have been charged had it run from the start.

    def start(self) -> float:
        """Count one more running question, and return a mark to pass to `stop`."""
        return self._advance(+1)

    def stop(self, mark: float) -> float:
        """Return the seconds charged to the question that started at `mark`."""
        return self._advance(-1) - mark

    def _advance(self, change: int) -> float:
        now = self._now()
        if self._running:
            self._share += (now - self._updated) / self._running
        self._updated = now
        self._running += change
        return self._share
