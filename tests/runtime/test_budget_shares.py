"""Token budgets in a run that sets no `max_tokens`."""

import asyncio
import random

import pytest

from scaffolding import Budget, BudgetExceeded, ConfigError, Sampling
from scaffolding.controllers import BeamSearch, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import run, words


def model(length, *, continues=True, thinks=None):
    """Writes a thought and then "5", in `length(task)` tokens, and goes on from any prefix of that."""

    def script(task):
        return f"<think>{words(length(task) - 1)}</think>5".removeprefix(task.prefix)

    worker = ScriptedWorker(script)
    worker.capabilities = worker.capabilities.model_copy(update={"continuation": continues, "thinks": thinks})
    return worker


@pytest.mark.parametrize(("tokens", "at_once"), [(4_000, 4), (8_000, 7), (20_000, 8), (1_000_000, 8)])
async def test_samples_run_side_by_side(tokens, at_once):
    worker = model(lambda _: 50)
    result = await run(MajorityVote(n=8), worker, budget=Budget(tokens=tokens))
    assert (len(result.candidates), result.cut_off, result.stop_reason) == (8, 0, "done")
    assert worker.peak_in_flight >= at_once


async def test_the_steps_of_a_search_do_too():
    worker = ScriptedWorker("It is 5")
    await run(BeamSearch(n=8), worker, budget=Budget(tokens=20_000))
    assert worker.peak_in_flight == 8


@pytest.mark.parametrize("continues", [True, False])
async def test_samples_that_outgrow_their_shares_still_finish_whole(continues):
    worker = model(lambda _: 3_000, continues=continues)
    result = await run(MajorityVote(n=16), worker, budget=Budget(tokens=48_000 if continues else 70_000))
    assert {(each.text, each.tokens) for each in result.candidates} == {(f"<think>{words(2_999)}</think>5", 3_000)}
    assert (len(result.candidates), result.stop_reason) == (16, "done")
    assert len(worker.tasks) > 16
    assert len({task.seed for task in worker.tasks}) == 16


@pytest.mark.parametrize(("length", "tokens", "finished"), [(600, 4_000, 6), (600, 8_000, 8), (900, 8_000, 8)])
async def test_ordinary_samples_waste_nothing_on_a_worker_that_cannot_continue(length, tokens, finished):
    result = await run(MajorityVote(n=8), model(lambda _: length, continues=False), budget=Budget(tokens=tokens))
    assert [each.answer for each in result.candidates] == ["5"] * finished


async def test_a_worker_that_turns_out_unable_to_continue_samples_again():
    worker = ScriptedWorker(lambda task: ConfigError("It starts a new turn.") if task.prefix else words(900) + "5")
    result = await run(MajorityVote(n=9), worker, budget=Budget(tokens=20_000))
    assert [each.answer for each in result.candidates] == ["5"] * 9
    assert any(task.prefix for task in worker.tasks)


async def test_a_short_budget_finishes_some_samples_rather_than_cutting_all():
    result = await run(MajorityVote(n=64), model(lambda _: 5_000), budget=Budget(tokens=30_000))
    assert (result.answer, result.stop_reason) == ("5", "budget")
    assert sum(each.answer == "5" for each in result.candidates) >= 4
    assert result.cut_off == sum(each.answer is None for each in result.candidates) > 0


@pytest.mark.parametrize(
    ("thinks", "tokens", "limit"), [(None, 3_000, 3_000), (None, 10**6, 32_768), (False, 10**6, 8_192)]
)
async def test_a_lone_sample_gets_all_that_it_may(thinks, tokens, limit):
    worker = model(lambda _: 5, thinks=thinks)
    await run(Sample(), worker, budget=Budget(tokens=tokens))
    assert worker.tasks[0].sampling.max_tokens == limit


async def test_each_branch_gets_all_of_a_budget_of_its_own():
    async def branches(ctx, prompt):
        return (await ctx.gather(Sample(), [prompt] * 4, budget=Budget(tokens=2_000)))[0]

    await run(branches, worker := model(lambda _: 5))
    assert [task.sampling.max_tokens for task in worker.tasks] == [2_000] * 4


async def test_a_reader_sees_one_stream():
    async def read(ctx, prompt):
        async with ctx.stream(prompt) as stream:
            reasons = [delta.finish_reason async for delta in stream]
        assert [reason for reason in reasons if reason] == ["end"]
        return stream.candidate

    result = await run(MajorityVote(read, n=4), worker := model(lambda _: 1_000), budget=Budget(tokens=4_000))
    assert [each.answer for each in result.candidates] == ["5"] * 4
    assert any(task.prefix for task in worker.tasks)


async def test_a_stop_string_across_the_end_of_a_share_is_not_missed():
    worker = ScriptedWorker(lambda task: f"{words(1_023)}STOP HERE more".removeprefix(task.prefix))
    result = await run(MajorityVote(n=2), worker, sampling=Sampling(stop="STOP HERE"), budget=Budget(tokens=2_048))
    assert worker.tasks[0].sampling.max_tokens == 1_024
    assert not any("more" in each.text for each in result.candidates)


async def test_the_budget_is_hard_and_nothing_hangs_whatever_the_lengths():
    rng = random.Random(3)
    for _ in range(60):
        longest, tokens = rng.choice([20, 800, 4_000]), rng.choice([30, 700, 3_000, 12_000])
        worker = model(lambda task, top=longest: 2 + task.seed % top, continues=rng.random() < 0.5)
        method = MajorityVote(MajorityVote(n=rng.randint(1, 3)), n=rng.randint(1, 5))
        try:
            result = await asyncio.wait_for(
                run(method, worker, budget=Budget(tokens=tokens), seed=rng.getrandbits(9)), 60
            )
        except BudgetExceeded:
            assert longest > tokens / 2
            continue
        assert result.usage.completion_tokens <= tokens
        assert result.stop_reason == "budget" or not result.cut_off
