"""The client's side of one actor: it keeps the actor in the cluster through all of its lives."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from scaffolding.concurrency import cancel_and_wait, in_thread
from scaffolding.errors import ConfigError, ScaffoldingError, WorkerError
from scaffolding.scheduling.cluster import Cluster
from scaffolding.workers.distributed.rpc import Hello, Proxy
from scaffolding.workers.distributed.rpc.errors import error_of
from scaffolding.workers.distributed.rpc.messages import Failure, parsed

log = logging.getLogger("scaffolding")

_LOADS = 3  # that may fail in a row; the last life's memory may not be free at the first
_CLOSE_SECONDS = 5.0  # that a worker gets to close before it is killed
_MOST_UNSENT = 4096  # messages, which pile up for a frozen actor; the link makes up for dropped ones


class Keeper:
    """`changed` is called when `placed`, `model` or `error` may have changed."""

    def __init__(self, actor: Any, cluster: Cluster, changed: Callable[[], object]) -> None:
        self.actor = actor
        self.placed = False  # Ray has started its process
        self.model: str | None = None  # known once it has joined
        self.error: ScaffoldingError | None = None  # why the last load failed
        self._cluster, self._changed = cluster, changed
        self._proxy: Proxy | None = None
        self._task = asyncio.create_task(self._keep())

    async def close(self) -> None:
        """Let the worker close, if it answers. Killing the actor blocks, and is left to the caller."""
        answers = self._proxy and not (self._proxy.silent or self._proxy.lost)
        await cancel_and_wait([self._task])
        if answers:
            with suppress(RayError, WorkerError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await _call(self.actor.close)

    async def _keep(self) -> None:
        failures = 0
        try:
            while failures < _LOADS:
                await _call(self.actor.ping.options(max_task_retries=-1))  # waits for a place, and through restarts
                self.placed = True
                self._changed()
                try:
                    await self._serve(await self._load())
                    failures = 0
                except ScaffoldingError as error:
                    failures += 1
                    self.error = error
                    self._changed()
                    await self._restart()
            if ray.is_initialized():
                await in_thread(partial(ray.kill, self.actor))  # frees its place
        except Exception as error:  # of any kind, since a start waits until it hears of a member or an error
            self.error = WorkerError(f"Ray cannot run a replica of {self._cluster.name}: {str(error).strip()[-1500:]}")
            self._changed()
        log.warning("%s has lost a replica for good. %s", self._cluster.name, self.error)

    async def _load(self) -> Hello:
        try:
            loaded, data = await _call(self.actor.load)
        except RayError:
            raise WorkerError(
                f"A replica of {self._cluster.name} died while loading. It may have run out of memory: see Ray's logs."
            ) from None
        try:
            if loaded:
                return Hello.decode(data)
            failure = Failure.model_validate(parsed(data))
        except ValueError:
            raise ConfigError(
                f"The answer from a replica of {self._cluster.name} cannot be read: "
                "install the same release of Scaffolding on every node."
            ) from None
        raise error_of(failure, f"A replica of {self._cluster.name} failed to load")

    async def _serve(self, hello: Hello) -> None:
        """Carry messages until this life of the actor is over."""
        unsent: deque[bytes] = deque(maxlen=_MOST_UNSENT)
        queued = asyncio.Event()

        def send(message: bytes) -> None:
            unsent.append(message)
            queued.set()

        async def sending() -> None:  # one call at a time, since an async actor's calls may overtake each other
            while await queued.wait():
                messages = b"\n".join(unsent)
                unsent.clear()
                queued.clear()
                with suppress(RayError):  # `receive` hears of a death, and the link notices a loss
                    await _call(self.actor.send, messages)

        proxy = self._proxy = Proxy(hello, send, cluster=self._cluster)
        await proxy.start()
        self.model, self.error = hello.model, None
        self._changed()
        sender = asyncio.create_task(sending())
        try:
            while not proxy.lost and (replies := await _call(self.actor.receive)):
                for reply in replies.split(b"\n"):
                    proxy.receive(reply)
            if proxy.lost:  # its worker is dead in a process that lives
                await self._restart()
        except RayError:
            pass
        finally:
            proxy.lose("its process has ended")
            await cancel_and_wait([sender])

    async def _restart(self) -> None:
        with suppress(RayError):  # how a call that succeeds in this ends
            await _call(self.actor.restart)


async def _call(method: Any, *arguments: bytes) -> Any:
    if not ray.is_initialized():  # Ray would start a new cluster, with all its defaults
        raise WorkerError("the program has shut Ray down.")
    return await method.remote(*arguments)
