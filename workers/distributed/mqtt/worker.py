"""The client of a fleet: it finds the members, and shows them to the scheduler as replicas."""

import asyncio
import logging
from functools import partial

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError
from scaffolding.scheduling.cluster import Cluster
from scaffolding.types.base import check_seconds, check_type
from scaffolding.workers.distributed.mqtt import topics
from scaffolding.workers.distributed.mqtt.address import WAIT, parse_address
from scaffolding.workers.distributed.mqtt.connection import Connection
from scaffolding.workers.distributed.mqtt.discovery import GREETING, Announcement, Refusal
from scaffolding.workers.distributed.rpc import Malformed, Proxy, Timing
from scaffolding.workers.distributed.rpc.messages import encode, printable

log = logging.getLogger("scaffolding")

MOST_MEMBERS = 4096
_ROLL_CALL = 0.25  # seconds after the first announcement in which others count towards the choice of a model


class MqttWorker(Cluster):
    """The members that `scaffolding join URL` started: its generators, or with `reward` its rewards.

    It uses those that serve `model`, which by default is that of the member who joined first, and refuses the others.
    `wait` is the seconds that it waits for the broker and for a member, and `silence` the seconds after which a quiet
    member's tasks go to others. Either may be in the URL's query instead.
    """

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        reward: bool = False,
        wait: float | None = None,
        silence: float | None = None,
    ) -> None:
        check_type("model", model, str, optional=True)
        check_type("reward", reward, bool)
        self._address = parse_address(url)
        usual, waits = Timing(), self._address.waits
        super().__init__(wait=check_seconds("wait", waits.get("wait", WAIT) if wait is None else wait))
        silence = check_seconds("silence", waits.get("silence", usual.silence) if silence is None else silence)
        self._timing = Timing(beat=min(usual.beat, silence / 4), silence=silence)
        self._asked, self._reward = model, reward
        self._side: _Client | None = None
        self._running: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self._address.name

    async def start(self) -> None:
        side = self._side = _Client(self)
        await side.connection.open(self.wait)
        self._running = asyncio.create_task(self._run(side))
        await self.wait_for_members()

    async def close(self) -> None:
        running, self._running = self._running, None
        await cancel_and_wait([running] if running else [])
        side, self._side = self._side, None
        try:
            if side:
                side.forget_all("the client is closing")
                await cancel_and_wait(side.starting)
                await side.connection.close()  # its farewell makes the members drop our work
        finally:
            await super().close()

    def absence(self) -> str:
        side = self._side
        if side and side.rejection:
            return str(side.rejection)
        if side and side.connection.trouble:
            return f"The broker of {self.name} has been away for {self.wait:g} s ({side.connection.trouble})."
        flag, role = ("--reward", "reward") if self._reward else ("--worker", "generator")
        refused = f" A member was refused: {next(iter(side.refused.values()))}" if side and side.refused else ""
        return (
            f"{self.name} has had no member with a {role} for {self.wait:g} s: "
            f"start one with `scaffolding join {self.name} {flag} SPEC`.{refused}"
        )

    async def _run(self, side: "_Client") -> None:
        try:
            await side.connection.run()
        except ConfigError as error:  # no member can come now, so nothing should wait for one
            side.rejection = error
            log.warning("%s", error)
            self._stop_waiting()
            self._give_up()


class _Client:
    """What a started worker knows of the members, by the ids of their connections."""

    def __init__(self, worker: MqttWorker) -> None:
        self.connection = Connection(worker._address, topics.of_client(worker._address.fleet), self)
        self.refused: dict[str, str] = {}  # and why
        self.rejection: ConfigError | None = None  # the broker's, after which there is no reconnecting
        self.starting: set[asyncio.Task[None]] = set()
        self._worker = worker
        self._model = worker._asked  # once chosen it stays, so that no run mixes models
        self._proxies: dict[str, Proxy] = {}
        self._heard: dict[str, Announcement] = {}  # before a model is chosen
        self._choosing: asyncio.TimerHandle | None = None

    def connected(self) -> None:
        self.connection.announce(GREETING)

    def disconnected(self) -> None:
        self.forget_all("the connection to the broker ended")

    def present(self, peer: str, payload: bytes) -> None:
        if peer in self._proxies or peer in self.refused:
            return
        try:
            member = Announcement.decode(payload)
            if len(self._proxies) + len(self.refused) + len(self._heard) >= MOST_MEMBERS:
                raise Malformed(f"it is from a new member, and there are {MOST_MEMBERS} already")
        except Malformed as reason:
            self.connection.complain(reason)
            return
        if not (member.capabilities.score if self._worker._reward else member.capabilities.generate):
            return
        if self._model is not None:
            self._admit(peer, member)
        else:
            self._heard[peer] = member
            self._choosing = self._choosing or asyncio.get_running_loop().call_later(_ROLL_CALL, self._choose)

    def gone(self, peer: str) -> None:
        self._forget(peer, "its connection to the broker ended")

    def received(self, peer: str, payload: bytes) -> None:
        if proxy := self._proxies.get(peer):
            proxy.receive(payload)

    def forget_all(self, reason: str) -> None:
        if self._choosing:
            self._choosing.cancel()
            self._choosing = None
        for peer in [*self._proxies, *self.refused, *self._heard]:
            self._forget(peer, reason)

    def _forget(self, peer: str, reason: str) -> None:
        self.refused.pop(peer, None)
        self._heard.pop(peer, None)
        if proxy := self._proxies.pop(peer, None):
            proxy.lose(reason)

    def _choose(self) -> None:
        heard, self._heard, self._choosing = self._heard, {}, None
        for peer, member in sorted(heard.items(), key=lambda pair: -pair[1].age):
            self._model = member.model if self._model is None else self._model
            self._admit(peer, member)

    def _admit(self, peer: str, member: Announcement) -> None:
        worker, connection = self._worker, self.connection
        if member.model != self._model:
            self._refuse(peer, f"{member.name} serves {member.model!r:.300}, and the client uses {self._model!r:.300}.")
            return
        send = partial(connection.send, peer)
        proxy = Proxy(member, send, cluster=worker, timing=worker._timing, prefix=f"{connection.id}-")
        self._proxies[peer] = proxy
        self.starting.add(task := asyncio.create_task(self._start(peer, proxy)))
        task.add_done_callback(self.starting.discard)

    async def _start(self, peer: str, proxy: Proxy) -> None:
        try:
            await proxy.start()
        except ConfigError as error:  # it can do less than the others
            del self._proxies[peer]
            self._refuse(peer, str(error))

    def _refuse(self, peer: str, reason: str) -> None:
        reason = self.refused[peer] = printable(reason)[:2000]
        log.warning("Refused a member of %s: %s", self._worker.name, reason)
        self.connection.send(peer, encode(Refusal(v=1, refused=reason)))
