"""`RayWorker`: it validates the arguments, requests resources, and starts and stops the actors."""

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
from scaffolding.types.base import check_count, check_type
from scaffolding.worker import Worker, placement
from scaffolding.workers.common.hosts import host_of
from scaffolding.workers.distributed.ray.actor import ReplicaActor, worker_from_spec
from scaffolding.workers.distributed.ray.resources import ResourceDemand, Resources, plan_resources, total
from scaffolding.workers.distributed.rpc.cluster import RpcCluster

with needs_extra("ray", "RayWorker"):
    import ray

    from scaffolding.workers.distributed.ray.connection import Lease
    from scaffolding.workers.distributed.ray.supervisor import Supervisor

log = logging.getLogger("scaffolding")


class RayWorker(RpcCluster):
    """Runs replicas of a worker as Ray actors. The scheduler treats each actor as one replica of the pool.

    `model` is either a spec, which each replica passes to `connect` with `reward` and `options`, or a function that
    each replica calls to make its worker. `cpus` and `gpus` are what one replica needs. By default there is one replica
    on each GPU, or a single one on CPUs, and workers that start together split the cluster evenly.

    It uses the Ray that the program has initialised, or joins `address` or `RAY_ADDRESS`, or starts a local cluster. It
    waits `wait` seconds for Ray to place a first replica, and tasks wait as long when no replica is left.
    """

    _demands: ClassVar["dict[RayWorker, ResourceDemand]"] = {}  # What this process's running workers have requested.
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
        self._supervisors: list[Supervisor] = []

    @property
    def name(self) -> str:
        return self._name

    def absence(self) -> str:
        cause = next(
            (str(supervisor.error) for supervisor in self._supervisors if supervisor.error), "See `ray status`."
        )
        return f"{self.name} has had no replica that answers for {self.wait:g} s. {cause}"

    async def start(self) -> None:
        lease = self._lease = Lease()
        self._placement = role, hosts = placement.get()  # A replica takes its key from its own environment, by this.
        if role == "generator" and hosts is not None and "api_key" not in self._options:
            hosts.add(host_of(self._model if isinstance(self._model, str) else ""))
        self._starting_now.add(self)
        try:
            await in_thread(partial(lease.open, self._address))
            nodes, free = await in_thread(partial(lease.run, _cluster_resources))
            demand = plan_resources(nodes, *self._wanted, sharers=len(self._starting_now), fixed=lease.is_local)
            self._demands[self] = demand
            if lease.is_local:
                self._check_fits(demand, nodes)
            fitting = min(demand.replicas, demand.max_replicas(nodes), demand.max_replicas([free]))
            if fitting < demand.replicas:
                log.warning("%s needs %s, and Ray has room for %d now. The rest wait.", self.name, demand, fitting)
            changed = asyncio.Event()
            actors = await in_thread(partial(lease.run, partial(self._create_actors, demand, lease.is_local)))
            self._supervisors = [Supervisor(actor, self, changed.set) for actor in actors]
            if not await self._wait_until(changed, lambda: any(each.placed for each in self._supervisors), self.wait):
                raise WorkerUnavailable(
                    f"Ray placed no replica of {self.name} in {self.wait:g} s. It needs {demand}; the cluster has "
                    f"{total(nodes)}, and had {free} free. Ask for less, or add nodes."
                )
            # Loading has no time limit, because it may include a download.
            await self._wait_until(changed, lambda: bool(self.members), None)
            await self._wait_until(
                changed, lambda: sum(bool(each.model) for each in self._supervisors) >= fitting, self.wait
            )
            self._name = next(each.model for each in self._supervisors if each.model)
        finally:
            self._starting_now.discard(self)

    async def close(self) -> None:
        lease, supervisors = self._lease, self._supervisors
        self._lease, self._supervisors = None, []
        self._demands.pop(self, None)
        try:
            await asyncio.gather(*(supervisor.close() for supervisor in supervisors))
        finally:
            await super().close()
            if lease:
                await in_thread(partial(lease.close, [supervisor.actor for supervisor in supervisors]))

    async def _wait_until(self, changed: asyncio.Event, reached: Callable[[], bool], seconds: float | None) -> bool:
        """Wait until `reached()`, or return False after `seconds`.

        Any replica's error is raised at once, because the others load the same model and would fail too.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    if error := next((supervisor.error for supervisor in self._supervisors if supervisor.error), None):
                        raise error
                    if reached():
                        return True
                    changed.clear()
                    await changed.wait()
        return False

    def _check_fits(self, demand: ResourceDemand, nodes: list[Resources]) -> None:
        others = [each for worker, each in self._demands.items() if worker is not self]
        held = total([Resources(each.replicas * each.cpus, each.replicas * each.gpus) for each in others])
        whole = total(nodes)
        if demand.max_replicas([Resources(whole.cpus - held.cpus, whole.gpus - held.gpus)]) < demand.replicas:
            taken = f", of which other Ray workers take {held}" if others else ""
            raise ConfigError(
                f"{self.name} needs {demand}, and this machine has {whole}{taken}. Ask for fewer replicas or less "
                "for each (fractions such as 0.5 share a device), or give the address of a larger cluster."
            )

    def _create_actors(self, demand: ResourceDemand, local: bool) -> list[Any]:
        factory = self._model
        if isinstance(factory, str):
            # Only a local cluster's actors share our working directory.
            spec, options = (factory, self._options) if local else _with_absolute_paths(factory, self._options)
            factory = partial(worker_from_spec, spec, reward=self._reward, **options)
        kind: Any = ray.remote(ReplicaActor)
        placed = kind.options(num_cpus=demand.cpus, num_gpus=demand.gpus, max_restarts=-1, enable_task_events=False)
        try:
            arguments = factory, self._reward, demand.cpus, demand.gpus, self._placement
            return [placed.remote(*arguments) for _ in range(demand.replicas)]
        except TypeError as error:
            raise ConfigError(
                f"Ray cannot send the factory or the options to its actors ({error.__cause__ or error}): "
                "make such objects inside the factory."
            ) from None


def _with_absolute_paths(spec: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The spec and options with absolute paths for the folders of the model and its adapters."""

    def absolute(source: Any) -> Any:
        return os.path.abspath(source) if isinstance(source, str | os.PathLike) and os.path.isdir(source) else source

    if isinstance(adapters := options.get("adapters"), Mapping):
        options = options | {"adapters": {name: absolute(source) for name, source in adapters.items()}}
    scheme, colon, model = ("", "", spec) if os.path.isdir(spec) else spec.partition(":")
    return scheme + colon + absolute(model), options


def _cluster_resources() -> tuple[list[Resources], Resources]:
    """The resources of each live node, and the total that is free now."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    *whole, free = (Resources(each.get("CPU", 0), each.get("GPU", 0)) for each in [*nodes, ray.available_resources()])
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
    elif model.lower().startswith(("ray:", "replay:")):  # A replay needs the launch order, which only the client knows.
        raise ConfigError(f"A {model.partition(':')[0].lower()}: worker cannot run on Ray: drop the first 'ray:'.")


def _check_amount(name: str, value: object, *, least: float) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise ConfigError(f"A replica's {name} must be a number of at least {least}, got {value!r:.60}")
    if 0 < value < 0.001 or (value > 1 and value % 1):
        raise ConfigError(f"A replica's {name} must be a whole number, or a fraction from 0.001 to 1; got {value}")
