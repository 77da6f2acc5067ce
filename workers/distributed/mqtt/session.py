"""One MQTT 5 connection, from dialling to hanging up. Only this file knows aiomqtt and paho."""

import asyncio
import logging
import secrets
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from scaffolding.concurrency import cancel_and_wait
from scaffolding.errors import ConfigError
from scaffolding.extras import needs_extra
from scaffolding.workers.distributed.mqtt import address as variables
from scaffolding.workers.distributed.mqtt.address import Address

with needs_extra("mqtt", "An MQTT fleet"):
    import aiomqtt
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties
    from paho.mqtt.reasoncodes import ReasonCode

MAX_PACKET_BYTES = 2_000_000  # Mosquitto 2.1 hangs up on more
KEEPALIVE = 15  # seconds; a broker publishes the will of a connection that is silent for half as long again
_REPLY_SECONDS = 10.0
_FAREWELL_SECONDS = 2.0
_NOT_ALLOWED = 135
_BAD_LOGIN = {134, _NOT_ALLOWED, 138, 140}
_PASSING = {128, 136, 137, 151, 159}  # unspecified, unavailable, busy, over quota, too many connections


class Dropped(Exception):
    """The broker cannot be reached, or the connection ended. Another attempt may succeed."""


class HungUp(Dropped):
    """Something took the connection, and closed it without a word of MQTT."""


def new_id() -> str:
    return secrets.token_hex(8)


class Session:
    """Nothing outlives it at the broker: no subscription, no queue, no retained message.

    A fault that another attempt would meet again is a `ConfigError`, and any other is `Dropped`.
    """

    def __init__(self, address: Address, identity: str, will: tuple[str, bytes]) -> None:
        self._address = address
        self._will = will
        limits = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        limits.MaximumPacketSize = MAX_PACKET_BYTES  # the broker withholds larger ones
        self._client = _Client(address, identity, aiomqtt.Will(*will, qos=1), limits)

    async def open(self, subscriptions: Sequence[str]) -> None:
        """Call `close` afterwards, also when this fails."""
        client = self._client
        try:
            await client.dial()
            granted = await client.unless_ended(client.subscribe([(topic, 0) for topic in subscriptions]))
        except aiomqtt.MqttError as error:
            raise self._explained(error) from None
        for topic, code in zip(subscriptions, granted, strict=False):
            if code.is_failure:
                raise ConfigError(f"The broker of {self._address.name} refuses to let us read {topic}: check its ACL.")

    def publish(self, topic: str, payload: bytes, *, checked: bool = False) -> None:
        """Queue a message. It never blocks or raises. With `checked`, a refusal by the ACL ends the session."""
        self._client.send(topic, payload, checked=checked)

    async def confirmed(self) -> None:
        """Wait until the broker has accepted every checked message."""
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                await self._client.unless_ended(self._client.all_confirmed.wait())
        except TimeoutError:
            raise Dropped("it does not answer") from None
        except aiomqtt.MqttError as error:
            raise self._explained(error) from None

    async def listen(self, receive: Callable[[str, bytes], None]) -> None:
        """Pass on each live message until the session ends, and raise the reason."""
        try:
            await self._client.unless_ended(self._client.pass_on(receive))
        except aiomqtt.MqttError as error:
            raise self._explained(error) from None

    async def close(self) -> None:
        """Send what is queued, and then the will, which a broker discards when a connection ends in order."""
        client = self._client
        try:
            if client.live:
                client.send(*self._will, checked=True)
                with suppress(aiomqtt.MqttError, TimeoutError):
                    async with asyncio.timeout(_FAREWELL_SECONDS):
                        await client.unless_ended(client.all_confirmed.wait())
                        await client.__aexit__(None, None, None)
        finally:
            await client.cut()

    def _explained(self, error: aiomqtt.MqttError) -> Exception:
        client, name = self._client, self._address.name
        cause = client.socket_fault or error.__context__
        if client.refused:
            return ConfigError(f"The broker of {name} refuses to let us write to {client.refused}: check its ACL.")
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ConfigError(
                f"The certificate of {name} is not trusted ({cause.verify_message}): check the host's name, "
                f"and set {variables.CA_FILE} to the authority that signed it."
            )
        if not client.accepted and isinstance(error, aiomqtt.MqttCodeError) and isinstance(error.rc, ReasonCode):
            if error.rc.value in _BAD_LOGIN:
                return ConfigError(
                    f"The broker of {name} refuses the login ({error.rc}): "
                    f"check {variables.USERNAME} and {variables.PASSWORD}, or those in the URL."
                )
            if error.rc.value not in _PASSING:
                return ConfigError(f"The broker of {name} refuses the connection ({error.rc}). A fleet needs MQTT 5.")
            return Dropped(str(error.rc))
        if client.accepted:
            return Dropped("the connection was closed")
        if isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError | BrokenPipeError):
            return HungUp("it hangs up")
        if isinstance(cause, ssl.SSLError):
            return ConfigError(
                f"TLS with {name} failed ({cause.reason}): check that the port speaks TLS, "
                f"and whether it wants a certificate in {variables.CERT_FILE} and {variables.KEY_FILE}."
            )
        return HungUp("it hangs up") if client.ended.done() else Dropped(str(error))


