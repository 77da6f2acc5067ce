"""The one place that decides when a task runs, on which replica, and whether it is tried again."""

import asyncio
import heapq
import itertools
import logging
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from scaffolding.errors import ConfigError, Overloaded, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.replica import Declined, Replica, Roster
from scaffolding.scheduling.router import Prefix, Reach, Router
from scaffolding.tools.source import OpenSources, ToolSource
from scaffolding.tracing.span import Span
from scaffolding.types.tasks import Delta
from scaffolding.worker import Worker

T = TypeVar("T")
log = logging.getLogger("scaffolding")

FIRST_REST = 0.25  # seconds that a replica is set aside after a fault; it doubles while the faults go on
LONGEST_REST = 8.0
LONGEST_RETRY_AFTER = 60.0
SUSPECT_LOSSES = 2  # replicas that die under a task before it is kept apart from others like it
MOST_LOSSES = 4  # and before it fails
MOST_EXCUSES = 64  # failed probes and hand-backs, which use up none of a task's retries
PATIENCE = 5.0  # seconds that a continuation waits for the replica with its prefix while another stands idle
_LOOK_AHEAD = 128  # waiting tasks that are searched for one whose prefix is on a replica with room


@dataclass(order=True, slots=True)
class _Waiter:
    path: tuple[int, ...]
    ticket: int
    slot: asyncio.Future[Replica] = field(compare=False)
    prefix: Prefix | None = field(compare=False)
    since: float = field(compare=False)  # on the loop's clock, for a continuation


