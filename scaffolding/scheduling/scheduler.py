"""The central scheduler: a pool for each role, and one for each source of tools."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

from scaffolding.errors import ConfigError, WorkerLost, WorkerUnavailable
from scaffolding.scheduling.pool import Pool
from scaffolding.tools.source import OpenSources, ToolSource
from scaffolding.worker import Worker


@dataclass(frozen=True)
class RoleStatus:
    """A snapshot of one role's workers and load."""

    workers: tuple[Worker, ...]
    capacity: int  # tasks that the workers take at once, which is known once they have started
    queued: int  # tasks that wait for a slot
    lost: WorkerLost | None  # set once none of the workers will answer again
    waiting_for: WorkerUnavailable | None  # the rate limit or outage that is holding its tasks back, if one is


class Scheduler:
    """Roles with the same workers share a pool. Pools that merely overlap still share each worker's capacity."""

    def __init__(
        self, roles: Mapping[str, Sequence[Worker]], *, max_queued: int, retries: int, patience: float
    ) -> None:
        by_workers: dict[frozenset[int], Pool] = {}
        self.pools = {
            role: by_workers.setdefault(frozenset(map(id, workers)), Pool(workers, max_queued, retries, patience))
            for role, workers in roles.items()
        }
        self.sources = OpenSources()
        self._distinct_pools = list(by_workers.values())
        self._max_queued, self._retries = max_queued, retries
        # These are weak, since a program may make new tools for every run. A pool keeps its source alive, so the
        # source's `id` is not reused while it is a key.
        self._tool_pools: WeakValueDictionary[int, Pool] = WeakValueDictionary()

    def open(self) -> None:
        """Call this once the workers have started."""
        for pool in self._distinct_pools:
            pool.open()

    def close(self) -> None:
        """Call this before the workers close."""
        for pool in (*self._distinct_pools, *self._tool_pools.values()):
            pool.close()

    def status(self) -> dict[str, RoleStatus]:
        return {
            role: RoleStatus(
                tuple(pool.workers),
                sum(each.capacity for each in pool.workers),
                pool.queued,
                pool.lost,
                pool.waiting_for,
            )
            for role, pool in self.pools.items()
        }

    def fault_since(self, began: float) -> WorkerUnavailable | None:
        """A fault that has held up some role's tasks since `began`, on the event loop's clock."""
        return next((fault for pool in self._distinct_pools if (fault := pool.fault_since(began))), None)

    def pool(self, role: str) -> Pool:
        if role not in self.pools:
            advice = f"pass roles={{{role!r}: worker}} to Scaffold, or --role {role}=SPEC to the command"
            raise ConfigError(f"No worker has the role {role!r}: {advice}.")
        return self.pools[role]

    def tool_pool(self, source: ToolSource) -> Pool:
        if (pool := self._tool_pools.get(id(source))) is None:
            pool = self._tool_pools[id(source)] = Pool([source], self._max_queued, self._retries)
            pool.open()
        return pool

    def forget(self, run: Hashable) -> None:
        for pool in self._distinct_pools:
            pool.forget(run)
