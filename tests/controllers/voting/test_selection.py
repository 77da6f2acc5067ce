import itertools
import math

import pytest

from scaffolding import Candidate, Sampling, WorkerError
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import by_branch, run


@pytest.mark.parametrize(
    ("replies", "text"),
    [
        (["7", "0.5", "7", r"\boxed{\frac{1}{2}}", "1/2"], "0.5"),
        (["3", "8", "8", "3"], "3"),
        (["No idea.", "No idea.", "No idea.", "6"], "6"),
        (["a b c 9 and on", "a b c 9 and on", "2"], "2"),
        ([r"\boxed{9} and so on and on", r"\boxed{9} and so on and on", "2"], r"\boxed{9} and so on "),
    ],
    ids=["equivalent answers", "a tie", "abstentions", "cut off before an answer", "cut off after one"],
)
async def test_a_vote(replies, text):
    result = await run(MajorityVote(n=len(replies)), by_branch(*replies), sampling=Sampling(max_tokens=4))
    assert (result.text, len(result.candidates)) == (text, len(replies))


async def test_with_no_votes_there_is_no_answer():
    result = await run(MajorityVote(n=2), by_branch("Hm.", "Well."))
    assert (result.answer, result.text) == (None, "Hm.")


async def test_a_kind_of_ones_own_is_grouped_around_the_commonest_answers():
    class Near:
        def extract(self, text):
            return text

        def equivalent(self, a, b):
            return abs(int(a) - int(b)) <= 1

    # 2 is near both 1 and 3, and joins the commoner. A group's first member stands for it.
    assert (await run(MajorityVote(n=5), by_branch("1", "2", "3", "4", "3"), kind=Near())).answer == "2"


@pytest.mark.parametrize(
    ("scores", "winner"), [([1, 3, 2], 1), ([-2, -1, -1], 1), ([math.nan, -math.inf], 1), ([1, math.nan, 2], 2)]
)
async def test_best_of_n(scores, winner):
    def table(candidate):
        return scores[int(candidate.text)]

    result = await run(BestOfN(n=len(scores)), by_branch(*map(str, range(len(scores)))), reward=table)
    assert (result.answer, result.score, result.scored_by) == (str(winner), scores[winner], "table")
    assert [candidate.text for candidate in result.candidates] == list(map(str, range(len(scores))))


@pytest.mark.parametrize("controller", [BestOfN(n=2), BeamSearch(n=2)])
async def test_nan_does_not_win_even_alone(controller):
    with pytest.raises(WorkerError, match="NaN"):
        await run(controller, ScriptedWorker("1\n\n2"), reward=lambda _: math.nan)


@pytest.mark.parametrize("controller", [BestOfN(n=2), BeamSearch(n=2)])
async def test_log_probabilities_are_asked_for_only_without_a_reward(controller):
    worker = ScriptedWorker("It is 1")
    result = await run(controller, worker)
    assert (result.score, result.scored_by) == (-1, "logprobs")
    await run(controller, worker, reward=lambda _: 1)
    assert [task.sampling.logprobs for task in worker.tasks] == [True, True, False, False]


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([MajorityVote, BestOfN, BeamSearch], repeat=2)))
async def test_any_nests_in_any_from_a_prompt_or_a_candidate(outer, inner):
    worker = ScriptedWorker(lambda task: "so 4" if task.prefix.endswith("\n\n") else "Think.\n\nso 4")
    for start, prefix in ("Q?", ""), (Candidate(prompt="Q?", text="Well: "), "Well: "):
        result = await run(outer(inner(n=2), n=3), worker, prompt=start)
        assert (result.text, result.answer, len(result.candidates)) == (f"{prefix}Think.\n\nso 4", "4", 3)
