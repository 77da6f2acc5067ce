"""A worker that is really a changing set of replicas."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

from scaffolding.errors import ConfigError, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.replica import Replica, Roster
from scaffolding.scheduling.scheduler import Pool
from scaffolding.types.base import check_count
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Capabilities, Emit, Worker

T = TypeVar("T")
log = logging.getLogger("scaffolding")


class Cluster(Worker):
    """The base of workers whose members come and go. Every pool that holds one treats each member as a replica.

    A subclass finds members and reports them, on the event loop's thread, with `join`, `drain` and `leave`. It owns
    them: nothing here starts or closes a member. It never routes or retries, and does not write `generate` or `score`.

        async def start(self):
            ...                            # connect, and call `join` from now on as members appear
            await self.wait_for_members()  # capabilities are those of the first member

        async def close(self):
            ...                            # close the members and the connection
            await super().close()

    When the last member that takes tasks has gone, tasks wait for `wait` seconds, and a member that joins in that time
    serves them. After it they fail with `WorkerLost(self.absence())`, as do new ones until a member joins.
    """

    def __init__(self, *, wait: float = 30.0) -> None:
        if isinstance(wait, bool) or not isinstance(wait, int | float) or not 0 <= wait < math.inf:
            raise ConfigError(f"wait must be a number of seconds, got {wait!r:.60}")
        self.wait = wait
        self._roster = Roster()
        self._roster.on_lost = self.leave
        self._pool = Pool([self], max_queued=100_000, retries=3)  # for direct calls
        self._deadline: asyncio.TimerHandle | None = None
        self._joined: asyncio.Event | None = None
        self._described = False

    @property
    def members(self) -> list[Worker]:
        """Those that take new tasks, in the order that they joined."""
        return [replica.worker for replica in self._roster.replicas.values() if not replica.draining]

    @property
    def capacity(self) -> int:  # type: ignore[override]
        """Of the present members together. It is 1 with none, so that a task can wait for one."""
        return max(1, sum(member.capacity for member in self.members))

    def absence(self) -> str:
        """The message of the error after `wait` seconds with no member. Override it to say what to check."""
        return f"{self.name} has had no member for {self.wait:g} s."

    def join(self, member: Worker) -> None:
        """Give tasks to `member`, which has started. One that left may join again; one that is present is ignored.

        It raises `ConfigError` for a member that can do less than the first did, since tasks were checked against that.
        Lacking only images is no bar, as earlier releases take none: the cluster takes them while all members do.
        """
        if id(member) in self._roster.replicas:
            return
        check_count(f"The capacity of {member.name}", member.capacity)
        if not self._described:
            self.capabilities, self._described = member.capabilities, True
        elif (lacking := _abilities(self.capabilities) - _abilities(member.capabilities)) - {"images"}:
            raise ConfigError(f"{member.name} cannot join {self.name}: it lacks {', '.join(sorted(lacking))}.")
        self._roster.replicas[id(member)] = Replica(member, self._roster)
        self._roster.absent = None
        self._agree_on_images()
        self._stop_waiting()
        if self._joined:
            self._joined.set()
        self._roster.notify(changed=True)

    def drain(self, member: Worker) -> None:
        """Give `member` no new tasks, and let it finish those it has. Call `leave` when it has gone."""
        if replica := self._roster.replicas.get(id(member)):
            replica.draining = True
            self._shrunk()

    def leave(self, member: Worker, reason: str = "it left") -> None:
        """Forget `member`, if it is present. The member itself must end its tasks, by raising `WorkerLost` from them.

        A member that raises `WorkerLost` leaves without this call.
        """
        if replica := self._roster.replicas.pop(id(member), None):
            log.info("%s has left %s: %s", member.name, self.name, reason)
            replica.lost = WorkerLost(reason)
            self._shrunk()

    async def wait_for_members(self, count: int = 1, *, seconds: float | None = None) -> None:
        """Return once `count` members are present. After `seconds`, by default `wait`, raise `WorkerUnavailable`."""
        seconds = self.wait if seconds is None else seconds
        joined = self._joined = self._joined or asyncio.Event()
        try:
            async with asyncio.timeout(seconds):
                while len(self.members) < count:
                    joined.clear()
                    await joined.wait()
        except TimeoutError:
            few = f"{self.name} has only {len(self.members)} of {count} members after {seconds:g} s."
            raise WorkerUnavailable(few if self.members else self.absence()) from None

    async def close(self) -> None:
        """Forget all members and fail the tasks that wait. A subclass calls this last. It may start again later."""
        closed = self._roster.absent = WorkerLost(f"{self.name} is closed.")
        for replica in self._roster.replicas.values():
            replica.lost = closed
        self._roster.replicas.clear()
        self._stop_waiting()
        self._joined, self._described = None, False
        self._roster.notify(changed=True)

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        """For callers without a scaffold, such as a judge. It is routed and retried as a scaffold's task is."""
        emitted = False

        def passing(delta: Delta) -> None:
            nonlocal emitted
            emitted = True
            emit(delta)

        return await self._call(lambda member: member.generate(task, passing), repeatable=lambda: not emitted)

    async def score(self, task: ScoreTask) -> Score:
        return await self._call(lambda member: member.score(task), repeatable=lambda: True)

    async def _call(self, work: Callable[[Worker], Awaitable[T]], *, repeatable: Callable[[], bool]) -> T:
        if not (self._described or self._roster.absent):
            raise ConfigError(f"{self.name} has not started: use it in `async with`.")
        run = object()
        try:
            return await self._pool.retrying(lambda: self._pool.call(run, (), work), repeatable=repeatable)
        except WorkerLost as error:  # the caller's own pool would give up on us for good, though members may come
            raise WorkerUnavailable(str(error)) from error
        finally:
            self._pool.forget(run)

    def _agree_on_images(self) -> None:
        if members := self.members:
            images = all(member.capabilities.images for member in members)
            self.capabilities = self.capabilities.model_copy(update={"images": images})

    def _shrunk(self) -> None:
        self._agree_on_images()
        if not (self.members or self._deadline or self._roster.absent):
            self._deadline = asyncio.get_running_loop().call_later(self.wait, self._give_up)
        self._roster.notify(changed=True)

    def _give_up(self) -> None:
        self._deadline = None
        self._roster.absent = WorkerLost(self.absence())
        self._roster.notify(changed=True)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


def _abilities(able: Capabilities) -> set[str]:
    """The option `adapter` is nothing without the names, and earlier releases do not declare it."""
    general = {name for name, value in able if value is True} | able.sampling
    return (general - {"adapter"}) | {f"the adapter {name!r:.60}" for name in able.adapters}
