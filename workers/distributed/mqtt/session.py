"""One MQTT 5 session, from connecting to disconnecting. Only this module imports aiomqtt and paho."""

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
from scaffolding.workers.distributed.mqtt.address import BrokerAddress

with needs_extra("mqtt", "An MQTT fleet"):
    import aiomqtt
    from paho.mqtt.packettypes import PacketTypes
    from paho.mqtt.properties import Properties
    from paho.mqtt.reasoncodes import ReasonCode

MAX_PACKET_BYTES = 2_000_000  # Mosquitto 2.1 disconnects a client that sends more.
KEEPALIVE = 15  # In seconds. A broker publishes the last will after 1.5 times this much silence.
_REPLY_SECONDS = 10.0
_DISCONNECT_SECONDS = 2.0
# These are MQTT 5 reason codes.
_NOT_AUTHORIZED = 135
_BAD_LOGIN = {134, _NOT_AUTHORIZED, 138, 140}  # bad password, not authorized, banned, bad authentication method
_TRANSIENT = {128, 136, 137, 151, 159}  # unspecified, unavailable, busy, over quota, too many connections


class ConnectionLost(Exception):
    """The broker cannot be reached, or the connection ended. Another attempt may succeed."""


class ClosedByPeer(ConnectionLost):
    """The port accepted the connection, and closed it without sending any MQTT packet."""


def new_id() -> str:
    return secrets.token_hex(8)


class MqttSession:
    """A clean session: it leaves no subscription, queue or retained message at the broker.

    A failure that another attempt would repeat raises `ConfigError`, and any other raises `ConnectionLost`.
    """

    def __init__(self, address: BrokerAddress, identity: str, will: tuple[str, bytes]) -> None:
        self._address = address
        self._will = will
        limits = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        limits.MaximumPacketSize = MAX_PACKET_BYTES  # The broker then withholds larger packets from us.
        self._client = _AiomqttClient(address, identity, aiomqtt.Will(*will, qos=1), limits)

    @property
    def packet_limit(self) -> int | None:
        """The most bytes that the broker takes in a packet, if it said so. It disconnects a client that sends more."""
        return self._client.packet_limit

    async def open(self, subscriptions: Sequence[str]) -> None:
        """Connect and subscribe. The caller must `close` the session even if this fails."""
        client = self._client
        try:
            await client.open_connection()
            granted = await client.unless_ended(client.subscribe([(topic, 0) for topic in subscriptions]))
        except aiomqtt.MqttError as error:
            raise self._translate(error) from None
        for topic, code in zip(subscriptions, granted, strict=False):
            if code.is_failure:
                raise ConfigError(f"The broker of {self._address.name} refuses to let us read {topic}: check its ACL.")

    def publish(self, topic: str, payload: bytes, *, acked: bool = False) -> None:
        """Queue a message, without blocking or raising.

        With `acked` it is sent at QoS 1, so the broker reports a refusal by its ACL, which ends the session.
        """
        self._client.send(topic, payload, acked=acked)

    async def wait_for_acks(self) -> None:
        """Wait until the broker has accepted every message that was published with `acked`."""
        try:
            async with asyncio.timeout(_REPLY_SECONDS):
                await self._client.unless_ended(self._client.all_acked.wait())
        except TimeoutError:
            raise ConnectionLost("it does not answer") from None
        except aiomqtt.MqttError as error:
            raise self._translate(error) from None

    async def listen(self, receive: Callable[[str, bytes], None]) -> None:
        """Pass each message's topic and payload to `receive` until the session ends, and then raise the reason."""
        try:
            await self._client.unless_ended(self._client.deliver(receive))
        except aiomqtt.MqttError as error:
            raise self._translate(error) from None

    async def close(self) -> None:
        """Flush the queue and disconnect. We publish the last will ourselves, since a clean disconnect discards it."""
        client = self._client
        try:
            if client.live:
                client.send(*self._will, acked=True)
                with suppress(aiomqtt.MqttError, TimeoutError):
                    async with asyncio.timeout(_DISCONNECT_SECONDS):
                        await client.unless_ended(client.all_acked.wait())
                        await client.__aexit__(None, None, None)
        finally:
            await client.abort()

    def _translate(self, error: aiomqtt.MqttError) -> Exception:
        client, name = self._client, self._address.name
        cause = client.socket_error or error.__context__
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
            if error.rc.value not in _TRANSIENT:
                return ConfigError(f"The broker of {name} refuses the connection ({error.rc}). A fleet needs MQTT 5.")
            return ConnectionLost(str(error.rc))
        if client.accepted:
            return ConnectionLost("the connection was closed")
        if isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError | ConnectionResetError | BrokenPipeError):
            return ClosedByPeer("it hangs up")
        if isinstance(cause, ssl.SSLError):
            return ConfigError(
                f"TLS with {name} failed ({cause.reason}): check that the port speaks TLS, "
                f"and whether it wants a certificate in {variables.CERT_FILE} and {variables.KEY_FILE}."
            )
        return ClosedByPeer("it hangs up") if client.ended.done() else ConnectionLost(str(error))


