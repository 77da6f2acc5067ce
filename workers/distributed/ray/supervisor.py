"""The driver's supervisor of one actor: it loads the model, carries RPC messages, and repeats that after a crash."""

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
from scaffolding.workers.distributed.rpc import Hello, RpcClient, VersionMismatch
from scaffolding.workers.distributed.rpc.errors import decode_error
from scaffolding.workers.distributed.rpc.messages import ErrorInfo, parse_json

log = logging.getLogger("scaffolding")

# The loads that may fail in a row. The first may fail only because the dead process's GPU memory is not yet free.
_MAX_LOAD_FAILURES = 3
_CLOSE_SECONDS = 5.0  # A worker gets this long to close before its actor is killed.
# Messages pile up for a frozen actor, so only this many are kept. The RPC protocol recovers from dropped ones.
_MAX_UNSENT = 4096


class Supervisor:
    """Keeps `actor` in `cluster` across restarts. It calls `on_change` when `placed`, `model` or `error` is set."""

    def __init__(self, actor: Any, cluster: Cluster, on_change: Callable[[], object]) -> None:
        self.actor = actor
        self.placed = False  # Whether Ray has started the actor's process.
        self.model: str | None = None  # The model's name, once the actor has joined.
        self.error: ScaffoldingError | None = None  # Why the last load failed.
        self._cluster, self._on_change = cluster, on_change
        self._client: RpcClient | None = None
        self._task = asyncio.create_task(self._supervise())

    async def close(self) -> None:
        """Close the actor's worker, if the actor responds. The caller kills the actor, because `ray.kill` blocks."""
        answers = self._client and not (self._client.silent or self._client.lost)
        await cancel_and_wait([self._task])
        if answers:
            with suppress(RayError, WorkerError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await _call(self.actor.close)

    async def _supervise(self) -> None:
        failures = 0
        try:
            while failures < _MAX_LOAD_FAILURES:
                # With unlimited retries, this waits until Ray has placed or restarted the actor.
                await _call(self.actor.ping.options(max_task_retries=-1))
                self.placed = True
                self._on_change()
                try:
                    await self._serve(await self._load())
                    failures = 0
                except ScaffoldingError as error:
                    failures += 1
                    self.error = error
                    self._on_change()
                    await self._restart()
            if ray.is_initialized():
                await in_thread(partial(ray.kill, self.actor))  # This frees its CPUs and GPUs.
        # Any error must be reported, because `RayWorker.start` waits for either a member or an error.
        except Exception as error:
            self.error = WorkerError(f"Ray cannot run a replica of {self._cluster.name}: {str(error).strip()[-1500:]}")
            self._on_change()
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
            info = ErrorInfo.model_validate(parse_json(data))
        except VersionMismatch as error:
            raise ConfigError(f"A replica of {self._cluster.name} is refused: {error}.") from None
        except ValueError:
            raise ConfigError(
                f"The answer from a replica of {self._cluster.name} cannot be read: "
                "install the same release of Scaffolding on every node."
            ) from None
        raise decode_error(info, f"A replica of {self._cluster.name} failed to load")

    async def _serve(self, hello: Hello) -> None:
        """Carry messages between an `RpcClient` and the actor until the actor's current process ends."""
        unsent: deque[bytes] = deque(maxlen=_MAX_UNSENT)
        queued = asyncio.Event()

        def send(message: bytes) -> None:
            unsent.append(message)
            queued.set()

        # Only one call is in flight, because calls to an async actor may overtake each other.
        async def send_batches() -> None:
            while await queued.wait():
                messages = b"\n".join(unsent)
                unsent.clear()
                queued.clear()
                with suppress(RayError):  # The `receive` call notices a death, and heartbeats a lost message.
                    await _call(self.actor.send, messages)

        client = self._client = RpcClient(hello, send, cluster=self._cluster)
        await client.start()
        self.model, self.error = hello.model, None
        self._on_change()
        sender = asyncio.create_task(send_batches())
        try:
            while not client.lost and (replies := await _call(self.actor.receive)):
                for reply in replies.split(b"\n"):
                    client.receive(reply)
            if client.lost:  # The worker is lost but its process is alive.
                await self._restart()
        except RayError:
            pass
        finally:
            client.mark_lost("its process has ended")
            await cancel_and_wait([sender])

    async def _restart(self) -> None:
        with suppress(RayError):  # The process exits during the call, so success looks like an error.
            await _call(self.actor.restart)


async def _call(method: Any, *arguments: bytes) -> Any:
    if not ray.is_initialized():  # The call would silently start a new cluster with Ray's defaults.
        raise WorkerError("the program has shut Ray down.")
    return await method.remote(*arguments)