class _Client(aiomqtt.Client):
    """Adds what aiomqtt 2 hides: a refused publication, a hang-up before CONNACK, and the socket's own error."""

    def __init__(self, address: Address, identity: str, will: aiomqtt.Will, properties: Properties) -> None:
        # paho tells of a TLS alert only in its log. This logger is registered nowhere, and prints nothing.
        logger = logging.Logger("mqtt", logging.ERROR)
        logger.addFilter(self._note)
        super().__init__(
            address.host,
            address.port,
            username=address.username,
            password=address.password,
            tls_context=address.tls,
            identifier=identity,
            protocol=aiomqtt.ProtocolVersion.V5,
            will=will,
            properties=properties,
            keepalive=KEEPALIVE,
            timeout=_REPLY_SECONDS,
            logger=logger,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],  # or small messages wait 40 ms for an ACK
        )
        self.accepted = False
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.socket_fault: OSError | None = None
        self.refused: str | None = None  # a topic
        self.all_confirmed = asyncio.Event()
        self._unconfirmed: dict[int, str] = {}
        self._disconnected.add_done_callback(self._end)

    @property
    def live(self) -> bool:
        return self.accepted and not self.ended.done()

    async def dial(self) -> None:
        entering = asyncio.create_task(self.__aenter__())
        try:
            await asyncio.shield(entering)
        except asyncio.CancelledError:
            # A thread dials, for 5 s at most, and cannot be stopped. Its socket must exist before it can be closed.
            self._end()
            with suppress(aiomqtt.MqttError):
                await entering
            raise
        self.accepted = True

    def send(self, topic: str, payload: bytes, *, checked: bool) -> None:
        if self.live:
            sent = self._client.publish(topic, payload, qos=int(checked))
            if checked:
                self._unconfirmed[sent.mid] = topic
                self.all_confirmed.clear()

    async def pass_on(self, receive: Callable[[str, bytes], None]) -> None:
        while True:
            message = await self._queue.get()  # `messages` would start a task for each
            if not message.retain:  # we retain nothing, and what was stored proves nobody alive
                receive(message.topic.value, message.payload)

    async def unless_ended(self, work: Any) -> Any:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.ended], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise aiomqtt.MqttError("the connection was closed")
            return task.result()
        finally:
            await cancel_and_wait([task])

    async def cut(self) -> None:
        self._client._sock_close()
        self._end()
        if self._connected.done() and not self._connected.cancelled():
            self._connected.exception()  # marks it as seen
        await cancel_and_wait([self._misc_task] if self._misc_task else [])

    def _end(self, *_: object) -> None:
        if self._disconnected.done() and not self._disconnected.cancelled():
            self._disconnected.exception()  # marks it as seen
        if not self._connected.done():
            self._connected.set_exception(aiomqtt.MqttError("the connection was closed"))
        if not self.ended.done():
            self.ended.set_result(None)

    def _note(self, record: logging.LogRecord) -> bool:
        for value in record.args or ():
            if isinstance(value, OSError):
                self.socket_fault = self.socket_fault or value
        return False

    def _on_disconnect(self, *arguments: Any, **options: Any) -> None:
        if not self._connected.cancelled():
            super()._on_disconnect(*arguments, **options)
        self._loop.call_soon_threadsafe(self._end)

    def _on_publish(self, client: Any, userdata: Any, mid: int, reason_code: ReasonCode, properties: Any) -> None:
        if (topic := self._unconfirmed.pop(mid, None)) is None:
            return
        if reason_code.value == _NOT_ALLOWED:
            self.refused = self.refused or topic
            self._end()
        elif not self._unconfirmed:
            self.all_confirmed.set()

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        """aiomqtt's own would go on to watch a descriptor that was closed meanwhile, and may be someone else's."""

        def write() -> None:
            try:
                client.loop_write()
            except OSError:
                self._end()

        def watch() -> None:
            if sock.fileno() >= 0:
                self._loop.add_writer(sock.fileno(), write)

        self._loop.call_soon_threadsafe(watch)
