"""The rules of a run, for every search."""

import asyncio
import dataclasses
import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffolding import Budget, BudgetExceeded, Candidate, ConfigError, Sampling, Scaffold, WorkerError
from scaffolding.controllers import ABMCTS, DVTS, MCTS, BeamSearch, MajorityVote, ParticleFilter, Rebase, Sample
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.support.scripts import forever, run, spans

STEPWISE = [BeamSearch, DVTS, Rebase, ParticleFilter, MCTS]
KINDS = [*STEPWISE, ABMCTS]
SAMPLING = Sampling(max_tokens=12)

every_kind = pytest.mark.parametrize("kind", KINDS)
quick = settings(max_examples=30)
seeds = st.integers(0, 2**32)


def searches(kind):
    options = {"n": st.sampled_from([2, 4, 6]) if kind is DVTS else st.integers(1, 9)}
    if kind in STEPWISE:
        options |= {"max_steps": st.integers(1, 5), "step_tokens": st.sampled_from([None, 1, 3])}
    if kind in (BeamSearch, DVTS, MCTS):
        options["branching"] = st.integers(1, 2)
    if kind in (MCTS, ABMCTS):
        options["batch"] = st.integers(1, 5)
    if kind is MCTS:
        options["rollout"] = st.booleans()
    return st.builds(kind, **options)


def most_generations(search):
    if isinstance(search, MCTS):
        return 2 * search.n + 1 if search.rollout else search.n + 1
    return search.n * getattr(search, "max_steps", 1)


class World:
    """A model and a reward whose outputs depend only on what they are asked, and whose pace depends on `timing`."""

    def __init__(self, *, timing=0, failing=0.0, nan=0.0):
        self._pace, self._failing, self._nan = Random(timing), failing, nan
        self.worker = ScriptedWorker(self._write)
        self.failures = 0

    async def _dawdle(self):
        for _ in range(self._pace.randrange(12)):
            await asyncio.sleep(0)

    async def _write(self, task):
        await self._dawdle()
        random = Random(task.seed)
        if random.random() < self._failing:
            self.failures += 1
            return WorkerError("broken")
        steps = [f"step {random.choice('abcdef')}\n\n" for _ in range(random.randrange(4))]
        return f"{''.join(steps)}so {random.randrange(3)}"

    async def reward(self, candidate):
        await self._dawdle()
        random = Random(candidate.text)
        return math.nan if random.random() < self._nan else random.randrange(5) / 4

    async def run(self, search, seed, **options):
        """The result, or our error, once nothing of the run is left."""
        before = asyncio.all_tasks()
        async with Scaffold(self.worker, self.reward) as scaffold:
            try:
                outcome = await scaffold.run(search, "Q?", sampling=SAMPLING, seed=seed, **options)
            except (WorkerError, BudgetExceeded) as error:
                outcome = error
            assert (asyncio.all_tasks(), self.worker.in_flight) == (before, 0)
        assert len(self.worker.tasks) <= most_generations(search)
        return outcome


@pytest.mark.slow
@every_kind
@quick
@given(data=st.data(), seed=seeds, failing=st.sampled_from([0, 0.2]))
async def test_timing_changes_nothing(kind, data, seed, failing):
    search, seen = data.draw(searches(kind)), []
    for timing in range(2):
        world = World(timing=timing, failing=failing)
        result = await world.run(search, seed)
        outcome = repr(result) if isinstance(result, Exception) else (result.text, result.candidates)
        seen.append((outcome, Counter((task.seed, task.prompt, task.prefix) for task in world.worker.tasks)))
    assert seen[0] == seen[1]


@pytest.mark.slow
@every_kind
@quick
@given(data=st.data(), seed=seeds, tokens=st.integers(1, 60))
async def test_a_budget_is_hard_and_leaves_the_best_so_far(kind, data, seed, tokens):
    search = data.draw(searches(kind))
    # The first generation may have the whole budget, so there is always something to return.
    result = await World(timing=seed).run(search, seed, budget=Budget(tokens=tokens))
    assert result.usage.completion_tokens <= tokens and result.text and result.score is not None
    assert not result.errors and all(path.tokens <= SAMPLING.max_tokens for path in result.candidates)
    if result.stop_reason == "done":
        assert result.candidates == (await World().run(search, seed)).candidates


@pytest.mark.slow
@every_kind
@quick
@given(data=st.data(), seed=seeds, failing=st.sampled_from([0, 0.1, 0.5]), nan=st.sampled_from([0, 0.3]))
async def test_failures_are_recorded_and_nan_never_wins(kind, data, seed, failing, nan):
    world = World(timing=seed, failing=failing, nan=nan)
    result = await world.run(data.draw(searches(kind)), seed)
    if isinstance(result, Exception):
        assert (world.failures and "broken" in str(result)) or (nan and "NaN" in str(result))
    else:
        assert sum("broken" in str(error) for error in result.errors) == world.failures
        assert 0 <= result.score <= 1 and result.text in [path.text for path in result.candidates]