class Pool:
    """Interchangeable replicas, and the tasks that wait for them. A cluster counts as its members of the moment.

    Runs take turns at the free slots, so a small run is not stuck behind a large one and none starves. Within a run
    the earliest branch goes first. A free slot goes to a task whose prefix that replica holds before any other.
    """

    def __init__(self, workers: Sequence[Worker], max_queued: int, retries: int) -> None:
        self.workers = list(workers)  # as they were given, so never empty: ask these for names and capabilities
        self.replicas: list[Replica] = []
        self.queued = 0
        self._max_queued, self._retries = max_queued, retries
        self._rosters: list[Roster] = [vars(each)["_roster"] for each in workers if "_roster" in vars(each)]
        self._fixed = [Replica(worker) for worker in workers if "_roster" not in vars(worker)]
        self._only = self._fixed[0] if self._fixed and len(workers) == 1 else None  # then there is nothing to route
        self._router = Router(self.replicas)
        self._queues: OrderedDict[Hashable, list[_Waiter]] = OrderedDict()  # a heap for each run, in turn order
        self._served = 0  # tasks admitted in the current turn
        self._passed = 0  # tasks admitted ahead of the one whose turn it is
        self._reminder: asyncio.TimerHandle | None = None
        self._suspects: set[asyncio.Task[Any] | None] = set()  # the callers of tasks that may be killing replicas
        self._apart: deque[asyncio.Future[Replica]] = deque()  # where those wait
        self._tickets = itertools.count()
        self._drained = asyncio.Event()
        self._growth: set[asyncio.Future[None]] = set()
        for roster in self._rosters:
            roster.watch(self._offered)
        self._offered(True)

    @property
    def capacity(self) -> int:
        """It changes as members join and leave. It is 1 with none, so that a task can wait for one."""
        return sum([replica.worker.capacity for replica in self.replicas if not replica.draining]) or 1

    @property
    def lost(self) -> WorkerLost | None:
        """Why no task can run, once every worker is lost and no cluster still waits for a member."""
        causes = [*(roster.absent for roster in self._rosters), *(replica.lost for replica in self._fixed)]
        return causes[0] if all(causes) else None

    async def call(
        self, run: Hashable, path: tuple[int, ...], work: Callable[[Worker], Awaitable[T]], source: Span | None = None
    ) -> T:
        """Wait for a slot, and hold it while `work` runs on its worker. `source` is the generation that it continues.

        Where `work` returns a count of tokens or a `Delta`, the replica's pace is measured by the token.
        """
        if (replica := self._only) is None:
            return await self._routed(run, path, work, source)
        if not self._queues and replica.open:
            replica.busy += 1
        else:
            await self._queue(run, path, None)
        try:
            outcome = await work(replica.worker)
        except WorkerUnavailable as error:
            self._set_aside(replica, error)
            raise
        else:
            replica.faults = 0
            return outcome
        finally:
            replica.busy -= 1
            if self._queues:
                self._dispatch()

    async def retrying(self, attempt: Callable[[], Awaitable[T]], *, repeatable: Callable[[], bool]) -> T:
        """Repeat `attempt`, which uses `call`, after passing faults. It need not sleep: failing replicas are set aside.

        A replica's death is rarely the task's doing, so deaths are counted apart from `retries`. A task that has seen
        several shares no replica with another such task, so that only one that kills goes on to `MOST_LOSSES`.
        """
        faults = losses = excuses = 0
        try:
            while True:
                try:
                    return await attempt()
                except WorkerUnavailable as error:
                    if not repeatable() or (isinstance(error, WorkerLost) and self.lost):
                        raise
                    if vars(error).pop("_excused", False) and excuses < MOST_EXCUSES:
                        excuses += 1
                    elif isinstance(error, WorkerLost) and self._retries:
                        if (losses := losses + 1) >= MOST_LOSSES:
                            raise WorkerLost(
                                f"{losses} replicas were lost while they ran this task, which may be the cause: {error}"
                            ) from error
                        if losses >= SUSPECT_LOSSES:
                            self._suspects.add(asyncio.current_task())
                    elif (faults := faults + 1) > self._retries:
                        raise
        finally:
            if losses:
                self._suspects.discard(asyncio.current_task())

    async def drained(self) -> None:
        """Wait until no task is queued."""
        while self.queued:
            self._drained.clear()
            await self._drained.wait()

    def resized(self) -> asyncio.Future[None]:
        """A future that ends when a member next joins or leaves. Cancel it when it is no longer awaited."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._growth.add(future)
        future.add_done_callback(self._growth.discard)
        return future

    def forget(self, run: Hashable) -> None:
        self._router.forget(run)

    async def _routed(
        self, run: Hashable, path: tuple[int, ...], work: Callable[[Worker], Awaitable[T]], source: Span | None
    ) -> T:
        suspect = bool(self._suspects) and asyncio.current_task() in self._suspects
        prefix = self._router.continuing(run, source) if source else None
        replica = None
        while replica is None:
            if suspect or self._queues or not (replica := self._router.place(run, prefix, Reach.SPILL)):
                replica = await self._queue(run, path, prefix, apart=suspect)
            else:
                self._occupy(replica)
            if replica.lost or replica.draining:  # it went between the grant and this task's turn on the loop
                self._release(replica, suspect)
                replica = None
        probe, clock = replica.probed, asyncio.get_running_loop().time
        began = clock()
        try:
            outcome = await work(replica.worker)
        except WorkerUnavailable as error:
            vars(error)["_excused"] = isinstance(error, Declined) or (probe and not isinstance(error, WorkerLost))
            self._set_aside(replica, error)
            raise
        else:
            if not replica.resting:  # or a task from before the fault would vouch for it
                replica.faults = 0
            size = outcome.completion_tokens if isinstance(outcome, Delta) else outcome
            replica.record(began, clock(), size if isinstance(size, int) else 1)
            self._router.wrote(run, path, replica, prefix)
            return outcome
        finally:
            self._release(replica, suspect)

    async def _queue(
        self, run: Hashable, path: tuple[int, ...], prefix: Prefix | None, *, apart: bool = False
    ) -> Replica:
        if self.queued >= self._max_queued:
            raise Overloaded(f"{self.queued} tasks are already waiting: start fewer at once, or raise max_queued.")
        loop = asyncio.get_running_loop()
        slot: asyncio.Future[Replica] = loop.create_future()
        if apart:
            self._apart.append(slot)
        else:
            waiter = _Waiter(path, next(self._tickets), slot, prefix, loop.time() if prefix else 0.0)
            heapq.heappush(self._queues.setdefault(run, []), waiter)
        self.queued += 1
        self._dispatch()
        try:
            return await slot
        except asyncio.CancelledError:
            if not slot.cancelled() and not slot.exception():  # the slot and the cancellation crossed
                self._release(slot.result(), apart)
            raise
        finally:
            self.queued -= 1
            if not self.queued:
                self._drained.set()

    def _occupy(self, replica: Replica) -> None:
        replica.busy += 1
        replica.probed = bool(replica.faults) and self._router.any_healthy()

    def _release(self, replica: Replica, suspect: bool) -> None:
        replica.busy -= 1
        replica.probed = False
        if suspect:
            replica.suspected = False
        self._offer(replica)

    def _offer(self, replica: Replica) -> None:
        if replica.roster:
            replica.roster.notify(changed=False)
        else:
            self._dispatch()

    def _offered(self, changed: bool) -> None:
        if changed:
            self.replicas[:] = [*self._fixed, *(each for roster in self._rosters for each in roster.replicas.values())]
            for future in self._growth:
                if not future.done():
                    future.set_result(None)
        if self._queues or self._apart:
            self._dispatch()

    def _dispatch(self) -> None:
        if self._apart:
            self._dispatch_apart()
        only = self._only
        while self._queues:
            run, queue = next(iter(self._queues.items()))
            slot, index = queue[0].slot, 0
            if slot.cancelled():
                pass
            elif only and only.open:
                only.busy += 1
                slot.set_result(only)
                self._served += 1
            elif not only and (match := self._match()):
                first, (run, index, replica) = run, match
                queue = self._queues[run]
                if replica:
                    self._occupy(replica)
                    queue[index].slot.set_result(replica)
                    self._served += 1
                    self._passed = 0 if run is first and not index else self._passed + 1
            elif (not only or only.lost) and (lost := self.lost):
                slot.set_exception(WorkerLost(str(lost)))
            else:
                return
            if index:
                del queue[index]
                heapq.heapify(queue)
            else:
                heapq.heappop(queue)
            if not queue:
                del self._queues[run]
                self._served = 0
            elif self._served * 16 >= (only.worker.capacity if only else self.capacity):
                self._queues.move_to_end(run)  # a turn is several tasks, since siblings run best together
                self._served = 0

    def _match(self) -> tuple[Hashable, int, Replica | None] | None:
        """The waiter that goes next, by its run and index, and where to: nowhere if it was cancelled."""
        if not self._router.any_room():
            return None
        loop = asyncio.get_running_loop()
        stuck = self._passed and self._passed > 4 * self.capacity  # the other replicas have turned over several times
        overdue = loop.time() - PATIENCE
        for least in (Reach.MOVE if stuck else Reach.STAY, Reach.SPILL):
            for run, index, waiter in itertools.islice(self._waiters(), _LOOK_AHEAD):
                if waiter.slot.cancelled():
                    return run, index, None
                reach = Reach.MOVE if least and waiter.prefix and waiter.since <= overdue else least
                if replica := self._router.place(run, waiter.prefix, reach):
                    return run, index, replica
        self._reminder = self._reminder or loop.call_later(PATIENCE / 4, self._remind)  # a slot stands idle
        return None

    def _waiters(self) -> Iterator[tuple[Hashable, int, _Waiter]]:
        for run, queue in self._queues.items():
            # A run's new samples all have one home, but each continuation may have its own.
            for index, waiter in enumerate(queue[: _LOOK_AHEAD // 4 if queue[0].prefix else 1]):
                yield run, index, waiter

    def _remind(self) -> None:
        self._reminder = None
        self._dispatch()

    def _dispatch_apart(self) -> None:
        while self._apart:
            slot = self._apart[0]
            if slot.cancelled():
                pass
            elif replica := self._router.quickest(apart=True):
                self._occupy(replica)
                replica.suspected = True
                slot.set_result(replica)
            elif lost := self.lost:
                slot.set_exception(WorkerLost(str(lost)))
            else:
                return
            self._apart.popleft()

    def _set_aside(self, replica: Replica, error: WorkerUnavailable) -> None:
        if replica.lost or replica.draining:
            return
        if isinstance(error, WorkerLost):
            replica.lost = error
            if replica.roster:
                replica.roster.on_lost(replica.worker, str(error))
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
        self._offer(replica)


class Scheduler:
    """A pool for each role. Roles with the same workers share a pool, and with it the workers' capacity."""

    def __init__(self, roles: Mapping[str, Sequence[Worker]], *, max_queued: int, retries: int) -> None:
        shared: dict[frozenset[int], Pool] = {}
        self.pools = {
            role: shared.setdefault(frozenset(map(id, workers)), Pool(workers, max_queued, retries))
            for role, workers in roles.items()
        }
        self.sources = OpenSources()
        self._max_queued, self._retries = max_queued, retries
        # Weak, since a program may make new tools for every run. A pool keeps its source, and so its key, alive.
        self._tool_pools: WeakValueDictionary[int, Pool] = WeakValueDictionary()

    def pool(self, role: str) -> Pool:
        if role not in self.pools:
            advice = f"pass roles={{{role!r}: worker}} to Scaffold, or --role {role}=SPEC to the command"
            raise ConfigError(f"No worker has the role {role!r}: {advice}.")
        return self.pools[role]

    def tool_pool(self, source: ToolSource) -> Pool:
        if (pool := self._tool_pools.get(id(source))) is None:
            pool = self._tool_pools[id(source)] = Pool([source], self._max_queued, self._retries)
        return pool

    def forget(self, run: Hashable) -> None:
        for pool in self.pools.values():
            pool.forget(run)
