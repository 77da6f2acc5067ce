"""`BrokerConnection` against Mosquitto: ordering, reconnecting, passwords and TLS."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from tests.support import need_module, until
from tests.support.broker import Broker, Certificates

need_module("aiomqtt")

from scaffolding import ConfigError, WorkerUnavailable  # noqa: E402
from scaffolding.concurrency import cancel_and_wait  # noqa: E402
from scaffolding.workers.distributed.mqtt import topics  # noqa: E402
from scaffolding.workers.distributed.mqtt.address import CA_FILE, CERT_FILE, KEY_FILE, parse_address  # noqa: E402
from scaffolding.workers.distributed.mqtt.connection import BrokerConnection  # noqa: E402

pytestmark = pytest.mark.slow
LONG = 3600  # This wait would outlast the test, so an error under it did not come from a timeout.


class EventLog(list):
    """A `PeerHandler` that records its callbacks."""

    def __getattr__(self, event):
        return lambda *details: self.append((event, *details))


@asynccontextmanager
async def connected(url, view=topics.client_topics, wait=LONG):
    events = EventLog()
    connection = BrokerConnection(parse_address(url), view("fleet"), events)
    await connection.open(wait)
    running = asyncio.create_task(connection.run())
    try:
        await until(lambda: events)
        yield connection, events, running
    finally:
        await cancel_and_wait([running])
        await connection.close()


async def connect(url, **options):
    async with connected(url, **options) as (_, events, _):
        assert events == [("on_connect",)]


async def test_messages_arrive_whole_and_in_order_and_then_the_last_will(broker):
    payloads = [b"%d" % number for number in range(300)] + [b"x" * 1_999_000, b"last"]
    async with connected(broker.url()) as (client, events, _):
        async with connected(broker.url(), topics.member_topics) as (member, _, _):
            member.announce(b"here")
            for payload in payloads:
                member.send(client.id, payload)
        await until(lambda: events.count(("on_leave", member.id)) == 2)  # The first came from its ACL check.
    assert events[2:-1] == [("on_presence", member.id, b"here")] + [
        ("on_message", member.id, each) for each in payloads
    ]


async def test_small_packets_are_not_held_back(broker):
    async with connected(broker.url()) as (client, _, _):
        assert client._session._client._client.socket().getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_it_returns_to_a_restarted_broker_under_a_new_id(broker):
    async with connected(broker.url()) as (client, events, _):
        first = client.id
        broker.stop()
        client.announce(b"to nobody")
        await until(lambda: len(events) == 2)
        broker.start()
        await until(lambda: len(events) == 3)
        assert events == [("on_connect",), ("on_disconnect",), ("on_connect",)]
        assert client.id != first


async def test_it_waits_for_a_broker_that_starts_late(broker):
    broker.stop()
    connection = BrokerConnection(parse_address(broker.url()), topics.client_topics("fleet"), EventLog())
    opening = asyncio.create_task(connection.open(LONG))
    await until(lambda: connection.last_error)
    broker.start()
    await opening
    assert connection.last_error is None
    await connection.close()


async def test_no_broker_is_an_error_that_states_the_wait(held_port):
    with pytest.raises(WorkerUnavailable, match=rf"No broker answered at mqtt://127.0.0.1:{held_port}/fleet in 0.3 s"):
        await connect(f"mqtt://u:hunter2@127.0.0.1:{held_port}/fleet", wait=0.3)


async def test_a_port_that_says_nothing_is_given_up_and_closed():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        with pytest.raises(WorkerUnavailable, match="it does not answer"):
            await connect(f"mqtt://127.0.0.1:{mute.getsockname()[1]}/fleet", wait=0.3)
        with mute.accept()[0] as caller:
            caller.settimeout(30)
            while caller.recv(4096):
                pass
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_wrong_password_is_refused_at_once(tmp_path):
    with Broker(tmp_path, users={"ann": "right"}) as broker:
        await connect(broker.url(login="ann:right"))
        for login in ("ann:hunter2", ""):
            with pytest.raises(ConfigError, match="refuses the login") as caught:
                await connect(broker.url(login=login))
            assert "hunter2" not in str(caught.value)


async def test_a_password_that_was_withdrawn_ends_the_reconnecting(tmp_path):
    with Broker(tmp_path, users={"ann": "right"}) as broker:
        async with connected(broker.url(login="ann:right")) as (_, _, running):
            broker.stop()
            next(tmp_path.glob("*/passwords")).write_text("")
            broker.start()
            with pytest.raises(ConfigError, match="refuses the login"):
                await running


async def test_tls_checks_the_authority_and_the_name(tmp_path, certificates, monkeypatch):
    with Broker(tmp_path, tls=certificates) as broker:
        with pytest.raises(ConfigError, match=f"is not trusted.*{CA_FILE}"):
            await connect(broker.url())
        monkeypatch.setenv(CA_FILE, str(certificates.authority))
        await connect(broker.url())
        with pytest.raises(ConfigError, match="Hostname mismatch"):
            await connect(broker.url().replace("127.0.0.1", "localhost"))


async def test_a_client_certificate_is_shown_and_a_wrong_one_is_refused(tmp_path, certificates, monkeypatch):
    monkeypatch.setenv(CA_FILE, str(certificates.authority))
    with Broker(tmp_path, tls=certificates, settings="require_certificate true") as broker:
        with pytest.raises(ConfigError, match=CERT_FILE):
            await connect(broker.url())
        strangers = Certificates(tmp_path)
        monkeypatch.setenv(CERT_FILE, str(strangers.client))
        monkeypatch.setenv(KEY_FILE, str(strangers.client_key))
        with pytest.raises(ConfigError, match=CERT_FILE):
            await connect(broker.url())
        monkeypatch.setenv(CERT_FILE, str(certificates.client))
        monkeypatch.setenv(KEY_FILE, str(certificates.client_key))
        await connect(broker.url())


async def test_the_wrong_scheme_for_a_port_is_explained(broker, tmp_path, certificates):
    with pytest.raises(ConfigError, match="speaks TLS"):
        await connect(broker.url().replace("mqtt:", "mqtts:"))
    with Broker(tmp_path, tls=certificates) as secure, pytest.raises(ConfigError, match="write mqtts://"):
        await connect(secure.url().replace("mqtts:", "mqtt:"))
