"""Many tasks through in-memory RPC while members and channels fail."""

import pytest

from scaffolding.testing import ScriptedWorker, check_worker

from tests.support.faults import FaultRun, SteadyWorker
from tests.workers.distributed.rpc.in_memory import MemoryCluster


@pytest.mark.parametrize("make", [lambda: SteadyWorker(0.01), lambda: ScriptedWorker(" ".join(map(str, range(300))))])
async def test_a_cluster_of_rpc_clients_keeps_the_contract(make):
    await check_worker(MemoryCluster([make(), make()]))


async def test_every_task_has_one_result_when_members_die_freeze_join_and_drain():
    cluster = MemoryCluster([SteadyWorker(0.005) for _ in range(4)])

    def freeze():
        cluster.clients[1].up.freeze()
        cluster.clients[1].down.freeze()

    def thaw():
        cluster.clients[1].up.thaw()
        cluster.clients[1].down.thaw()

    run = await FaultRun(cluster).check(
        {
            80: lambda: cluster.clients[0].mark_lost("killed"),
            200: freeze,
            360: lambda: cluster.add(SteadyWorker(0.005)),
            440: thaw,
            600: lambda: cluster.clients[2].member.server.drain(),
        }
    )
    assert run.retried
    assert run.workers == {f"member {index}" for index in range(5)}


@pytest.mark.parametrize("seed", range(2))
async def test_every_task_has_one_result_on_channels_that_lose_repeat_and_delay(seed, monkeypatch):
    monkeypatch.setattr("scaffolding.scheduling.health.MIN_BACKOFF", 0.005)
    cluster = MemoryCluster([SteadyWorker(0.002) for _ in range(3)], seed=seed, loss=0.005, repeats=0.2, delays=0.005)
    assert (await FaultRun(cluster, 600).check()).done == 600
