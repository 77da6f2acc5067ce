import asyncio
import math

import pytest

from scaffolding import Budget, Capabilities, ConfigError, Delta, Sampling, Worker, WorkerError
from scaffolding.controllers import DVTS, MajorityVote, WeightedVote
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import by_branch, run


async def weigh(*pairs):
    texts = [f"Sample {'abcdefgh'[at]}: {text}" for at, (text, _) in enumerate(pairs)]
    scores = {text: score for text, (_, score) in zip(texts, pairs, strict=True)}
    return await run(WeightedVote(n=len(pairs)), by_branch(*texts), reward=lambda each: scores[each.text])


async def test_the_heaviest_answer_is_neither_the_commonest_nor_the_best_scored():
    # 1 weighs 0.3, 2 weighs 0.9, and one half weighs 0.4 + 0.6.
    result = await weigh(*[("1", 0.1)] * 3, ("2", 0.9), ("0.5", 0.4), (r"\boxed{\frac12}", 0.6), ("no idea", 5))
    assert (result.text, result.score, len(result.candidates)) == (r"Sample f: \boxed{\frac12}", 0.6, 7)


async def test_a_tie_goes_to_the_first_launched_and_nan_has_no_vote():
    result = await weigh(("3", math.nan), ("1", 0.25), ("3", 0.5), ("1", 0.25), ("3", math.nan))
    assert result.text == "Sample b: 1"


async def test_without_votes_there_is_no_answer():
    result = await weigh(("7", math.nan), ("hm", 0.1), ("well", 0.2))
    assert (result.answer, result.score) == (None, 0.2)
    with pytest.raises(WorkerError, match="NaN"):
        await weigh(("7", math.nan))


async def test_a_negative_weight_is_refused_with_advice():
    with pytest.raises(ConfigError, match=r"gave -0\.5.*sigmoid.*BestOfN"):
        await weigh(("1", 2), ("2", -0.5))


@pytest.mark.parametrize("method", [WeightedVote(n=4), DVTS(n=2, branching=2)])
async def test_a_negative_reward_is_refused_without_waiting_for_the_rest(method):
    async def script(task):
        if task.prefix or task.path[0]:  # a later step, or a later sample
            await asyncio.Event().wait()
        return "First.\n\nIt is 1"

    with pytest.raises(ConfigError, match=r"gave -2:"):
        await run(method, ScriptedWorker(script), reward=lambda _: -2)


@pytest.mark.parametrize(("alone", "winner"), [(0.5, "2"), (0.7, "1")])
async def test_without_a_reward_a_sample_weighs_its_mean_token_probability(alone, winner):
    class Known(Worker):
        capabilities = Capabilities(generate=True, sampling=frozenset(Sampling.model_fields))

        async def generate(self, task, emit):
            text, probability = [("1", alone), ("2", 0.3), ("2", 0.3)][task.path[0]]
            return Delta(text=text, logprobs=(math.log(probability),) * 2, completion_tokens=2)

    result = await run(WeightedVote(n=3), Known())
    assert (result.answer, result.scored_by) == (winner, "logprobs")


async def test_it_goes_on_after_a_failure_and_within_a_budget():
    worker = by_branch(WorkerError("lost"), "It is 4", "It is 5", "It is 5")
    result = await run(WeightedVote(n=4), worker, sampling=Sampling(max_tokens=3), budget=Budget(tokens=6))
    assert (result.answer, len(result.candidates), len(result.errors), result.stop_reason) == ("4", 2, 1, "budget")


async def test_it_nests_in_a_vote():
    worker = ScriptedWorker(lambda task: str([[1, 1, 9], [2, 2, 3], [3, 3, 2]][task.path[0]][task.path[1]]))
    result = await run(MajorityVote(WeightedVote(n=3), n=3), worker, reward=lambda each: int(each.text) ** 2)
    assert ([each.answer for each in result.candidates], result.answer) == (["9", "3", "3"], "3")
