"""The base of the Ray and MQTT workers: one worker that stands for a changing set of replicas."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from scaffolding.errors import ConfigError, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.pool import Pool
from scaffolding.scheduling.replica import Membership, Replica, ReplicaGroup
from scaffolding.types.base import check_count
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Capabilities, Emit, Worker

T = TypeVar("T")
log = logging.getLogger("scaffolding")


class Cluster(ReplicaGroup):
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
        self.membership = Membership(on_lost=lambda member, error: self.leave(member, str(error)))
        self._pool = Pool([self], max_queued=100_000, retries=3)  # for direct calls of `generate` and `score`
        self._pool.open()
        self._deadline: asyncio.TimerHandle | None = None
        self._joined: asyncio.Event | None = None
        self._has_capabilities = False

    @property
    def members(self) -> list[Worker]:
        """The members that take new tasks, in the order that they joined."""
        return [replica.worker for replica in self.membership.replicas.values() if not replica.draining]

    @property
    def capacity(self) -> int:  # type: ignore[override]
        """The sum over the current members. It is 1 when there are none, so that a task can wait for one."""
        return max(1, sum(member.capacity for member in self.members))

    def absence(self) -> str:
        """The message of the error after `wait` seconds with no member. Override it to say what to check."""
        return f"{self.name} has had no member for {self.wait:g} s."

    def join(self, member: Worker) -> None:
        """Give tasks to `member`, which has started. One that left may join again; one that is present is ignored.

        A member that can do less than the first one raises `ConfigError`, since tasks are checked against the first.
        """
        if id(member) in self.membership.replicas:
            return
        check_count(f"The capacity of {member.name}", member.capacity)
        if not self._has_capabilities:
            self.capabilities, self._has_capabilities = member.capabilities, True
        elif lacking := _abilities(self.capabilities) - _abilities(member.capabilities):
            raise ConfigError(f"{member.name} cannot join {self.name}: it lacks {', '.join(sorted(lacking))}.")
        self.membership.replicas[id(member)] = Replica(member, self.membership)
        self.membership.lost = None
        self._stop_waiting()
        if self._joined:
            self._joined.set()
        self.membership.members_changed()

    def drain(self, member: Worker) -> None:
        """Give `member` no new tasks, and let it finish those it has. Call `leave` when it has gone."""
        if replica := self.membership.replicas.get(id(member)):
            replica.draining = True
            self._shrunk()

    def leave(self, member: Worker, reason: str = "it left") -> None:
        """Forget `member`, if it is present. The member itself must end its tasks, by raising `WorkerLost` from them.

        A member that raises `WorkerLost` leaves without this call.
        """
        if replica := self.membership.replicas.pop(id(member), None):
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
        closed = self.membership.lost = WorkerLost(f"{self.name} is closed.")
        for replica in self.membership.replicas.values():
            replica.lost = closed
        self.membership.replicas.clear()
        self._stop_waiting()
        self._joined, self._has_capabilities = None, False
        self.membership.members_changed()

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
        if not (self._has_capabilities or self.membership.lost):
            raise ConfigError(f"{self.name} has not started: use it in `async with`.")
        run = object()
        try:
            return await self._pool.retrying(partial(self._pool.call, run, (), work), repeatable=repeatable)
        except WorkerLost as error:  # The caller's pool would drop this cluster for good, but members may still join.
            raise WorkerUnavailable(str(error)) from error
        finally:
            self._pool.forget(run)

    def _shrunk(self) -> None:
        if not (self.members or self._deadline or self.membership.lost):
            self._deadline = asyncio.get_running_loop().call_later(self.wait, self._give_up)
        self.membership.members_changed()

    def _give_up(self) -> None:
        self._deadline = None
        self.membership.lost = WorkerLost(self.absence())
        self.membership.members_changed()

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None


def _abilities(able: Capabilities) -> set[str]:
    """Everything that `able` declares, by the names that an error message uses."""
    general = {name for name, value in able if value is True} | able.sampling
    return general | {f"the adapter {name!r:.60}" for name in able.adapters}
