"""The Ray actor: the code that runs in a replica's process, with one worker behind an `RpcServer`.

RPC messages are single lines of JSON, so one actor call carries several, separated by newlines.
"""

import asyncio
import os
import pkgutil
import socket
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from scaffolding.concurrency import in_thread
from scaffolding.errors import ConfigError
from scaffolding.rewards import FunctionReward
from scaffolding.worker import Placement, Worker, placement
from scaffolding.workers.distributed.rpc import RpcServer
from scaffolding.workers.distributed.rpc.errors import encode_error
from scaffolding.workers.distributed.rpc.messages import encode


def worker_from_spec(spec: str, /, **options: Any) -> object:
    """The factory for a `RayWorker` that was given a spec. It runs in the replica's process.

    A replica is a program of its own that can run any backend. Like a user's program, it enters through the public
    `connect`, which it looks up by name because `connect` sits above the backends, this one included.
    """
    return pkgutil.resolve_name("scaffolding.workers:connect")(spec, **options)


class ReplicaActor:
    """Ray reruns the constructor after each crash. The model is loaded by `load`, which can report its error."""

    def __init__(
        self, factory: Callable[[], object], reward: bool, cpus: float, gpus: float, placed: Placement
    ) -> None:
        threads = max(1, int(cpus))
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if not gpus:  # Otherwise the engine would take a GPU that Ray gave to another actor.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        # If the factory's module has already imported torch, the variables above came too late.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        self._factory, self._reward, self._placement = factory, reward, placed
        self._stack = AsyncExitStack()
        self._loading: asyncio.Task[RpcServer] | None = None
        self._server: RpcServer | None = None
        self._outgoing: list[bytes] = []
        self._has_outgoing = asyncio.Event()

    async def ping(self) -> None:
        """Do nothing. The call returns once Ray has placed the actor and started its process."""

    async def load(self) -> tuple[bool, bytes]:
        """Start the worker, once. Return True and an encoded `Hello`, or False and an encoded `ErrorInfo`."""
        self._loading = self._loading or asyncio.create_task(self._load())
        try:
            self._server = await self._loading
        except Exception as error:
            return False, encode(encode_error(error))
        return True, self._server.hello.encode()

    async def send(self, messages: bytes) -> None:
        if self._server:
            for message in messages.split(b"\n"):
                self._server.receive(message)

    async def receive(self) -> bytes:
        """Long-poll for the server's messages. b"" means that the process has restarted and needs `load` again."""
        while self._server and not self._outgoing:
            self._has_outgoing.clear()
            await self._has_outgoing.wait()
        messages, self._outgoing = self._outgoing, []
        return b"\n".join(messages)

    async def close(self) -> None:
        await self._stack.aclose()

    async def restart(self) -> None:
        os._exit(1)  # Ray restarts an actor only if it crashed.

    async def _load(self) -> RpcServer:
        worker = await in_thread(self._factory)
        if self._reward and callable(worker) and not isinstance(worker, Worker | type):
            worker = FunctionReward(worker)
        if not isinstance(worker, Worker):
            wanted = "a Worker or a function of a candidate" if self._reward else "an instance of Worker"
            raise ConfigError(f"A replica must be {wanted}; got {worker!r:.60}")
        placement.set(self._placement)
        await self._stack.enter_async_context(worker)
        name = f"{worker.name[-200:]} (pid {os.getpid()} on {socket.gethostname()})"
        return await self._stack.enter_async_context(RpcServer(worker, self._queue_message, name=name))

    def _queue_message(self, client: str, message: bytes) -> None:
        self._outgoing.append(message)
        self._has_outgoing.set()
