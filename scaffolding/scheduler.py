"""The one place that decides when a task runs, on which replica, and whether it is tried again."""

import asyncio
import heapq
import itertools
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from scaffolding.errors import ConfigError, Overloaded, WorkerLost, WorkerUnavailable
from scaffolding.worker import Worker

T = TypeVar("T")
log = logging.getLogger("scaffolding")

FIRST_REST = 0.25  # seconds that a replica is set aside after a fault; it doubles while the faults go on
LONGEST_REST = 8.0
LONGEST_RETRY_AFTER = 60.0


@dataclass(eq=False, slots=True)
class Replica:
    worker: Worker
    busy: int = 0
    faults: int = 0  # rests since its last success
    resting: asyncio.TimerHandle | None = None
    lost: WorkerLost | None = None

    @property
    def open(self) -> bool:
        return self.busy < self.worker.capacity and not self.resting and not self.lost


@dataclass(order=True, slots=True)
class _Waiter:
    path: tuple[int, ...]
    ticket: int
    slot: asyncio.Future[Replica] = field(compare=False)


class Pool:
    """Interchangeable replicas, and the tasks that wait for them.

    Runs take turns at the free slots, so a small run is not stuck behind a large one and none starves. Within a run
    the earliest branch goes first. A run stays on one replica, which holds its prefix, and spills only while that
    replica is full or set aside.
    """

    def __init__(self, workers: Sequence[Worker], max_queued: int) -> None:
        self.replicas = [Replica(worker) for worker in workers]
        self.queued = 0
        self._max_queued = max_queued
        self._queues: OrderedDict[Hashable, list[_Waiter]] = OrderedDict()  # a heap for each run, in turn order
        self._served = 0  # tasks admitted in the current turn
        self._homes: dict[Hashable, Replica] = {}
        self._tickets = itertools.count()
        self._drained = asyncio.Event()

    @property
    def capacity(self) -> int:
        return sum(replica.worker.capacity for replica in self.replicas)

    async def call(self, run: Hashable, path: tuple[int, ...], work: Callable[[Worker], Awaitable[T]]) -> T:
        """Wait for a slot, and hold it while `work` runs on its worker."""
        replica = await self._acquire(run, path)
        try:
            outcome = await work(replica.worker)
        except WorkerUnavailable as error:
            self._set_aside(replica, error)
            raise
        else:
            replica.faults = 0
            return outcome
        finally:
            self._release(replica)

    async def drained(self) -> None:
        """Wait until no task is queued."""
        while self.queued:
            self._drained.clear()
            await self._drained.wait()

    def forget(self, run: Hashable) -> None:
        self._homes.pop(run, None)

    async def _acquire(self, run: Hashable, path: tuple[int, ...]) -> Replica:
        if not self._queues and (replica := self._take(run)):
            return replica
        if self.queued >= self._max_queued:
            raise Overloaded(f"{self.queued} tasks are already waiting: start fewer at once, or raise max_queued.")
        slot: asyncio.Future[Replica] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queues.setdefault(run, []), _Waiter(path, next(self._tickets), slot))
        self.queued += 1
        self._dispatch()
        try:
            return await slot
        except asyncio.CancelledError:
            if not slot.cancelled() and not slot.exception():  # the slot and the cancellation crossed
                self._release(slot.result())
            raise
        finally:
            self.queued -= 1
            if not self.queued:
                self._drained.set()

    def _take(self, run: Hashable) -> Replica | None:
        home = replica = self._homes.get(run)
        if replica is None or not replica.open:
            usable = (other for other in self.replicas if other.open)
            replica = min(usable, key=lambda other: other.busy / other.worker.capacity, default=None)
            if replica is None:
                return None
            if home is None or home.resting or home.lost:
                self._homes[run] = replica
        replica.busy += 1
        return replica

    def _release(self, replica: Replica) -> None:
        replica.busy -= 1
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queues:
            run, queue = next(iter(self._queues.items()))
            slot = queue[0].slot
            if slot.cancelled():
                pass
            elif replica := self._take(run):
                slot.set_result(replica)
                self._served += 1
            elif all(other.lost for other in self.replicas):
                slot.set_exception(WorkerLost(str(self.replicas[0].lost)))
            else:
                return
            heapq.heappop(queue)
            if not queue:
                del self._queues[run]
                self._served = 0
            elif self._served * 16 >= self.capacity:  # a turn is several tasks, since siblings run best together
                self._queues.move_to_end(run)
                self._served = 0

    def _set_aside(self, replica: Replica, error: WorkerUnavailable) -> None:
        if isinstance(error, WorkerLost):
            replica.lost = error
            return
        loop = asyncio.get_running_loop()
        seconds = min(error.retry_after or 0, LONGEST_RETRY_AFTER)
        if replica.resting:  # tasks that fail together are one fault, though a later one may ask for a longer wait
            replica.resting.cancel()
            seconds = max(seconds, replica.resting.when() - loop.time())
        else:
            seconds = max(seconds, min(FIRST_REST * 2 ** min(replica.faults, 16), LONGEST_REST))
            replica.faults += 1
            log.info("%s is set aside for %.2f s: %s", replica.worker.name, seconds, error)
        replica.resting = loop.call_later(seconds, self._wake, replica)

    def _wake(self, replica: Replica) -> None:
        replica.resting = None
        self._dispatch()


class Scheduler:
    """A pool for each role. Roles with the same workers share a pool, and with it the workers' capacity."""

    def __init__(self, roles: Mapping[str, Sequence[Worker]], *, max_queued: int, retries: int) -> None:
        shared: dict[frozenset[int], Pool] = {}
        self.pools = {
            role: shared.setdefault(frozenset(map(id, workers)), Pool(workers, max_queued))
            for role, workers in roles.items()
        }
        self._retries = retries

    def pool(self, role: str) -> Pool:
        if role not in self.pools:
            raise ConfigError(f"No worker has the role {role!r}: pass roles={{{role!r}: worker}} to Scaffold.")
        return self.pools[role]

    async def retrying(self, attempt: Callable[[], Awaitable[T]], *, repeatable: Callable[[], bool]) -> T:
        """Repeat `attempt` after passing faults. It need not sleep: the pool sets the failing replica aside."""
        for _ in range(self._retries):
            try:
                return await attempt()
            except WorkerUnavailable:
                if not repeatable():
                    raise
        return await attempt()

    def forget(self, run: Hashable) -> None:
        for pool in self.pools.values():
            pool.forget(run)
