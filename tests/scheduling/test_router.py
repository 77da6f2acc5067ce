import asyncio

from scaffolding import Scaffold, WorkerUnavailable
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.scheduling import pool
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.support.faults import SteadyWorker
from tests.support.scripts import forever


async def test_a_slow_replica_gets_less_work_though_none_is_full():
    slow, fast = SteadyWorker(0.2, 64), SteadyWorker(0.002, 64)
    async with Scaffold([slow, fast]) as scaffold:

        async def user():
            for _ in range(15):
                await scaffold.run(Sample(), "Q?")

        await asyncio.gather(*(scaffold.run(Sample(), "Q?") for _ in range(2)))  # each is timed once
        assert (slow.started, fast.started) == (1, 1)
        await user()  # by load alone, each of these would go to the first replica
    assert (slow.started, fast.started) == (1, 16)


async def test_a_failing_replica_is_probed_with_one_task_and_then_trusted(monkeypatch):
    monkeypatch.setattr("scaffolding.scheduling.health.MIN_BACKOFF", 0.001)
    verdict = asyncio.Event()

    async def recovering(task):
        if len(flaky.tasks) == 1:
            return WorkerUnavailable("503")
        await verdict.wait()
        return await forever(task) if len(flaky.tasks) > 2 else "1"

    flaky, steady = ScriptedWorker(recovering, capacity=8), ScriptedWorker(forever, capacity=2)
    async with Scaffold([flaky, steady]) as scaffold:
        runs = [asyncio.create_task(scaffold.run(Sample(), "Q?"))]
        await until(lambda: steady.in_flight)
        runs.append(asyncio.create_task(scaffold.run(MajorityVote(n=20), "Q?")))
        await until(lambda: flaky.in_flight)
        await asyncio.sleep(0.02)
        assert flaky.in_flight == 1
        verdict.set()
        await until(lambda: flaky.in_flight == 8)
        for each in runs:
            each.cancel()


async def test_failed_probes_use_up_no_retries(monkeypatch):
    monkeypatch.setattr("scaffolding.scheduling.health.MIN_BACKOFF", 0.0001)
    free = asyncio.Event()

    async def held(task):
        await free.wait()
        return "1"

    steady, broken = ScriptedWorker(held, capacity=1), ScriptedWorker([WorkerUnavailable("503")], capacity=1)
    async with Scaffold([steady, broken], retries=1) as scaffold:
        voting = asyncio.create_task(scaffold.run(MajorityVote(n=2), "Q?"))
        await until(lambda: len(broken.tasks) >= 6 or voting.done())
        free.set()
        result = await voting
    assert (len(result.candidates), result.errors) == (2, ())
    assert len({task.seed for task in broken.tasks}) == 1


async def test_a_continuation_waits_for_the_replica_with_its_prefix_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(pool, "AFFINITY_TIMEOUT", 0.1)
    clock = asyncio.get_running_loop().time

    async def script(task):
        return await forever(task) if task.prefix else "one two three "

    async def fork(ctx, prompt):
        first = await ctx.generate(prompt)
        stuck = asyncio.create_task(ctx.generate(first))
        await until(lambda: home.in_flight)
        began = clock()
        second = await ctx.generate(first)
        assert clock() - began >= 0.099
        stuck.cancel()
        return second

    home, other = ScriptedWorker(script, capacity=1), ScriptedWorker("4", capacity=1)
    async with Scaffold([home, other]) as scaffold:
        assert (await scaffold.run(fork, "Q?")).text == "one two three 4"


async def test_a_run_whose_home_is_stuck_is_not_starved_by_runs_elsewhere():
    stuck, busy = ScriptedWorker(forever, capacity=1), ScriptedWorker("1", capacity=1)
    async with Scaffold([stuck, busy]) as scaffold:
        large = asyncio.create_task(scaffold.run(MajorityVote(n=300), "large"))
        small = asyncio.create_task(scaffold.run(MajorityVote(n=300), "other"))
        await until(lambda: len(busy.tasks) > 100)
        large.cancel()
        small.cancel()
    assert 30 < sum(task.prompt.question == "large" for task in busy.tasks[:100]) < 70
