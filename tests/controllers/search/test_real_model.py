"""The searches on SmolLM2-135M, with no reward."""

import asyncio

import pytest

from scaffolding import Prompt, Sampling, Scaffold
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.controllers.search.ab_mcts import ABMCTS
from scaffolding.controllers.search.dvts import DVTS
from scaffolding.controllers.search.mcts import MCTS
from scaffolding.controllers.search.particle_filter import ParticleFilter
from scaffolding.controllers.search.rebase import Rebase

from tests.support.scripts import spans
from tests.support.smol import worker_fixture  # noqa: F401

QUESTION = "Name three rivers."
STEPS = {"step": None, "step_tokens": 3}
STEPWISE = {
    "dvts": DVTS(n=4, branching=2, **STEPS),
    "rebase": Rebase(n=3, **STEPS),
    "particles": ParticleFilter(n=3, **STEPS),
    "mcts": MCTS(n=4, **STEPS),
    "mcts without rollouts": MCTS(n=4, rollout=False, **STEPS),
}


async def ask(worker, controller, **sampling):
    async with Scaffold(worker) as scaffold:
        return await scaffold.run(controller, QUESTION, sampling=Sampling(max_tokens=9, **sampling), seed=1)


@pytest.fixture(scope="module")
def greedy(worker):
    return asyncio.run(ask(worker, Sample(), temperature=0, logprobs=True)).candidate


@pytest.mark.parametrize("name", STEPWISE)
async def test_a_greedy_search_writes_and_scores_what_the_model_would_in_one_go(worker, greedy, name):
    result = await ask(worker, STEPWISE[name], temperature=0)
    assert (result.text, result.candidate.token_ids) == (greedy.text, greedy.token_ids)
    assert result.score == pytest.approx(sum(greedy.logprobs) / len(greedy.logprobs), abs=1e-3)


@pytest.mark.parametrize("name", STEPWISE)
async def test_sampled_searches_in_a_vote_compute_no_step_twice(worker, greedy, name):
    result = await ask(worker, MajorityVote(STEPWISE[name], n=2), temperature=1, ignore_eos=True)
    assert [path.tokens for path in result.candidates] == [9, 9] and not result.errors
    assert len({path.text for winner in result.candidates for path in winner.candidates}) > 1
    # `greedy` has left the prompt in the cache, so only each generation's first decode is left.
    assert result.usage.prompt_tokens - result.usage.cached_tokens == result.usage.samples


async def test_ab_mcts_in_a_vote_revises_and_returns_its_likeliest_answer(worker):
    result = await ask(worker, MajorityVote(ABMCTS(n=10, batch=3), n=2))
    fresh, revised = sorted({span.prompt_tokens for span in spans(result, "generate")})[:2]
    assert revised > fresh + 9 and result.usage.samples == 20
    for winner in result.candidates:
        assert winner.prompt == Prompt(QUESTION)
        assert winner.score == max(sum(each.logprobs) / len(each.logprobs) for each in winner.candidates)
