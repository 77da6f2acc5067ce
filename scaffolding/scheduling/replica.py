"""What the scheduler knows of each replica, and of a set of replicas that changes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakMethod

from scaffolding.errors import WorkerLost, WorkerUnavailable
from scaffolding.worker import Worker

_MEMORY = 0.9  # the weight that a replica's past keeps at each new timing


class Declined(WorkerUnavailable):
    """A draining member handed the task back unstarted, which is no fault of either."""


@dataclass(eq=False, slots=True)
class Replica:
    worker: Worker
    roster: "Roster | None" = None  # of the cluster that it is a member of
    busy: int = 0
    runs: int = 0  # whose home it is
    faults: int = 0  # rests since its last success
    resting: asyncio.TimerHandle | None = None
    lost: WorkerLost | None = None
    draining: bool = False
    probed: bool = False  # it has failed, and one task is finding out whether it still does
    suspected: bool = False  # it runs a task that may have killed other replicas
    seconds: float = 0.0  # with `tokens`, decaying sums over the tasks that it finished
    tokens: float = 0.0
    timed: float = 0.0  # when it last finished one, on the loop's clock

    @property
    def usable(self) -> bool:
        return not (self.resting or self.lost or self.draining)

    @property
    def open(self) -> bool:
        return self.busy < self.worker.capacity and not (self.resting or self.lost or self.draining)

    def record(self, began: float, ended: float, tokens: int) -> None:
        self.seconds = self.seconds * _MEMORY + ended - began
        self.tokens = self.tokens * _MEMORY + max(1, tokens)
        self.timed = ended


class Roster:
    """A cluster's replicas. Every pool that uses the cluster shares them, and with them their load and health."""

    def __init__(self) -> None:
        self.replicas: dict[int, Replica] = {}  # by the member's identity
        self.absent: WorkerLost | None = None  # set once the wait for a member has run out
        self.on_lost: Callable[[Worker, str], None] = lambda member, reason: None
        # Weak, since a cluster may outlive many scaffolds.
        self._pools: list[WeakMethod[Callable[[bool], None]]] = []

    def watch(self, pool: Callable[[bool], None]) -> None:
        self._pools = [*(each for each in self._pools if each()), WeakMethod(pool)]

    def notify(self, *, changed: bool) -> None:
        """Offer free slots to the pools, which take turns to be first. `changed` says that the members have."""
        pools = self._pools
        self._pools = pools[1:] + pools[:1]
        for reference in pools:
            if pool := reference():
                pool(changed)
