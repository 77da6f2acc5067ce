"""Divides wall-clock time among the questions that run concurrently."""

import time
from collections import deque
from collections.abc import Callable


class SharedClock:
    """Splits each interval evenly among the running questions, so that their shares sum to the total busy time.

    A question's own latency would be a poor cost, because it mostly measures how many others were in flight.
    """

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._started_at: dict[int, float] = {}
        # Time is accounted for only up to the latest stop. These questions started after that, in this order.
        self._waiting: deque[int] = deque()
        self._accounted_until = 0.0
        self._share = 0.0  # A question that had been running all along would have been charged this many seconds.
        self._share_at_start: dict[int, float] = {}  # This has an entry for each running question.

    def start(self, index: int) -> None:
        self._started_at[index] = self._now()
        self._waiting.append(index)

    def stop(self, index: int, latency: float) -> float:
        """Return the seconds charged to a question that ran for `latency` seconds.

        Call it in the order that questions ended. The call may come late, as when results wait for a slow grader.
        """
        ended_at = self._started_at[index] + latency
        while self._waiting and self._started_at[self._waiting[0]] <= ended_at:
            self._advance(self._started_at[self._waiting[0]])
            self._share_at_start[self._waiting.popleft()] = self._share
        self._advance(ended_at)
        del self._started_at[index]
        return self._share - self._share_at_start.pop(index)

    def _advance(self, until: float) -> None:
        if until > self._accounted_until:
            if self._share_at_start:
                self._share += (until - self._accounted_until) / len(self._share_at_start)
            self._accounted_until = until