@pytest.mark.slow
@every_kind
@quick
@given(data=st.data(), seed=seeds, ticks=st.integers(0, 80))
async def test_cancelling_at_any_moment_leaves_nothing_running(kind, data, seed, ticks):
    search, world, before = data.draw(searches(kind)), World(timing=seed), asyncio.all_tasks()

    async def impatient(ctx, prompt):
        searching = asyncio.create_task(ctx.run(search, prompt))
        ours = asyncio.all_tasks() - {searching}
        for _ in range(ticks):
            await asyncio.sleep(0)
        was_running = searching.cancel()
        await asyncio.wait([searching])
        assert (searching.cancelled(), asyncio.all_tasks(), world.worker.in_flight) == (was_running, ours, 0)
        return Candidate(prompt=prompt)

    result = await run(impatient, world.worker, reward=world.reward, sampling=SAMPLING, seed=seed)
    assert asyncio.all_tasks() == before and all(span.status != "running" for span in result.trace.spans)


def two_steps():
    return ScriptedWorker(lambda task: "so 4" if task.prefix.endswith("\n\n") else "Think.\n\nso 4")


@every_kind
async def test_one_failed_sample_is_skipped_and_with_none_left_the_cause_is_raised(kind):
    replies = iter([WorkerError("broken")])
    result = await run(kind(), ScriptedWorker(lambda task: next(replies, "4" if task.prefix else "Hm.\n\n4")))
    assert (result.answer, [str(error) for error in result.errors]) == ("4", ["broken"])
    with pytest.raises(WorkerError, match="broken"):
        await run(kind(), ScriptedWorker([WorkerError("broken")]))


@every_kind
async def test_when_the_seconds_run_out_the_best_so_far_is_returned(kind):
    async def timed(ctx, prompt):
        return await ctx.run(kind(), prompt, budget=Budget(seconds=0.5))

    replies = iter(["Think.\n\nso 4"])
    result = await run(timed, ScriptedWorker(lambda _: next(replies, None) or forever()))
    assert (result.text.startswith("Think."), result.stop_reason, result.score) == (True, "budget", -1)


@every_kind
async def test_cancellation_reaches_the_model(kind):
    worker = ScriptedWorker(forever)
    async with Scaffold(worker) as scaffold:
        running = asyncio.create_task(scaffold.run(kind(), "Q?"))
        await until(lambda: worker.in_flight > 1)
        running.cancel()
        await asyncio.wait([running])
        assert (running.cancelled(), worker.in_flight) == (True, 0)


@every_kind
async def test_a_tie_goes_to_the_first_launched(kind):
    async def script(task):
        for _ in range(200 - 20 * min(task.path[0], 9) - task.path[1]):
            await asyncio.sleep(0)
        return "1" if not any(task.path) else str(task.seed)

    assert (await run(kind(), ScriptedWorker(script), reward=lambda _: 0.5)).answer == "1"


@every_kind
async def test_nan_does_not_win_even_alone(kind):
    with pytest.raises(WorkerError, match="NaN"):
        await run(kind(), two_steps(), reward=lambda _: math.nan)


@pytest.mark.parametrize("kind", [Rebase, ParticleFilter, MCTS, ABMCTS])
@pytest.mark.parametrize("score", [-0.1, 1.5, math.inf])
async def test_a_score_outside_0_to_1_is_refused_by_the_methods_that_need_one(kind, score):
    with pytest.raises(ConfigError, match=f"{kind.__name__} needs scores from 0 to 1, and the reward gave {score}"):
        await run(kind(), two_steps(), reward=lambda _: score)


@pytest.mark.parametrize("kind", STEPWISE)
async def test_a_worker_that_cannot_continue_is_refused_before_it_generates(kind):
    worker = two_steps()
    worker.capabilities = worker.capabilities.model_copy(update={"continuation": False})
    with pytest.raises(ConfigError, match="cannot continue"):
        await run(kind(), worker)
    assert not worker.tasks
    assert (await run(kind(max_steps=1), worker)).answer == "4"


@every_kind
@pytest.mark.parametrize("given", ["", "Well: "])
async def test_it_nests_in_a_vote_with_no_reward(kind, given):
    prompt = Candidate(prompt="Q?", text=given) if given else "Q?"
    result = await run(MajorityVote(kind(n=4), n=3), two_steps(), prompt=prompt)
    assert [(each.text, each.score) for each in result.candidates] == [(f"{given}Think.\n\nso 4", -1)] * 3
    assert (result.answer, result.scored_by) == ("4", "logprobs")


@every_kind
@pytest.mark.parametrize("inner", KINDS)
async def test_any_search_nests_in_any(kind, inner):
    result = await run(kind(inner(n=4), n=4), two_steps())
    assert (result.text, result.answer, result.candidate.finish_reason) == ("Think.\n\nso 4", "4", "end")


@pytest.mark.parametrize("kind", [ParticleFilter, ABMCTS])
async def test_a_searchs_own_draws_follow_the_seed(kind):
    async def starts(seed):
        worker = ScriptedWorker(lambda task: "1" if task.prefix else f"{task.path[0]}\n\n")
        result = await run(kind(n=16), worker, seed=seed)
        assert len(spans(result, "generate")) >= 16
        return [(task.prompt, task.prefix) for task in worker.tasks]

    assert await starts(1) == await starts(1) != await starts(2)


@every_kind
def test_it_is_a_frozen_value_with_its_inner_controller_first(kind):
    assert kind(n=4) == kind(Sample(), n=4) and len({kind(), kind()}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        kind().n = 3
    with pytest.raises(ConfigError, match="n must be a whole number"):
        kind(n=0)
    with pytest.raises(ConfigError, match="write n=8"):
        kind(8)
    with pytest.raises(TypeError, match="positional"):
        kind(Sample(), 8)
