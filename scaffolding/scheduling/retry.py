"""The retry policy: when a failed task is tried again, and the circuit breaker that backs a failing replica off."""

import asyncio
import logging
from dataclasses import dataclass

from scaffolding.errors import WorkerLost, WorkerUnavailable
from scaffolding.scheduling.replica import Declined, Replica

log = logging.getLogger("scaffolding")

MIN_BACKOFF = 0.25  # seconds that a replica gets no tasks after a fault; it doubles while the faults go on
MAX_BACKOFF = 8.0
MAX_RETRY_AFTER = 60.0
QUARANTINE_LOSSES = 2  # replicas that may die under one task before it is quarantined as a possible poison task
MAX_LOSSES = 4  # replicas that may die under one task before it fails
MAX_FREE_RETRIES = 64


@dataclass(slots=True)
class RetryState:
    """One task's failures so far. Three kinds are counted apart, because only the first is likely the task's own.

    - A transient fault uses up one of `retries`.
    - A replica's death counts towards `MAX_LOSSES`. A task that has seen `QUARANTINE_LOSSES` shares no replica with
      another such task, so that only the one that really kills replicas reaches the limit.
    - A task that a draining member declined, or that probed a replica known to be failing, gets a free retry.
    """

    retries: int
    faults: int = 0
    losses: int = 0
    free_retries: int = 0
    was_probe: bool = False  # The pool sets this for each attempt.

    @property
    def quarantined(self) -> bool:
        return self.losses >= QUARANTINE_LOSSES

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


def back_off(replica: Replica, error: WorkerUnavailable) -> None:
    """Give `replica` no tasks for a while after `error`, or for good after `WorkerLost`."""
    if replica.lost or replica.draining:
        return
    if isinstance(error, WorkerLost):
        replica.membership.mark_lost(replica, error)
        return
    loop = asyncio.get_running_loop()
    seconds = min(error.retry_after or 0, MAX_RETRY_AFTER)
    if replica.backoff:  # Tasks that fail together count as one fault, but a later one may ask for a longer wait.
        replica.backoff.cancel()
        seconds = max(seconds, replica.backoff.when() - loop.time())
    else:
        seconds = max(seconds, min(MIN_BACKOFF * 2 ** min(replica.faults, 16), MAX_BACKOFF))
        replica.faults += 1
        log.info("%s backs off for %.2f s: %s", replica.worker.name, seconds, error)
    replica.backoff = loop.call_later(seconds, _end_backoff, replica)


def _end_backoff(replica: Replica) -> None:
    replica.backoff = None
    replica.membership.offer_slots()
