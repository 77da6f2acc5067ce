"""A worker's load and health, which every pool that uses the worker shares."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from scaffolding.errors import WorkerLost, WorkerUnavailable
from scaffolding.scheduling.health import Health
from scaffolding.worker import Worker

_DECAY = 0.9  # the weight that a replica's earlier timings keep when a new one is added


class Declined(WorkerUnavailable):
    """A draining member returned the task without starting it. This counts against neither the task nor the member."""


@dataclass(eq=False, slots=True)
class Replica:
    """The scheduler's state for one worker."""

    worker: Worker
    membership: "Membership"
    busy: int = 0  # tasks in flight, from all pools
    runs: int = 0  # runs that send their new samples here
    health: Health = field(init=False)
    lost: WorkerLost | None = None
    draining: bool = False
    probing: bool = False  # It has failed, and a single task is testing whether it has recovered.
    quarantined: bool = False  # It runs a task that may have killed other replicas.
    seconds: float = 0.0  # This and `tokens` are decaying sums over the tasks that it has finished.
    tokens: float = 0.0
    last_finished: float = 0.0  # on the event loop's clock

    def __post_init__(self) -> None:
        self.health = Health(self.membership.offer_slots)

    @property
    def usable(self) -> bool:
        return not (self.health.paused or self.lost or self.draining)

    @property
    def has_free_slot(self) -> bool:
        return self.busy < self.worker.capacity and not (self.health.closed or self.lost or self.draining)

    def occupy(self) -> None:
        self.busy += 1
        self.health.on_start()

    def on_fault(self, error: WorkerUnavailable, task: object, latency: float, longest_pause: float) -> None:
        """Take no tasks for a while after `error`, or for good after `WorkerLost`."""
        if self.lost or self.draining:
            return
        if isinstance(error, WorkerLost):
            self.membership.mark_lost(self, error)
        else:
            self.health.on_fault(error, task, latency, longest_pause)

    def record_timing(self, began: float, ended: float, tokens: int) -> None:
        self.seconds = self.seconds * _DECAY + ended - began
        self.tokens = self.tokens * _DECAY + max(1, tokens)
        self.last_finished = ended


class Subscriber(Protocol):
    """What a membership needs of a pool."""

    def dispatch(self) -> None: ...

    def refresh_replicas(self) -> None: ...


class Membership:
    """The replicas behind one worker, and the pools that use them.

    A plain worker has exactly one replica. A cluster has one for each of its current members.
    """

    def __init__(self, on_lost: Callable[[Worker, WorkerLost], None] | None = None) -> None:
        """`on_lost` is told of each member that raises `WorkerLost`."""
        self.replicas: dict[int, Replica] = {}  # by the `id` of the member
        self.lost: WorkerLost | None = None  # set when there is no replica, and none is expected
        self.pools: list[Subscriber] = []
        self._on_lost = on_lost

    def mark_lost(self, replica: Replica, error: WorkerLost) -> None:
        replica.lost = error
        if self._on_lost:
            self._on_lost(replica.worker, error)
        else:
            self.lost = error

    def offer_slots(self) -> None:
        """Let the pools dispatch their waiting tasks. They take turns to go first, so that none starves."""
        pools = self.pools
        if len(pools) > 1:
            self.pools = pools[1:] + pools[:1]
        for pool in pools:
            pool.dispatch()

    def members_changed(self) -> None:
        for pool in self.pools:
            pool.refresh_replicas()
        self.offer_slots()


class ReplicaGroup(Worker):
    """A worker that stands for several replicas. `Cluster` implements it."""

    membership: Membership


# A replica holds timers and wakes futures, so pools can share one only on the same event loop.
_plain_workers: WeakValueDictionary[tuple[int, asyncio.AbstractEventLoop], Membership] = WeakValueDictionary()


def membership_of(worker: Worker) -> Membership:
    """The membership that all pools share for `worker`, so that its capacity holds across roles and scaffolds."""
    if isinstance(worker, ReplicaGroup):
        return worker.membership
    key = id(worker), asyncio.get_running_loop()
    membership = _plain_workers.get(key)
    if membership is None or not membership.pools:  # The worker may have been restarted since its last pool closed.
        membership = _plain_workers[key] = Membership()
        membership.replicas[id(worker)] = Replica(worker, membership)
    return membership
