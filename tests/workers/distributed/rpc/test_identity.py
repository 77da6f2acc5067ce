"""A model's identity crosses the wire when it is asked for, and holds a cluster to one model."""

import pytest

from scaffolding import ConfigError, Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support.identified import Identified
from tests.workers.distributed.rpc.in_memory import MemoryCluster


async def test_members_are_asked_only_for_a_store_and_only_once():
    members = [Identified("a"), Identified("a")]
    async with Scaffold(cluster := MemoryCluster(members)) as scaffold:
        await scaffold.run(MajorityVote(n=8), "Q?")
        assert [member.asked for member in members] == [0, 0]
        assert await cluster.model_identity() == {"weights": "a"}
        await scaffold.run(MajorityVote(n=8), "Q?")
    assert [member.asked for member in members] == [1, 1]


async def test_a_member_without_an_identity_gives_none():
    async with MemoryCluster([ScriptedWorker("1")]) as cluster:
        assert await cluster.model_identity() == {}


async def test_members_with_other_weights_are_named():
    async with MemoryCluster([Identified("a"), Identified("b")]) as cluster:
        with pytest.raises(ConfigError, match=r"member \d runs another model .* weights '[ab]' became '[ab]'"):
            await cluster.model_identity()


async def test_a_member_that_restarts_on_other_weights_gets_no_task():
    async with Scaffold(cluster := MemoryCluster([Identified("a")])) as scaffold:
        await cluster.model_identity()
        await cluster.clients[0].close()
        await cluster.add(restarted := Identified("b"))
        with pytest.raises(ConfigError, match="weights 'a' became 'b'"):
            await scaffold.run(MajorityVote(n=8), "Q?")
    assert restarted.tasks == []
