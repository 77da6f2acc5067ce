"""One side's place in a fleet: a session with the broker, and a new one whenever that ends."""

import asyncio
import itertools
import logging
import random
import re
from typing import NoReturn, Protocol

from scaffolding.errors import ConfigError, WorkerUnavailable
from scaffolding.workers.distributed.mqtt.address import CERT_FILE, Address
from scaffolding.workers.distributed.mqtt.session import Dropped, HungUp, Session, new_id
from scaffolding.workers.distributed.mqtt.topics import Topics
from scaffolding.workers.distributed.rpc import Malformed
from scaffolding.workers.distributed.rpc.framing import Complaints

log = logging.getLogger("scaffolding")

_FIRST_PAUSE = 0.1  # seconds between attempts; it doubles
_LONGEST_PAUSE = 2.0
_MOST_HANG_UPS = 5  # in a row, at first contact: this is no broker that is starting
_ID = re.compile(r"[0-9a-f]{16}")


class Side(Protocol):
    """A client or a member. Its peers are of the other kind. None of these may block or raise."""

    def connected(self) -> None: ...
    def disconnected(self) -> None: ...
    def present(self, peer: str, payload: bytes) -> None: ...
    def gone(self, peer: str) -> None: ...
    def received(self, peer: str, payload: bytes) -> None: ...


class Connection:
    """Each session has a new id, and the old one's will ends all that peers held for it.

    Messages are lost when a session ends, and so both ends of a conversation always start afresh together.
    """

    def __init__(self, address: Address, topics: Topics, side: Side) -> None:
        self.id = ""
        self.trouble: str | None = None  # why there is no session
        self.complain = Complaints(address.name)
        self._address = address
        self._topics = topics
        self._side = side
        self._session: Session | None = None

    async def open(self, wait: float) -> None:
        """The first contact. Nothing is passed to the side until `run`."""
        try:
            async with asyncio.timeout(wait):
                await self._connect(first=True)
        except TimeoutError:
            reason = self.trouble or "it does not answer"
            raise WorkerUnavailable(
                f"No broker answered at {self._address.name} in {wait:g} s ({reason}): start it, or check the address."
            ) from None

    async def run(self) -> NoReturn:
        """Serve the side for ever, or until the broker refuses us with a `ConfigError`."""
        while True:
            assert self._session
            self._side.connected()
            try:
                await self._session.listen(self._route)
            except Dropped as error:
                self.trouble = str(error)
                log.warning("Lost the broker of %s: %s. Reconnecting.", self._address.name, error)
            except ConfigError:
                self._side.disconnected()
                raise
            self._side.disconnected()
            await self.close()
            await asyncio.sleep(_FIRST_PAUSE)  # a broker may accept us and hang up, time after time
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
            except Dropped as error:
                self.trouble = str(error)
                hang_ups = hang_ups + 1 if isinstance(error, HungUp) else 0
            if first and hang_ups == _MOST_HANG_UPS:
                advice = f"speaks TLS, and whether it wants a certificate in {CERT_FILE}"
                advice = advice if self._address.tls else "is a broker's, and write mqtts:// if it speaks TLS"
                raise ConfigError(f"{self._address.name} hangs up at once: check that the port {advice}.")
            # The jitter keeps a fleet from returning to a restarted broker all at once.
            await asyncio.sleep(min(_FIRST_PAUSE * 2 ** min(attempt, 16), _LONGEST_PAUSE) * random.uniform(0.5, 1))

    async def _attempt(self) -> None:
        identity, topics = new_id(), self._topics
        presence = f"{topics.presence}/{identity}"
        session = Session(self._address, f"scaff{identity}", will=(presence, b""))  # all brokers take 23 characters
        try:
            await session.open([f"{topics.others}/+", f"{topics.inbox}/{identity}/+"])
            # The ACL's verdict on all that we will write, from two messages that mean nothing to anyone.
            for topic in (presence, f"{topics.outbox}/{identity}/{identity}"):
                session.publish(topic, b"", checked=True)
            await session.confirmed()
        except BaseException:
            await session.close()
            raise
        self.id, self.trouble, self._session = identity, None, session

    def _route(self, topic: str, payload: bytes) -> None:
        prefix, _, peer = topic.rpartition("/")
        if not _ID.fullmatch(peer):
            self.complain(Malformed("its topic does not end in an id"))
        elif prefix != self._topics.others:
            self._side.received(peer, payload)
        elif payload:
            self._side.present(peer, payload)
        else:
            self._side.gone(peer)
