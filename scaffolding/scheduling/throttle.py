"""Adaptive rate control: how fast tasks may start on a backend that has been failing or refusing them.

Limits are usually on requests a second, which a limit on concurrency cannot follow when requests are short. So this
spaces the starts, and concurrency falls with them. Nothing here reads a clock or sets a timer.
"""

import math

_RAMP = 0.7  # After a pause, each gap between two starts is this share of the one before.
_WINDOW = 1.0  # the fewest seconds over which a rate is measured
_SAMPLE = 12  # the fewest starts from which a limit is inferred
_OVERLOAD = 0.35  # A smaller share of refusals may be noise, which slowing down would not cure.
_DECREASE = 0.92  # the rate after a refusal, as a share of the rate that was refused
_FEW = 4  # A burst of which no more was accepted shows only that the backend allows no bursts.
_CATCH_UP = 0.01  # Timers are coarse, so starts may make up this many seconds of lateness.


class Throttle:
    """Spaces the starts of one replica's tasks: a slow start after each pause, and a rate that follows the limit.

    The rate drops at a refusal and climbs back along a cubic curve, as in TCP CUBIC. So it stays just below the limit
    for a while, and then looks for a higher one ever faster.
    """

    def __init__(self, now: float, started: int) -> None:
        """`started` is how many tasks started just before the fault."""
        self.refused_pauses = 0  # pauses in a row before which the backend accepted nothing
        self._ceiling = self._refused_rate = math.inf  # in starts a second
        self._climb = _WINDOW  # the seconds that the rate takes to reach the ceiling again
        self._highest = self._gap = 0.0
        self._next_start = self._window_began = self._rate_set = self._resumed = now
        self._started, self._refused = started, 0  # in this window
        self._accepted = started  # since the last pause

    def is_idle(self, now: float) -> bool:
        """Whether the rate has climbed far past the last refusal, so that it holds nothing back any more."""
        return now - self._resumed > 8 * self._climb and self._gap < 1e-3

    def on_start(self, now: float) -> float:
        """Count a start, and return the seconds until the next one may come."""
        self._started, self._accepted = self._started + 1, self._accepted + 1
        self._next_start = max(self._next_start, now - _CATCH_UP) + 1 / self._rate(now)
        gap, self._gap = self._gap, self._gap * _RAMP
        return max(self._next_start - now, gap)

    def on_refusal(self, now: float) -> None:
        self._refused, self._accepted, self._refused_rate = self._refused + 1, self._accepted - 1, self._rate(now)

    def on_resume(self, now: float, pause: float, latency: float) -> None:
        """End a pause of `pause` seconds. The first start goes alone for the `latency` that a fault takes to show."""
        self.refused_pauses = self.refused_pauses + 1 if self._accepted <= 0 else 0
        self._accepted, self._gap = 0, min(max(latency, 0.005), 0.5)
        self._next_start = self._resumed = now
        seconds = now - self._window_began
        if seconds < _WINDOW or (self._ceiling == math.inf and self._started < _SAMPLE):
            return
        # A window in which nothing was accepted is an outage, and says nothing about the limit.
        if self._refused and (accepted := self._started - self._refused) > 0:
            overloaded = self._refused > _OVERLOAD * self._started
            # The longer a refusal makes us wait, the less often it pays to look for a higher limit.
            self._climb, self._rate_set = min(max(24 * pause**1.5, _WINDOW), 30), now
            if self._ceiling < math.inf:
                self._ceiling = max(accepted / seconds, self._refused_rate * (0.8 if overloaded else 1))
                self._highest = max(self._highest, self._ceiling)
                if self._ceiling < self._highest / 2:  # Slowing down has not helped, so the limit is measured afresh.
                    self._ceiling = math.inf
            elif overloaded:
                self._ceiling = self._highest = accepted / max(_WINDOW, seconds - pause)
                self._climb = 0.5 if accepted <= _FEW else self._climb
        self._window_began, self._started, self._refused = now, 0, 0

    def _rate(self, now: float) -> float:
        return self._ceiling * (1 + (1 - _DECREASE) * ((now - self._rate_set) / self._climb - 1) ** 3)
