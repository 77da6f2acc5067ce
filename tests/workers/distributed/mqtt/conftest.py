import os
import socket
from contextlib import AsyncExitStack

import pytest

from scaffolding.testing import ScriptedWorker

from tests.support import need_module
from tests.support.broker import Broker, Certificates
from tests.workers.distributed.mqtt.member_code import script
from tests.workers.distributed.mqtt.programs import WORKER, Program


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    need_module("aiomqtt")
    for name in [name for name in os.environ if name.startswith("SCAFFOLDING_MQTT_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def held_port():
    """A port that is reserved for the whole test, and refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def launch(tmp_path):
    programs = []

    def launch(*arguments, **variables):
        programs.append(Program(tmp_path, len(programs), arguments, os.environ | variables))
        return programs[-1]

    yield launch
    for program in programs:
        program.process.kill()
        program.process.wait()
        assert "Traceback" not in program.err, program.err


@pytest.fixture
def join(launch, broker):
    """Starts a `scaffolding join` process at once. Await the result to wait until it has joined."""

    def join(*flags, worker=WORKER, query="", **variables):
        flags += ("--worker", worker) if worker else ()
        return launch("join", broker.url() + query, *flags, **variables).says("Joined")

    return join


@pytest.fixture
async def join_here(broker, tmp_path, monkeypatch):
    """Adds a member that runs in the test's own process, for tests that send it no signal."""
    from scaffolding.workers.distributed.mqtt.address import parse_address
    from scaffolding.workers.distributed.mqtt.member import Member

    async def join_here(worker=None, *, query="", reward=False, model=None):
        worker = await members.enter_async_context(worker or ScriptedWorker(script, capacity=16))
        member = Member(parse_address(broker.url() + query), worker, reward=reward, model=model)
        return await members.enter_async_context(member)

    monkeypatch.chdir(tmp_path)  # `script` leaves its files in the working directory.
    async with AsyncExitStack() as members:
        yield join_here
