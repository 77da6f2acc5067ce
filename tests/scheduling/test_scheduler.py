import asyncio
import random

import pytest

from scaffolding import Overloaded, Scaffold, WorkerError, WorkerLost, WorkerUnavailable
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.support.scripts import forever, run, spans


@pytest.fixture(autouse=True)
def short_backoffs(monkeypatch):
    monkeypatch.setattr("scaffolding.scheduling.health.MIN_BACKOFF", 0.001)


async def test_runs_take_turns_so_a_small_one_is_not_stuck_and_a_large_one_does_not_starve():
    worker = ScriptedWorker("1", capacity=1)
    async with Scaffold(worker) as scaffold:
        large = asyncio.create_task(scaffold.run(MajorityVote(n=200), "large"))
        while not worker.tasks:  # noqa: ASYNC110
            await asyncio.sleep(0)
        await asyncio.gather(large, *(scaffold.run(MajorityVote(n=2), name) for name in "ab"))
    order = "".join(task.prompt.question[0] for task in worker.tasks)
    assert "ablab" in order[:20]
    assert [task.path[0] for task in worker.tasks if task.prompt.question == "large"] == list(range(200))


async def test_a_run_stays_on_one_replica_and_runs_spread_out():
    replicas = [ScriptedWorker("1", delay=0.01) for _ in range(2)]
    async with Scaffold(replicas) as scaffold:
        await asyncio.gather(*(scaffold.run(MajorityVote(n=8), name) for name in "ab"))
    assert [{task.prompt.question for task in replica.tasks} for replica in replicas] == [{"a"}, {"b"}]


async def test_a_run_spills_from_a_full_replica_and_capacity_holds():
    replicas = [ScriptedWorker("1", capacity=capacity) for capacity in (2, 3)]
    assert len((await run(MajorityVote(n=30), replicas)).candidates) == 30
    assert [replica.peak_in_flight for replica in replicas] == [2, 3]


async def test_a_passing_fault_is_retried_with_the_same_seed():
    worker = ScriptedWorker([WorkerUnavailable("503"), WorkerUnavailable("503"), "7"])
    result = await run(Sample(), worker)
    assert (result.answer, result.errors, result.usage.samples) == ("7", (), 1)
    assert (len(worker.tasks), len({task.seed for task in worker.tasks})) == (3, 1)


@pytest.mark.parametrize(
    ("error", "attempts"), [(WorkerUnavailable("x"), 4), (WorkerError("x"), 1), (WorkerLost("x"), 1)]
)
async def test_retries_are_bounded_and_only_for_passing_faults(error, attempts):
    worker = ScriptedWorker([error])
    with pytest.raises(type(error)):
        await run(Sample(), worker)
    assert len(worker.tasks) == attempts


async def test_retry_after_is_obeyed():
    result = await run(Sample(), ScriptedWorker([WorkerUnavailable("429", retry_after=0.2), "7"]))
    assert result.usage.seconds >= 0.19


async def test_a_failing_replica_backs_off_and_is_then_tried_again():
    flaky = ScriptedWorker([WorkerUnavailable("503", retry_after=0.3), "1"])
    async with Scaffold([flaky, ScriptedWorker("2")]) as scaffold:
        first = await scaffold.run(Sample(), "Q?")
        assert (first.answer, spans(first, "generate")[0].attempts) == ("2", 2)
        await until(lambda: not scaffold._scheduler.pool("generator").replicas[0].health.paused)
        assert (await scaffold.run(Sample(), "Q?")).answer == "1"


async def test_the_queue_is_bounded():
    worker = ScriptedWorker(forever, capacity=2)
    async with Scaffold(worker, max_queued=3) as scaffold:
        filling = asyncio.create_task(scaffold.run(MajorityVote(n=5), "Q?"))
        await until(lambda: worker.in_flight == 2)
        with pytest.raises(Overloaded, match="max_queued"):
            await scaffold.run(Sample(), "Q?")
        filling.cancel()


@pytest.mark.parametrize("seed", range(20))
async def test_random_faults_and_cancellations_leak_no_slot(seed):
    rng = random.Random(seed)

    async def script(task):
        for _ in range(rng.randrange(6)):
            await asyncio.sleep(0)
        return rng.choices(["1", WorkerUnavailable("x"), WorkerError("x"), WorkerLost("x")], [200, 10, 10, 1])[0]

    replicas = [ScriptedWorker(script, capacity=rng.randint(1, 3)) for _ in range(3)]
    async with Scaffold(replicas) as scaffold:
        runs = []
        for _ in range(30):
            runs.append(asyncio.create_task(scaffold.run(MajorityVote(n=rng.randint(1, 12)), "Q?")))
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            if rng.random() < 0.5:
                rng.choice(runs).cancel()
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        pool = scaffold._scheduler.pool("generator")
        assert (pool.queued, pool._router.runs, [replica.busy for replica in pool.replicas]) == (0, {}, [0, 0, 0])
    assert all(isinstance(each, asyncio.CancelledError | WorkerError) or each.answer == "1" for each in outcomes)
    assert all(replica.peak_in_flight <= replica.capacity for replica in replicas)
