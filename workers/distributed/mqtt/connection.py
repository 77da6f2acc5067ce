"""A client's or a member's connection to the broker, which reconnects with backoff whenever its session ends."""

import asyncio
import itertools
import logging
import random
import re
from typing import NoReturn, Protocol

from scaffolding.errors import ConfigError, WorkerUnavailable
from scaffolding.workers.distributed.mqtt.address import CERT_FILE, BrokerAddress
from scaffolding.workers.distributed.mqtt.session import ClosedByPeer, ConnectionLost, MqttSession, new_id
from scaffolding.workers.distributed.mqtt.topics import Topics
from scaffolding.workers.distributed.rpc import MAX_FRAME_BYTES, MalformedMessage
from scaffolding.workers.distributed.rpc.framing import MIN_FRAME_BYTES, RateLimitedLog

log = logging.getLogger("scaffolding")

_MIN_BACKOFF = 0.1  # The seconds between attempts to connect double from here.
_MAX_BACKOFF = 2.0
# If the port closes this many first connections in a row, it is the wrong port rather than a broker that is starting.
_MAX_HANG_UPS = 5
_PACKET_OVERHEAD = 64  # The bytes of a packet besides its payload and its topic's prefix: a header and two ids.
_ID = re.compile(r"[0-9a-f]{16}")


class PeerHandler(Protocol):
    """The callbacks of a client, whose peers are members, or of a member. None of them may block or raise."""

    def on_connect(self) -> None: ...
    def on_disconnect(self) -> None: ...
    def on_presence(self, peer: str, payload: bytes) -> None: ...
    def on_leave(self, peer: str) -> None: ...
    def on_message(self, peer: str, payload: bytes) -> None: ...


class BrokerConnection:
    """Passes the fleet's messages to `handler`, over one MQTT session at a time.

    Each session has a new id, and the old session's last will makes peers discard their state for the old id. Messages
    are lost when a session ends, so both ends of an RPC connection always start afresh together.
    """

    def __init__(self, address: BrokerAddress, topics: Topics, handler: PeerHandler) -> None:
        self.id = ""
        self.last_error: str | None = None  # Why there is no session, while there is none.
        self.max_payload = MAX_FRAME_BYTES  # The bytes that the broker takes in a message, in this session.
        self.malformed = RateLimitedLog(address.name)
        self._address = address
        self._topics = topics
        self._handler = handler
        self._session: MqttSession | None = None

    async def open(self, wait: float) -> None:
        """Connect for the first time, within `wait` seconds. The handler is not called until `run`."""
        try:
            async with asyncio.timeout(wait):
                await self._connect(first=True)
        except TimeoutError:
            reason = self.last_error or "it does not answer"
            raise WorkerUnavailable(
                f"No broker answered at {self._address.name} in {wait:g} s ({reason}): start it, or check the address."
            ) from None

    async def run(self) -> NoReturn:
        """Deliver messages and reconnect until cancelled. Raise `ConfigError` if the broker refuses us."""
        while True:
            assert self._session
            self._handler.on_connect()
            try:
                await self._session.listen(self._route)
            except ConnectionLost as error:
                self.last_error = str(error)
                log.warning("Lost the broker of %s: %s. Reconnecting.", self._address.name, error)
            except ConfigError:
                self._handler.on_disconnect()
                raise
            self._handler.on_disconnect()
            await self.close()
            await asyncio.sleep(_MIN_BACKOFF)  # This avoids a busy loop on a broker that accepts and then closes.
            await self._connect(first=False)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def announce(self, payload: bytes) -> None:
        self._publish(self._topics.presence, payload)

    def send(self, peer: str, payload: bytes) -> None:
        self._publish(f"{self._topics.outbox}/{peer}", payload)

    def _publish(self, prefix: str, payload: bytes) -> None:
        if self._session:
            self._session.publish(f"{prefix}/{self.id}", payload)

    async def _connect(self, *, first: bool) -> None:
        hang_ups = 0
        for attempt in itertools.count():
            try:
                await self._attempt()
                return
            except ConnectionLost as error:
                self.last_error = str(error)
                hang_ups = hang_ups + 1 if isinstance(error, ClosedByPeer) else 0
            if first and hang_ups == _MAX_HANG_UPS:
                advice = f"speaks TLS, and whether it wants a certificate in {CERT_FILE}"
                advice = advice if self._address.tls else "is a broker's, and write mqtts:// if it speaks TLS"
                raise ConfigError(f"{self._address.name} hangs up at once: check that the port {advice}.")
            # The jitter keeps a whole fleet from reconnecting to a restarted broker at the same moment.
            await asyncio.sleep(min(_MIN_BACKOFF * 2 ** min(attempt, 16), _MAX_BACKOFF) * random.uniform(0.5, 1))

    async def _attempt(self) -> None:
        identity, topics = new_id(), self._topics
        presence = f"{topics.presence}/{identity}"
        # Brokers need only accept client identifiers of up to 23 characters.
        session = MqttSession(self._address, f"scaff{identity}", will=(presence, b""))
        try:
            await session.open([f"{topics.peer_presence}/+", f"{topics.inbox}/{identity}/+"])
            # Two empty messages, which peers ignore, test now whether the ACL lets us publish under both prefixes.
            for topic in (presence, f"{topics.outbox}/{identity}/{identity}"):
                session.publish(topic, b"", acked=True)
            await session.wait_for_acks()
            self.max_payload = self._max_payload(session.packet_limit)
        except BaseException:
            await session.close()
            raise
        self.id, self.last_error, self._session = identity, None, session

    def _max_payload(self, packet_limit: int | None) -> int:
        if packet_limit is None:
            return MAX_FRAME_BYTES
        overhead = len(self._topics.outbox.encode()) + _PACKET_OVERHEAD
        if packet_limit < MIN_FRAME_BYTES + overhead:
            raise ConfigError(
                f"The broker of {self._address.name} takes packets of only {packet_limit:,} bytes: "
                "raise its packet limit (max_packet_size in Mosquitto) to 2,000,000."
            )
        return min(packet_limit - overhead, MAX_FRAME_BYTES)

    def _route(self, topic: str, payload: bytes) -> None:
        prefix, _, peer = topic.rpartition("/")
        if not _ID.fullmatch(peer):
            self.malformed.report(MalformedMessage("its topic does not end in an id"))
        elif prefix != self._topics.peer_presence:
            self._handler.on_message(peer, payload)
        elif payload:
            self._handler.on_presence(peer, payload)
        else:
            self._handler.on_leave(peer)
