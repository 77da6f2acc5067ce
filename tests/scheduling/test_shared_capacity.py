"""A worker has one capacity, however many roles, pools, scaffolds and judges use it."""

import asyncio
import threading
import time

import pytest

from scaffolding import Candidate, Scaffold, ScoreTask, WorkerLost
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import JudgeWorker

from tests.support import until
from tests.support.scripts import forever, run


async def in_both_roles(ctx, prompt):
    votes = [ctx.run(MajorityVote(n=10), prompt, role=role) for role in ("generator", "critic")]
    return (await asyncio.gather(*votes))[0]


@pytest.mark.parametrize("beside_generator", [0, 1])
@pytest.mark.parametrize("beside_critic", [0, 1])
async def test_in_two_roles(beside_generator, beside_critic):
    shared, *others = [ScriptedWorker("1", capacity=2, delay=0.001) for _ in range(3)]
    generator, critic = [shared, *others[:beside_generator]], [shared, *others[1 : 1 + beside_critic]]
    result = await run(in_both_roles, generator, roles={"critic": critic})
    assert (result.usage.samples, result.errors, shared.peak_in_flight) == (20, (), 2)


async def test_in_two_scaffolds_and_a_judge_which_all_get_their_turn():
    worker = ScriptedWorker("Yes.", capacity=2, delay=0.001)
    async with Scaffold(worker) as one, Scaffold(ScriptedWorker("1"), JudgeWorker(worker)) as other:
        large = one.start(MajorityVote(n=1000), "large")
        await until(lambda: worker.in_flight == 2)
        assert (await other.run(BestOfN(n=4), "small")).score == 1
        assert not large.done()
    assert worker.peak_in_flight == 2


async def test_a_loss_in_one_pool_fails_the_tasks_that_wait_in_another():
    async def script(task):
        await until(lambda: other.roles["generator"].queued)
        return WorkerLost("gone")

    worker = ScriptedWorker(script, capacity=1)
    async with Scaffold(worker) as one, Scaffold(worker) as other:
        outcomes = await asyncio.gather(one.run(Sample(), "Q?"), other.run(Sample(), "Q?"), return_exceptions=True)
    assert ([type(each) for each in outcomes], len(worker.tasks)) == ([WorkerLost] * 2, 1)


async def test_a_worker_that_was_lost_serves_the_next_scaffold_that_starts_it():
    worker = ScriptedWorker([WorkerLost("gone"), "1"])
    async with Scaffold(worker) as first:
        with pytest.raises(WorkerLost):
            await first.run(Sample(), "Q?")
        assert first.roles["generator"].lost
    assert (await run(Sample(), worker)).answer == "1"


async def test_closing_a_judge_fails_the_scores_that_wait_for_its_worker():
    task = ScoreTask(candidate=Candidate(prompt="Q?", text="4"))
    async with JudgeWorker(worker := ScriptedWorker(forever, capacity=1)) as judge:
        running, waiting = (asyncio.create_task(judge.score(task)) for _ in range(2))
        await until(lambda: worker.in_flight)
    for late in waiting, judge.score(task):
        with pytest.raises(WorkerLost, match="closed"):
            await late
    running.cancel()


async def test_roles_show_their_load():
    worker = ScriptedWorker(forever, capacity=2)
    async with Scaffold(worker) as scaffold:
        scaffold.start(MajorityVote(n=5), "Q?")
        await until(lambda: worker.in_flight == 2)
        status = scaffold.roles["generator"]
        assert (status.workers, status.capacity, status.queued, status.lost) == ((worker,), 2, 3, None)
        assert list(scaffold.roles) == ["generator", "reward"]


class Blocking:
    """A reward that notes how many of its calls overlap."""

    def __init__(self):
        self.release, self.calls, self.running, self.peak = threading.Event(), 0, 0, 0

    def score(self, candidate):
        self.calls += 1
        self.running += 1
        self.peak = max(self.peak, self.running)
        self.release.wait()
        time.sleep(0.001)
        self.running -= 1
        return 1


async def test_a_cancelled_call_of_a_blocking_reward_still_keeps_the_next_one_waiting():
    reward = Blocking()
    async with Scaffold(ScriptedWorker("1"), reward.score) as scaffold:
        for _ in range(4):
            handle = scaffold.start(BestOfN(n=1), "Q?")
            await until(lambda: handle.usage.scores and reward.calls)  # noqa: B023
            handle.cancel()
            await until(handle.done)
        reward.release.set()
        assert (await scaffold.run(BestOfN(n=1), "Q?")).score == 1
    assert (reward.peak, reward.calls) == (1, 2)


async def test_a_blocking_reward_in_two_roles_runs_one_call_at_a_time():
    async def score_twice(ctx, prompt):
        draft = await ctx.generate(prompt)
        return (await asyncio.gather(*(ctx.score(draft, role=role) for role in ["reward", "critic"] * 5)))[0]

    reward = Blocking()
    reward.release.set()
    await run(score_twice, ScriptedWorker("1"), reward=reward.score, roles={"critic": reward.score})
    assert (reward.peak, reward.calls) == (1, 10)
