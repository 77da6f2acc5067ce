import os
import socket

import pytest

from tests.support import need_module
from tests.support.broker import Broker, Certificates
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
    """Ours for the whole test, and refusing connections."""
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
    """Starts a member at once. Await the result to know that it has joined."""

    def join(*flags, worker=WORKER, query="", **variables):
        flags += ("--worker", worker) if worker else ()
        return launch("join", broker.url() + query, *flags, **variables).says("Joined")

    return join
