"""The retry policy: which failed attempts count against a task, and when it is not tried again."""

import math
import sys
from dataclasses import dataclass

from scaffolding.errors import Outage, RateLimited, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.health import QUIET, Health
from scaffolding.scheduling.replica import Declined

PATIENCE = 300.0  # the default seconds to wait for a backend that serves nothing
_DOUBTFUL_PATIENCE = 0.2  # the share of it for a plain fault of several tasks, when others beside them succeeded
QUARANTINE_LOSSES = 2  # replicas that may die under one task before it is quarantined as a possible poison task
MAX_LOSSES = 4  # replicas that may die under one task before it fails
MAX_FREE_RETRIES = 64


@dataclass(eq=False, slots=True)
class RetryState:
    """One task's failures so far. Four kinds are counted apart, because only the first is likely the task's own.

    - A transient fault uses up one of `retries`.
    - A rate limit, an outage, or a fault that every task meets, is waited out. Yet a task that keeps meeting outages
      while others succeed fails after `patience` seconds, since it may be what a gateway chokes on.
    - A replica's death counts towards `MAX_LOSSES`. A task that has seen `QUARANTINE_LOSSES` shares no replica with
      another such task, so that only the one that really kills replicas reaches the limit.
    - A task that a draining member declined, or that probed a replica known to be failing, gets a free retry.
    """

    retries: int
    patience: float = 0.0
    faults: int = 0
    losses: int = 0
    free_retries: int = 0
    outages: int = 0
    suspect_outages: int = 0  # those between which the backend was working
    first_sent: float = math.inf  # This and the next two are on the event loop's clock.
    first_outage: float = math.inf
    last_outage: float = math.inf
    successes_seen: int = -1  # the pool's count at this task's last outage
    # The pool sets these for each attempt.
    was_probe: bool = False
    health: Health | None = None

    @property
    def quarantined(self) -> bool:
        return self.losses >= QUARANTINE_LOSSES

    def place(self, path: tuple[int, ...]) -> tuple[int, ...]:
        """Its place in its run's queue. An outage sends it to the back, so that it cannot block the other tasks."""
        return (sys.maxsize, self.outages, *path) if self.outages else path

    def waits_out(self, error: WorkerUnavailable) -> bool:
        """Whether `error` is the backend's, and so spends no retry."""
        if not (self.retries and self.patience) or isinstance(error, WorkerLost | Declined):
            return False
        return _blames_backend(error) or bool(self.health and self.health.fails_all)

    def count_outage_or_raise(self, error: WorkerUnavailable, now: float, successes: int) -> None:
        """Count an outage. `successes` is how many tasks the pool has finished."""
        if isinstance(error, RateLimited) or self.was_probe:
            return
        self.outages += 1
        # Either other tasks have finished since its last outage, or its own attempt ran for long before this one.
        self.suspect_outages += successes != self.successes_seen or now - self.last_outage > QUIET
        self.first_outage, self.last_outage, self.successes_seen = min(self.first_outage, now), now, successes
        waited = now - self.first_outage
        if self.suspect_outages > self.retries and waited > self.patience:
            raise error
        # Some servers answer 500 to a sample that they cannot parse, however often its seed is tried.
        others_succeeded = self.health is not None and self.health.last_success >= self.first_sent
        if (
            not _blames_backend(error)
            and others_succeeded
            and self.outages > self.retries
            and waited > _DOUBTFUL_PATIENCE * self.patience
        ):
            raise error

    def count_or_raise(self, error: WorkerUnavailable) -> None:
        """Count a failed attempt, and raise if the task may not have another."""
        lost = isinstance(error, WorkerLost)
        if (isinstance(error, Declined) or (self.was_probe and not lost)) and self.free_retries < MAX_FREE_RETRIES:
            self.free_retries += 1
        elif lost and self.retries:
            self.losses += 1
            if self.losses >= MAX_LOSSES:
                raise WorkerLost(
                    f"{self.losses} replicas were lost while they ran this task, which may be the cause: {error}"
                ) from error
        else:
            self.faults += 1
            if self.faults > self.retries:
                raise error


def _blames_backend(error: WorkerUnavailable) -> bool:
    """Whether the error itself says that the fault is the backend's, and not the task's."""
    return isinstance(error, Outage) or error.retry_after is not None
