"""A member of a fleet: one worker behind an `RpcServer`, connected to the broker. `scaffolding join` runs it."""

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
from scaffolding.workers.distributed.mqtt.address import WAIT, BrokerAddress
from scaffolding.workers.distributed.mqtt.connection import BrokerConnection
from scaffolding.workers.distributed.mqtt.discovery import Announcement, Refusal
from scaffolding.workers.distributed.rpc import MalformedMessage, RpcServer, Timeouts, VersionMismatch
from scaffolding.workers.distributed.rpc.messages import MAX_HELLO_BYTES, parse_versioned, printable

log = logging.getLogger("scaffolding")

# The seconds between unsolicited announcements, which make up for a lost greeting or a lost answer to one.
_ANNOUNCE_INTERVAL = 5.0
_ANNOUNCE_DELAY = 0.01  # Greetings that arrive within this many seconds share one announcement.


class Member:
    """Serves `worker` to the fleet inside `async with`, as a generator or, with `reward`, as a reward.

    The caller starts and closes the worker. When the member leaves, clients retry its unfinished tasks on other
    members.
    """

    def __init__(self, address: BrokerAddress, worker: Worker, *, reward: bool, model: str | None = None) -> None:
        self._worker, self._reward, self._model = worker, reward, model
        self._wait = address.timeouts.get("wait", WAIT)
        self._timeouts = Timeouts(client_silence=address.timeouts.get("silence", Timeouts().client_silence))
        self._connection = BrokerConnection(address, topics.member_topics(address.fleet), self)
        self._stack = AsyncExitStack()
        self._timer: asyncio.TimerHandle | None = None
        self._draining = False
        self._last_refusal = ""

    @property
    def model(self) -> str:
        # A remote worker's name ends with its server's URL, which differs between members that serve the same model.
        return self._model or self._worker.name.partition(" at http")[0]

    @property
    def running(self) -> int:
        """The number of tasks that the worker is running."""
        return self._server.running

    async def check_broker(self) -> None:
        """Connect once, to report a wrong address, password or ACL before the worker spends minutes loading."""
        await self._connection.open(self._wait)
        await self._connection.close()

    async def __aenter__(self) -> Self:
        name = f"{self.model} on {socket.gethostname()} (pid {os.getpid()})"
        self._server = RpcServer(self._worker, self._send, name=name, model=self.model, timeouts=self._timeouts)
        self._since = time.monotonic()
        await self._connection.open(self._wait)
        self._running = asyncio.create_task(self._connection.run())
        self._stack.push_async_callback(self._connection.close)
        self._stack.push_async_callback(cancel_and_wait, [self._running])
        self._stack.push_async_callback(self._server.close)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stop_announcing()
        await self._stack.aclose()

    async def failure(self) -> NoReturn:
        """Wait until the worker is lost or the broker refuses us, and raise that error."""
        causes: list[asyncio.Future[Any]] = [self._running, self._server.failed]
        await asyncio.wait(causes, return_when=asyncio.FIRST_COMPLETED)
        raise self._server.failed.result() if self._server.failed.done() else self._running.result()

    async def drain(self) -> None:
        self._stop_announcing()
        await self._server.drain()

    def on_connect(self) -> None:
        self._server.send_bytes = self._connection.max_payload
        self._announce()

    def on_disconnect(self) -> None:
        """Cancel all tasks. Our last will makes the clients retry them elsewhere, so finishing them would be wasted."""
        for client in self._server.clients:
            self._server.drop(client)

    def on_presence(self, peer: str, payload: bytes) -> None:
        try:
            parse_versioned(payload, MAX_HELLO_BYTES)
        except MalformedMessage as reason:
            self._connection.malformed.report(reason)
            # A client of another version still gets an announcement, so that it too can report the mismatch.
            if not isinstance(reason, VersionMismatch):
                return
        if self._timer and self._timer.when() > asyncio.get_running_loop().time() + _ANNOUNCE_DELAY:
            self._announce_in(_ANNOUNCE_DELAY)

    def on_leave(self, peer: str) -> None:
        for client in self._server.clients:
            if _connection_of(client) == peer:
                self._server.drop(client)

    def on_message(self, peer: str, payload: bytes) -> None:
        if not Refusal.is_one(payload):
            self._server.receive(payload)
            return
        try:
            refusal = Refusal.decode(payload).refused
        except MalformedMessage as reason:
            self._connection.malformed.report(reason)
            return
        if refusal != self._last_refusal:
            self._last_refusal = refusal
            log.warning("A client refused this member: %s", printable(refusal))

    def _send(self, client: str, data: bytes) -> None:
        self._connection.send(_connection_of(client), data)

    def _announce(self) -> None:
        if self._draining:
            return
        capabilities = self._server.hello.capabilities
        scoring = Capabilities(score=True, images=capabilities.images)
        offered = scoring if self._reward else capabilities.model_copy(update={"score": False})
        fields = dict(self._server.hello) | {"capabilities": offered, "age": round(time.monotonic() - self._since, 3)}
        self._connection.announce(Announcement.model_validate(fields).encode())
        self._announce_in(_ANNOUNCE_INTERVAL)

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
    """The broker connection of an `RpcClient`. One connection carries many, whose ids all begin with its own."""
    return client.partition("-")[0]
