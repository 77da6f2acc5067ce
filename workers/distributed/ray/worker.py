"""`RayWorker`: its arguments, what it asks of the cluster, and its start and end."""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError, WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.scheduling.cluster import Cluster
from scaffolding.types.base import check_count, check_type
from scaffolding.worker import Worker
from scaffolding.workers.distributed.ray.actor import ReplicaActor
from scaffolding.workers.distributed.ray.resources import Demand, Node, plan, total
from scaffolding.workers.specs import connect, scheme_of

with needs_extra("ray", "RayWorker"):
    import ray

    from scaffolding.workers.distributed.ray.connection import Lease
    from scaffolding.workers.distributed.ray.supervisor import Keeper

log = logging.getLogger("scaffolding")


class RayWorker(Cluster):
    """Replicas of a worker as Ray actors. Each is a replica in the scheduler's pool.

    `model` is a spec, which each replica passes to `connect` with `reward` and `options`, or a function that makes a
    worker there. `cpus` and `gpus` are what one replica needs. By default there is one replica on each GPU, or a
    single one on CPUs, and workers that start together split the cluster.

    It uses the Ray that the program has initialised, or joins `address` or `RAY_ADDRESS`, or starts a local cluster.
    It waits `wait` seconds for Ray to place a first replica, and tasks wait as long when none is left.
    """

    _demands: ClassVar["dict[RayWorker, Demand]"] = {}  # of this process's running workers
    _starting_now: ClassVar["set[RayWorker]"] = set()

    def __init__(
        self,
        model: str | Callable[[], object],
        /,
        *,
        replicas: int | None = None,
        cpus: float | None = None,
        gpus: float | None = None,
        address: str | None = None,
        reward: bool = False,
        wait: float = 120.0,
        **options: Any,
    ) -> None:
        super().__init__(wait=wait)
        _check_model(model, options)
        if replicas is not None:
            check_count("replicas", replicas)
        _check_amount("cpus", cpus, least=0.001)
        _check_amount("gpus", gpus, least=0)
        check_type("address", address, str, optional=True)
        if gpus is None and (device := options.get("device")):
            gpus = 0 if str(device) == "cpu" else 1
        self._model, self._options, self._reward, self._address = model, options, reward, address
        self._wanted = replicas, cpus, gpus
        self._name = model if isinstance(model, str) and "://" not in model else type(self).__name__
        self._lease: Lease | None = None
        self._keepers: list[Keeper] = []

    @property
    def name(self) -> str:
        return self._name

    def absence(self) -> str:
        cause = next((str(keeper.error) for keeper in self._keepers if keeper.error), "See `ray status`.")
        return f"{self.name} has had no replica that answers for {self.wait:g} s. {cause}"

    async def start(self) -> None:
        lease = self._lease = Lease()
        self._starting_now.add(self)
        try:
            await in_thread(partial(lease.open, self._address))
            nodes, free = await in_thread(partial(lease.run, _survey))
            demand = plan(nodes, *self._wanted, sharers=len(self._starting_now), fixed=lease.is_local)
            self._demands[self] = demand
            if lease.is_local:
                self._check_room(demand, nodes)
            room = min(demand.replicas, demand.room(nodes), demand.room([free]))
            if room < demand.replicas:
                log.warning("%s needs %s, and Ray has room for %d now. The rest wait.", self.name, demand, room)
            changed = asyncio.Event()
            actors = await in_thread(partial(lease.run, partial(self._create, demand, lease.is_local)))
            self._keepers = [Keeper(actor, self, changed.set) for actor in actors]
            if not await self._until(changed, lambda: any(each.placed for each in self._keepers), self.wait):
                raise WorkerUnavailable(
                    f"Ray placed no replica of {self.name} in {self.wait:g} s. It needs {demand}; the cluster has "
                    f"{total(nodes)}, and had {free} free. Ask for less, or add nodes."
                )
            await self._until(changed, lambda: bool(self.members), None)  # a download may take any time
            await self._until(changed, lambda: sum(bool(each.model) for each in self._keepers) >= room, self.wait)
            self._name = next(each.model for each in self._keepers if each.model)
        finally:
            self._starting_now.discard(self)

    async def close(self) -> None:
        lease, keepers = self._lease, self._keepers
        self._lease, self._keepers = None, []
        self._demands.pop(self, None)
        try:
            await asyncio.gather(*(keeper.close() for keeper in keepers))
        finally:
            await super().close()
            if lease:
                await in_thread(partial(lease.close, [keeper.actor for keeper in keepers]))

    async def _until(self, changed: asyncio.Event, reached: Callable[[], bool], seconds: float | None) -> bool:
        """False if the time runs out. A replica's error is raised: the others were given the same model."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if error := next((keeper.error for keeper in self._keepers if keeper.error), None):
                        raise error
                    if reached():
                        return True
                    changed.clear()
                    await changed.wait()
        return False

    def _check_room(self, demand: Demand, nodes: list[Node]) -> None:
        others = [each for worker, each in self._demands.items() if worker is not self]
        held = total([Node(each.replicas * each.cpus, each.replicas * each.gpus) for each in others])
        whole = total(nodes)
        if demand.room([Node(whole.cpus - held.cpus, whole.gpus - held.gpus)]) < demand.replicas:
            taken = f", of which other Ray workers take {held}" if others else ""
            raise ConfigError(
                f"{self.name} needs {demand}, and this machine has {whole}{taken}. Ask for fewer replicas or less "
                "for each (fractions such as 0.5 share a device), or give the address of a larger cluster."
            )

    def _create(self, demand: Demand, local: bool) -> list[Any]:
        factory = self._model
        if isinstance(factory, str):
            # Only our own cluster's actors run in our working directory.
            spec, options = (factory, self._options) if local else _anchored(factory, self._options)
            factory = partial(connect, spec, reward=self._reward, **options)
        kind: Any = ray.remote(ReplicaActor)
        placed = kind.options(num_cpus=demand.cpus, num_gpus=demand.gpus, max_restarts=-1, enable_task_events=False)
        try:
            return [placed.remote(factory, self._reward, demand.cpus, demand.gpus) for _ in range(demand.replicas)]
        except TypeError as error:
            raise ConfigError(
                f"Ray cannot send the factory or the options to its actors ({error.__cause__ or error}): "
                "make such objects inside the factory."
            ) from None


def _anchored(spec: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """With absolute paths for the folders of the model and its adapters."""

    def absolute(source: Any) -> Any:
        return os.path.abspath(source) if isinstance(source, str | os.PathLike) and os.path.isdir(source) else source

    if isinstance(adapters := options.get("adapters"), Mapping):
        options = options | {"adapters": {name: absolute(source) for name, source in adapters.items()}}
    scheme, colon, model = spec.partition(":") if scheme_of(spec) else ("", "", spec)
    return scheme + colon + absolute(model), options


def _survey() -> tuple[list[Node], Node]:
    """The living nodes, and what is free on all of them together."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    *whole, free = (Node(each.get("CPU", 0), each.get("GPU", 0)) for each in [*nodes, ray.available_resources()])
    return whole, free


def _check_model(model: object, options: dict[str, Any]) -> None:
    if isinstance(model, Worker):
        raise ConfigError("Each replica makes its own worker: give RayWorker a spec, or a function that makes one.")
    if callable(model):
        if options:
            raise ConfigError(f"RayWorker passes options only to a spec: set {', '.join(options)} in the factory.")
    elif not isinstance(model, str) or not model.strip():
        raise ConfigError(f"RayWorker takes a spec, as in ray:MODEL, or a function that makes a worker; got {model!r}")
    elif model.startswith("//"):
        raise ConfigError("Write ray:MODEL, and name the cluster apart: with --ray-address, or address= in Python.")
    elif (scheme := (scheme_of(model) or "").lower()) in ("ray", "replay"):  # a replay needs the run's launch order
        raise ConfigError(f"A {scheme}: worker cannot run on Ray: drop the first 'ray:'.")


def _check_amount(name: str, value: object, *, least: float) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise ConfigError(f"A replica's {name} must be a number of at least {least}, got {value!r:.60}")
    if 0 < value < 0.001 or (value > 1 and value % 1):
        raise ConfigError(f"A replica's {name} must be a whole number, or a fraction from 0.001 to 1; got {value}")
