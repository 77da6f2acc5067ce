import asyncio
import random

import pytest

from scaffolding import Budget, BudgetExceeded, Candidate, Capabilities, Delta, Sampling, Worker, WorkerError
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import by_branch, forever, run, spans, words

TEN = Sampling(max_tokens=10)


async def test_fewer_whole_samples_and_not_many_cut_ones():
    worker = ScriptedWorker(words(7) + "5")
    result = await run(MajorityVote(n=20), worker, sampling=TEN, budget=Budget(tokens=35))
    assert [candidate.finish_reason for candidate in result.candidates] == ["end"] * 4
    assert (result.answer, result.usage.completion_tokens, result.stop_reason, result.errors) == ("5", 35, "budget", ())
    assert worker.peak_in_flight == 3


async def test_refunds_let_every_sample_run_earliest_branch_first():
    async def late_then_early(ctx, prompt):
        pending = [ctx.generate(prompt) for _ in range(4)]
        return (await asyncio.gather(*[asyncio.create_task(each) for each in reversed(pending)]))[0]

    worker = ScriptedWorker("1")
    result = await run(late_then_early, worker, sampling=TEN, budget=Budget(tokens=10))
    assert [task.path for task in worker.tasks] == [(3,), (0,), (1,), (2,)]  # the first to ask found nobody waiting
    assert result.stop_reason == "done"


async def test_a_budget_below_max_tokens_cuts_the_one_sample():
    result = await run(Sample(), ScriptedWorker("1 2 3 4 5"), budget=Budget(tokens=3))
    assert (result.text, result.answer, result.stop_reason) == ("1 2 3 ", None, "budget")


async def test_a_spent_budget_raises_in_the_controller_without_cancelling_it():
    async def greedy(ctx, prompt):
        first = await ctx.generate(prompt)
        for _ in range(2):
            with pytest.raises(BudgetExceeded, match="10 tokens"):
                await ctx.generate(prompt)
        return await ctx.score(first)

    result = await run(greedy, ScriptedWorker(words(10)), reward=lambda _: 2, sampling=TEN, budget=Budget(tokens=10))
    assert (result.score, result.usage.samples) == (2, 1)


async def test_a_branch_that_waits_on_its_own_budget_does_not_hold_up_others():
    release = asyncio.Event()

    async def held():
        await release.wait()
        return "1"

    async def releasing():
        release.set()
        return "2"

    async def controller(ctx, prompt):
        narrow = asyncio.create_task(ctx.run(MajorityVote(n=3), prompt, budget=Budget(tokens=10)))
        for _ in range(10):
            await asyncio.sleep(0)
        await ctx.generate(prompt)
        return await narrow

    assert (await run(controller, by_branch(held, releasing), sampling=TEN, budget=Budget(tokens=100))).answer == "1"


@pytest.mark.parametrize("seed", range(25))
async def test_nested_budgets_hold_under_random_lengths_timing_and_cancellation(seed):
    rng, limits, accounts = random.Random(seed), {}, set()

    async def script(task):
        for _ in range(rng.randrange(10)):
            await asyncio.sleep(0)
        return words(rng.randint(0, 12))

    async def tree(ctx, prompt):
        accounts.update(ctx._limits.accounts)
        if len(ctx._path) == 3:
            return await ctx.generate(await ctx.generate(prompt))
        doomed = asyncio.create_task(ctx.generate(prompt))
        limits[ctx._path] = rng.choice([5, 30, 90, 1000])
        asyncio.get_running_loop().call_later(rng.random() / 1000, doomed.cancel)
        doomed.add_done_callback(lambda task: task.cancelled() or task.exception())
        return (await ctx.gather(tree, [prompt] * 3, budget=Budget(tokens=limits[ctx._path])))[0]

    async def root(ctx, prompt):
        try:
            return await tree(ctx, prompt)
        except BudgetExceeded:
            return ctx.finish(Candidate(prompt=prompt), "length")

    result = await run(root, ScriptedWorker(script, capacity=4), sampling=TEN, budget=Budget(tokens=200))
    generated = spans(result, "generate")
    assert 0 < result.usage.completion_tokens <= 200
    for branch in spans(result, "controller")[1:]:
        inside = sum(span.completion_tokens for span in generated if span.path[: len(branch.path)] == branch.path)
        assert inside <= limits[branch.path[:-1]]
    assert {account.reserved for account in accounts} == {0}


async def test_when_seconds_run_out_the_method_returns_its_best_so_far():
    worker = by_branch("4", forever, "4", forever, capacity=4)
    result = await run(MajorityVote(n=4), worker, budget=Budget(seconds=0.3))
    assert (result.answer, len(result.candidates), result.stop_reason, worker.in_flight) == ("4", 2, "budget", 0)
    with pytest.raises(BudgetExceeded, match="seconds"):
        await run(MajorityVote(n=4), ScriptedWorker(forever, capacity=1), budget=Budget(seconds=0.01))


async def test_an_inner_budget_cannot_outlast_the_outer():
    with pytest.raises(BudgetExceeded):
        controller = lambda ctx, prompt: ctx.run(Sample(), prompt, budget=Budget(seconds=1000))  # noqa: E731
        await run(controller, ScriptedWorker(forever), budget=Budget(seconds=0.01))


async def test_scoring_goes_on_for_the_grace_period_and_no_longer():
    async def reward(candidate):
        await (forever() if candidate.text == "2" else asyncio.sleep(0.3))
        return 1

    result = await run(BestOfN(n=2), by_branch("1", "2"), reward=reward, budget=Budget(seconds=0.25, grace=1))
    assert [(candidate.text, candidate.score) for candidate in result.candidates] == [("1", 1)]
    assert result.stop_reason == "budget"


async def test_a_worker_that_overruns_max_tokens_is_an_error():
    class Talkative(Worker):
        capabilities = Capabilities(generate=True)

        async def generate(self, task, emit):
            return Delta(text="1", completion_tokens=11)

    with pytest.raises(WorkerError, match="11 tokens, past max_tokens=10"):
        await run(Sample(), Talkative(), sampling=TEN)
