"""A supervisor whose actor gives an unreadable answer to `load`."""

import json
from types import SimpleNamespace

import pytest

from scaffolding import ConfigError, WorkerError
from scaffolding.scheduling.cluster import Cluster
from scaffolding.workers.distributed.rpc.messages import VERSION

from tests.support import need_module, until

need_module("ray")
HELLO = {"v": VERSION, "member": "a", "name": "a", "model": "m", "capabilities": {"generate": True}, "capacity": 1}


def actor_that_loads(outcome):
    def method(value):
        async def remote():
            return value

        call = SimpleNamespace(remote=remote, options=lambda **_: call)
        return call

    return SimpleNamespace(ping=method(None), load=method(outcome), restart=method(None))


@pytest.mark.parametrize(
    ("outcome", "kind", "words"),
    [
        ((True, json.dumps(HELLO | {"capabilities": {"later": True}}).encode()), ConfigError, "same release"),
        ((True, json.dumps(HELLO | {"v": VERSION - 1}).encode()), ConfigError, f"protocol version {VERSION - 1}"),
        ((False, b'{"later": true}'), ConfigError, "same release"),
        ((False, rb'{"name": "WorkerError", "message": "no \udcff"}'), WorkerError, r"failed to load: no \udcff"),
        (None, WorkerError, "cannot run a replica"),
    ],
    ids=["a capability", "a version", "a failure", "odd text", "anything else"],
)
async def test_an_odd_answer_is_reported_and_not_waited_for(outcome, kind, words, monkeypatch):
    from scaffolding.workers.distributed.ray import supervisor as module

    killed, reports = [], []
    monkeypatch.setattr(module, "ray", SimpleNamespace(is_initialized=lambda: True, kill=killed.append))
    supervisor = module.Supervisor(actor_that_loads(outcome), Cluster(), lambda: reports.append(supervisor.error))
    await until(supervisor._task.done)
    await supervisor.close()
    assert type(reports[-1]) is kind and words in str(reports[-1])
