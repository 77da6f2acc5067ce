"""One worker as a member of a fleet."""

import asyncio
import logging
import os
import socket
import time
from contextlib import AsyncExitStack
from typing import Any, NoReturn, Self

from scaffolding.concurrency import cancel_and_wait
from scaffolding.worker import Capabilities, Worker
from scaffolding.workers.distributed.mqtt import topics
from scaffolding.workers.distributed.mqtt.address import WAIT, Address
from scaffolding.workers.distributed.mqtt.connection import Connection
from scaffolding.workers.distributed.mqtt.discovery import MAX_NOTICE_BYTES, Announcement, Refusal
from scaffolding.workers.distributed.rpc import Host, Malformed, Timing
from scaffolding.workers.distributed.rpc.messages import printable, versioned

log = logging.getLogger("scaffolding")

_REPEAT = 5.0  # seconds between announcements that nobody asked for, in case a greeting or its answer was lost
_GATHER = 0.01  # seconds in which greetings share one answer


class Member:
    """Serves `worker`, which stays the caller's to start and close, as a generator or else as a reward.

    It is in the fleet inside `async with`. Leaving sends clients' unfinished tasks to other members.
    """

    def __init__(self, address: Address, worker: Worker, *, reward: bool, model: str | None = None) -> None:
        self._worker, self._reward, self._model = worker, reward, model
        self._wait = address.waits.get("wait", WAIT)
        self._timing = Timing(client_silence=address.waits.get("silence", Timing().client_silence))
        self._connection = Connection(address, topics.of_member(address.fleet), self)
        self._stack = AsyncExitStack()
        self._timer: asyncio.TimerHandle | None = None
        self._draining = False
        self._last_refusal = ""

    @property
    def model(self) -> str:
        # A served model's name goes on to say where it is served, which differs from one member to the next.
        return self._model or self._worker.name.partition(" at http")[0]

    async def check_broker(self) -> None:
        """Meet a wrong address, password or ACL now. The worker need not have started."""
        await self._connection.open(self._wait)
        await self._connection.close()

    async def __aenter__(self) -> Self:
        name = f"{self.model} on {socket.gethostname()} (pid {os.getpid()})"
        self.host = Host(self._worker, self._send, name=name, model=self.model, timing=self._timing)
        self._since = time.monotonic()
        await self._connection.open(self._wait)
        self._running = asyncio.create_task(self._connection.run())
        self._stack.push_async_callback(self._connection.close)
        self._stack.push_async_callback(cancel_and_wait, [self._running])
        self._stack.push_async_callback(self.host.close)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stop_announcing()
        await self._stack.aclose()

    async def failure(self) -> NoReturn:
        """Wait until the worker is lost or the broker refuses us, and raise that error."""
        causes: list[asyncio.Future[Any]] = [self._running, self.host.failed]
        await asyncio.wait(causes, return_when=asyncio.FIRST_COMPLETED)
        raise self.host.failed.result() if self.host.failed.done() else self._running.result()

    async def drain(self) -> None:
        self._stop_announcing()
        await self.host.drain()

    def connected(self) -> None:
        self._announce()

    def disconnected(self) -> None:
        """Our will sends the clients' tasks elsewhere, so finishing them here would be wasted."""
        for client in self.host.clients:
            self.host.drop(client)

    def present(self, peer: str, payload: bytes) -> None:
        try:
            versioned(payload, MAX_NOTICE_BYTES)
        except Malformed as reason:
            self._connection.complain(reason)
            return
        if self._timer and self._timer.when() > asyncio.get_running_loop().time() + _GATHER:
            self._announce_in(_GATHER)

    def gone(self, peer: str) -> None:
        for client in self.host.clients:
            if _connection_of(client) == peer:
                self.host.drop(client)

    def received(self, peer: str, payload: bytes) -> None:
        if not Refusal.is_one(payload):
            self.host.receive(payload)
            return
        try:
            refusal = Refusal.decode(payload).refused
        except Malformed as reason:
            self._connection.complain(reason)
            return
        if refusal != self._last_refusal:
            self._last_refusal = refusal
            log.warning("A client refused this member: %s", printable(refusal))

    def _send(self, client: str, data: bytes) -> None:
        self._connection.send(_connection_of(client), data)

    def _announce(self) -> None:
        if self._draining:
            return
        able = self.host.hello.capabilities
        scoring = Capabilities(score=True, images=able.images)
        offered = scoring if self._reward else able.model_copy(update={"score": False})
        fields = dict(self.host.hello) | {"capabilities": offered, "age": round(time.monotonic() - self._since, 3)}
        self._connection.announce(Announcement.model_validate(fields).encode())
        self._announce_in(_REPEAT)

    def _announce_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._announce)

    def _stop_announcing(self) -> None:
        self._draining = True
        if self._timer:
            self._timer.cancel()
            self._timer = None


def _connection_of(client: str) -> str:
    """A client has a proxy for each member, and their ids start with that of its connection."""
    return client.partition("-")[0]
