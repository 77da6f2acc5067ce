"""What runs in a replica's process: one worker behind the link's host.

Messages are JSON on one line, so a call carries several with newlines between them.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError
from scaffolding.rewards import FunctionReward
from scaffolding.worker import Worker
from scaffolding.workers.distributed.rpc import Host
from scaffolding.workers.distributed.rpc.errors import failure_of
from scaffolding.workers.distributed.rpc.messages import encode


class ReplicaActor:
    """Ray runs the constructor again after each death. It loads nothing, so that a model's error can be reported."""

    def __init__(self, factory: Callable[[], object], reward: bool, cpus: float, gpus: float) -> None:
        threads = max(1, int(cpus))
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if not gpus:  # or the engine would take one that Ray has given to another
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if torch := sys.modules.get("torch"):  # the factory's module has imported it already
            torch.set_num_threads(threads)
        self._factory, self._reward = factory, reward
        self._stack = AsyncExitStack()
        self._loading: asyncio.Task[Host] | None = None
        self._host: Host | None = None
        self._replies: list[bytes] = []
        self._replied = asyncio.Event()

    async def ping(self) -> None:
        pass

    async def load(self) -> tuple[bool, bytes]:
        """True and a `Hello`, or False and a `Failure`. A second call gives the outcome of the first."""
        self._loading = self._loading or asyncio.create_task(self._load())
        try:
            self._host = await self._loading
        except Exception as error:
            return False, encode(failure_of(error))
        return True, self._host.hello.encode()

    async def send(self, messages: bytes) -> None:
        if self._host:
            for message in messages.split(b"\n"):
                self._host.receive(message)

    async def receive(self) -> bytes:
        """Wait for replies. None come from a process that was restarted since `load`, and it says so with b""."""
        while self._host and not self._replies:
            self._replied.clear()
            await self._replied.wait()
        replies, self._replies = self._replies, []
        return b"\n".join(replies)

    async def close(self) -> None:
        await self._stack.aclose()

    async def restart(self) -> None:
        os._exit(1)  # Ray restarts only an actor that crashed

    async def _load(self) -> Host:
        worker = await in_thread(self._factory)
        if self._reward and callable(worker) and not isinstance(worker, Worker | type):
            worker = FunctionReward(worker)
        if not isinstance(worker, Worker):
            wanted = "a Worker or a function of a candidate" if self._reward else "an instance of Worker"
            raise ConfigError(f"A replica must be {wanted}; got {worker!r:.60}")
        await self._stack.enter_async_context(worker)
        name = f"{worker.name[-200:]} (pid {os.getpid()} on {socket.gethostname()})"
        return await self._stack.enter_async_context(Host(worker, self._reply, name=name))

    def _reply(self, client: str, message: bytes) -> None:
        self._replies.append(message)
        self._replied.set()
