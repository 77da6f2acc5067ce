"""A replica's circuit breaker, which pauses it after a fault and lets its load climb back afterwards."""

import asyncio
import logging
import math
from collections.abc import Callable

from scaffolding.errors import RateLimited, TimedOut, WorkerUnavailable
from scaffolding.scheduling.throttle import Throttle

log = logging.getLogger("scaffolding")

MIN_BACKOFF = 0.25  # seconds that a replica gets no tasks after a fault; it doubles while the faults go on
MAX_BACKOFF = 8.0
_LIMIT_BACKOFF = 0.1  # The pause after a rate limit grows slowly, since overshooting it wastes the allowance.
_LIMIT_GROWTH = 1.15
QUIET = 60.0  # seconds without a fault that end an outage, even if no task has finished yet


class Health:
    """What one replica's faults say about it. `on_open` is called when it can take a task again."""

    def __init__(self, on_open: Callable[[], None]) -> None:
        self.paused = False  # It is backing off after a fault.
        self.closed = False  # It takes no task now, because it is paused or between two spaced starts.
        self.faults = 0  # pauses since its last success
        self.successes = 0
        self.fails_all = False  # Several tasks have failed since its last success, so the fault is not one task's.
        self.last_fault: WorkerUnavailable | None = None
        self.failing_since = math.inf  # This and the next two are on the event loop's clock.
        self.paused_until = self.last_success = -math.inf
        self._on_open = on_open
        self._first_task: object = None
        self._latency = self._paused_at = 0.0
        self._recent_began, self._recent_starts = -math.inf, 0  # the starts of the last second or less
        self._throttle: Throttle | None = None
        self._timer: asyncio.TimerHandle | None = None

    def delayed_since(self, time: float) -> bool:
        """Whether a fault has held tasks back at any moment since `time`."""
        return self.paused_until >= time

    def outage_seconds(self, now: float) -> float:
        """How long it has served nothing, plus the wait that it has asked for."""
        asked = self.last_fault.retry_after if self.last_fault and self.paused else None
        return now - self.failing_since + (asked or 0)

    def on_start(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        if now - self._recent_began > 1:
            self._recent_began, self._recent_starts = now, 0
        self._recent_starts += 1
        if (throttle := self._throttle) is None:
            return
        if throttle.is_idle(now):
            self._throttle = None
        elif (gap := throttle.on_start(now)) > 1e-3:
            self.paused_until = now + gap
            self.closed, self._timer = True, loop.call_later(gap, self._open)

    def on_success(self) -> None:
        self.successes, self.last_success = self.successes + 1, asyncio.get_running_loop().time()
        # A task that began before a pause does not show that the replica has recovered, but it is progress.
        if self.faults:
            self.failing_since, self.fails_all, self._first_task = math.inf, False, None
            self.faults = self.faults if self.paused else 0

    def on_fault(self, error: WorkerUnavailable, task: object, latency: float, longest_pause: float) -> None:
        """Pause. Tasks that fail together count as one fault, but a later one may ask for a longer wait."""
        loop = asyncio.get_running_loop()
        now = loop.time()
        if now - self.paused_until > QUIET and not isinstance(error, TimedOut):
            self.failing_since = now
        self.failing_since, self.last_fault, self._latency = min(self.failing_since, now), error, latency
        self._first_task = self._first_task or task
        self.fails_all |= task is not self._first_task
        limited = isinstance(error, RateLimited)
        if self._throttle is None and (limited or (self.faults and not self.paused)):
            self._throttle = Throttle(now, self._recent_starts)
        if limited and self._throttle:
            self._throttle.on_refusal(now)
        until = now + min(error.retry_after or 0, longest_pause)
        if self.paused:
            until = max(until, self.paused_until)
        else:
            until = max(until, now + min(self._backoff(limited), MAX_BACKOFF))
            self.faults, self._paused_at = self.faults + 1, now
            log.info("Backing off for %.2f s: %s", until - now, error)
        if self._timer:
            self._timer.cancel()
        self.paused = self.closed = True
        self.paused_until, self._timer = until, loop.call_at(until, self._open)

    def _backoff(self, limited: bool) -> float:
        if limited and self._throttle:
            return _LIMIT_BACKOFF * _LIMIT_GROWTH ** min(self._throttle.refused_pauses, 64)
        return MIN_BACKOFF * 2.0 ** min(self.faults, 16)

    def _open(self) -> None:
        if self.paused and self._throttle:
            now = asyncio.get_running_loop().time()
            self._throttle.on_resume(now, now - self._paused_at, self._latency)
        self.paused = self.closed = False
        self._timer = None
        self._on_open()