class _AiomqttClient(aiomqtt.Client):
    """Exposes what aiomqtt 2 hides: a refused publication, a close before CONNACK, the socket's error, and limits."""

    def __init__(self, address: BrokerAddress, identity: str, will: aiomqtt.Will, properties: Properties) -> None:
        # paho reports a TLS alert only in its log. This private logger captures the error, and prints nothing.
        logger = logging.Logger("mqtt", logging.ERROR)
        logger.addFilter(self._record_socket_error)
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
            # Without TCP_NODELAY, a small message waits 40 ms for a delayed ACK.
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        )
        self.accepted = False
        self.packet_limit: int | None = None
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.socket_error: OSError | None = None
        self.refused: str | None = None  # The first topic that the ACL refused.
        self.all_acked = asyncio.Event()
        self._unacked: dict[int, str] = {}
        self._disconnected.add_done_callback(self._end)

    @property
    def live(self) -> bool:
        return self.accepted and not self.ended.done()

    async def open_connection(self) -> None:
        entering = asyncio.create_task(self.__aenter__())
        try:
            await asyncio.shield(entering)
        except asyncio.CancelledError:
            # aiomqtt connects in a thread, which takes up to 5 s and cannot be stopped. We wait for it, because its
            # socket must exist before it can be closed.
            self._end()
            with suppress(aiomqtt.MqttError):
                await entering
            raise
        self.accepted = True

    def send(self, topic: str, payload: bytes, *, acked: bool) -> None:
        if self.live:
            sent = self._client.publish(topic, payload, qos=int(acked))
            if acked:
                self._unacked[sent.mid] = topic
                self.all_acked.clear()

    async def deliver(self, receive: Callable[[str, bytes], None]) -> None:
        while True:
            message = await self._queue.get()  # The public `messages` would start a task for each message.
            if not message.retain:  # We never retain messages, and a stored one does not prove a peer alive.
                receive(message.topic.value, message.payload)

    async def unless_ended(self, work: Any) -> Any:
        """Await `work`, but raise `MqttError` as soon as the connection ends."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task, self.ended], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise aiomqtt.MqttError("the connection was closed")
            return task.result()
        finally:
            await cancel_and_wait([task])

    async def abort(self) -> None:
        self._client._sock_close()
        self._end()
        if self._connected.done() and not self._connected.cancelled():
            self._connected.exception()  # Otherwise asyncio logs it as never retrieved.
        await cancel_and_wait([self._misc_task] if self._misc_task else [])

    def _end(self, *_: object) -> None:
        if self._disconnected.done() and not self._disconnected.cancelled():
            self._disconnected.exception()  # Otherwise asyncio logs it as never retrieved.
        if not self._connected.done():
            self._connected.set_exception(aiomqtt.MqttError("the connection was closed"))
        if not self.ended.done():
            self.ended.set_result(None)

    def _record_socket_error(self, record: logging.LogRecord) -> bool:
        for value in record.args or ():
            if isinstance(value, OSError):
                self.socket_error = self.socket_error or value
        return False

    def _on_connect(self, client: Any, userdata: Any, flags: Any, reason_code: Any, properties: Any = None) -> None:
        self.packet_limit = getattr(properties, "MaximumPacketSize", None)
        super()._on_connect(client, userdata, flags, reason_code, properties)

    def _on_disconnect(self, *arguments: Any, **options: Any) -> None:
        if not self._connected.cancelled():
            super()._on_disconnect(*arguments, **options)
        self._loop.call_soon_threadsafe(self._end)

    def _on_publish(self, client: Any, userdata: Any, mid: int, reason_code: ReasonCode, properties: Any) -> None:
        if (topic := self._unacked.pop(mid, None)) is None:
            return
        if reason_code.value == _NOT_AUTHORIZED:
            self.refused = self.refused or topic
            self._end()
        elif not self._unacked:
            self.all_acked.set()

    def _on_socket_register_write(self, client: Any, userdata: Any, sock: Any) -> None:
        """aiomqtt's version may watch a descriptor that was closed meanwhile, and reused for another socket."""

        def write() -> None:
            try:
                client.loop_write()
            except OSError:
                self._end()

        def watch() -> None:
            if sock.fileno() >= 0:
                self._loop.add_writer(sock.fileno(), write)

        self._loop.call_soon_threadsafe(watch)
