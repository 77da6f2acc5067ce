"""`MqttWorker`, the client of a fleet: it discovers the members, and presents them to the scheduler as replicas."""

import asyncio
import logging
from functools import partial

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError
from scaffolding.types.base import check_seconds, check_type
from scaffolding.workers.distributed.mqtt import topics
from scaffolding.workers.distributed.mqtt.address import WAIT, parse_address
from scaffolding.workers.distributed.mqtt.connection import BrokerConnection
from scaffolding.workers.distributed.mqtt.discovery import GREETING, Announcement, Refusal
from scaffolding.workers.distributed.rpc import MAX_FRAME_BYTES, MalformedMessage, RpcClient, Timeouts, VersionMismatch
from scaffolding.workers.distributed.rpc.cluster import RpcCluster
from scaffolding.workers.distributed.rpc.messages import VERSION, encode, printable

log = logging.getLogger("scaffolding")

MAX_MEMBERS = 4096
# After the first announcement, the client collects others for this long before it chooses a model.
_DISCOVERY_SECONDS = 0.25


class MqttWorker(RpcCluster):
    """Runs tasks on the members that `scaffolding join URL` started: the generators, or with `reward` the rewards.

    It uses the members that serve `model`, by default the model of the longest-serving member, and refuses the others.
    `wait` is the seconds to wait for the broker and for a member. `silence` is the seconds after which a silent
    member's tasks go to others. Both can also be given in the URL's query.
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
        defaults, timeouts = Timeouts(), self._address.timeouts
        super().__init__(wait=check_seconds("wait", timeouts.get("wait", WAIT) if wait is None else wait))
        silence = check_seconds("silence", timeouts.get("silence", defaults.silence) if silence is None else silence)
        self._timeouts = Timeouts(heartbeat=min(defaults.heartbeat, silence / 4), silence=silence)
        self._requested_model, self._reward = model, reward
        self._directory: _MemberDirectory | None = None
        self._running: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self._address.name

    async def start(self) -> None:
        directory = self._directory = _MemberDirectory(self)
        await directory.connection.open(self.wait)
        self._running = asyncio.create_task(self._run(directory))
        await self.wait_for_members()

    async def close(self) -> None:
        running, self._running = self._running, None
        await cancel_and_wait([running] if running else [])
        directory, self._directory = self._directory, None
        try:
            if directory:
                directory.forget_all("the client is closing")
                await cancel_and_wait(directory.starting)
                await directory.connection.close()  # Our last will makes the members cancel our tasks.
        finally:
            await super().close()

    def absence(self) -> str:
        directory = self._directory
        if directory and directory.rejection:
            return str(directory.rejection)
        if directory and directory.connection.last_error:
            return f"The broker of {self.name} has been away for {self.wait:g} s ({directory.connection.last_error})."
        flag, role = ("--reward", "reward") if self._reward else ("--worker", "generator")
        refused = (
            f" A member was refused: {next(iter(directory.refused.values()))}"
            if directory and directory.refused
            else ""
        )
        return (
            f"{self.name} has had no member with a {role} for {self.wait:g} s: "
            f"start one with `scaffolding join {self.name} {flag} SPEC`.{refused}"
        )

    async def _run(self, directory: "_MemberDirectory") -> None:
        try:
            await directory.connection.run()
        except ConfigError as error:  # The broker refused us, so tasks should not wait for a member.
            directory.rejection = error
            log.warning("%s", error)
            self._stop_waiting()
            self._give_up()


class _MemberDirectory:
    """Tracks the fleet's members for a started `MqttWorker`. Its dicts are keyed by the members' connection ids."""

    def __init__(self, worker: MqttWorker) -> None:
        self.connection = BrokerConnection(worker._address, topics.client_topics(worker._address.fleet), self)
        self.refused: dict[str, str] = {}  # The reason why each refused member was refused.
        self.rejection: ConfigError | None = None  # The broker's refusal of us, which ends reconnecting.
        self.starting: set[asyncio.Task[None]] = set()
        self._worker = worker
        self._model = worker._requested_model  # It never changes once chosen, so that no run mixes models.
        self._clients: dict[str, RpcClient] = {}
        self._announced: dict[str, Announcement] = {}  # The members that wait for a model to be chosen.
        self._choosing: asyncio.TimerHandle | None = None

    def on_connect(self) -> None:
        self.connection.announce(GREETING)

    def on_disconnect(self) -> None:
        self.forget_all("the connection to the broker ended")

    def on_presence(self, peer: str, payload: bytes) -> None:
        if peer in self._clients or peer in self.refused:
            return
        try:
            if len(self._clients) + len(self.refused) + len(self._announced) >= MAX_MEMBERS:
                raise MalformedMessage(f"it is from a new member, and there are {MAX_MEMBERS} already")
            member = Announcement.decode(payload)
        except VersionMismatch as reason:
            self._refuse(peer, f"{reason}.")
            return
        except MalformedMessage as reason:
            self.connection.malformed.report(reason)
            return
        if not (member.capabilities.score if self._worker._reward else member.capabilities.generate):
            return
        if self._model is not None:
            self._admit(peer, member)
        else:
            self._announced[peer] = member
            self._choosing = self._choosing or asyncio.get_running_loop().call_later(
                _DISCOVERY_SECONDS, self._choose_model
            )

    def on_leave(self, peer: str) -> None:
        self._forget(peer, "its connection to the broker ended")

    def on_message(self, peer: str, payload: bytes) -> None:
        if client := self._clients.get(peer):
            client.receive(payload)

    def forget_all(self, reason: str) -> None:
        if self._choosing:
            self._choosing.cancel()
            self._choosing = None
        for peer in [*self._clients, *self.refused, *self._announced]:
            self._forget(peer, reason)

    def _forget(self, peer: str, reason: str) -> None:
        self.refused.pop(peer, None)
        self._announced.pop(peer, None)
        if client := self._clients.pop(peer, None):
            client.mark_lost(reason)

    def _choose_model(self) -> None:
        announced, self._announced, self._choosing = self._announced, {}, None
        for peer, member in sorted(announced.items(), key=lambda pair: -pair[1].age):
            self._model = member.model if self._model is None else self._model
            self._admit(peer, member)

    def _admit(self, peer: str, member: Announcement) -> None:
        worker, connection = self._worker, self.connection
        if member.model != self._model:
            self._refuse(peer, f"{member.name} serves {member.model!r:.300}, and the client uses {self._model!r:.300}.")
            return
        send = partial(connection.send, peer)
        client = RpcClient(member, send, cluster=worker, timeouts=worker._timeouts, prefix=f"{connection.id}-")
        if connection.max_payload < MAX_FRAME_BYTES:
            client.limit_sending(
                connection.max_payload, "the MQTT broker's packet limit (max_packet_size in Mosquitto)"
            )
        self._clients[peer] = client
        self.starting.add(task := asyncio.create_task(self._start(peer, client)))
        task.add_done_callback(self.starting.discard)

    async def _start(self, peer: str, client: RpcClient) -> None:
        try:
            await client.start()
        except ConfigError as error:  # The member has fewer capabilities than the first one.
            del self._clients[peer]
            self._refuse(peer, str(error))

    def _refuse(self, peer: str, reason: str) -> None:
        reason = self.refused[peer] = printable(reason)[:2000]
        log.warning("Refused a member of %s: %s", self._worker.name, reason)
        self.connection.send(peer, encode(Refusal(v=VERSION, refused=reason)))
