"""What the methods return when a text is cut off, by `max_tokens` or by the end of a context."""

import pytest

from scaffolding import Candidate, Prompt, PromptTooLong, Sampling, Scaffold
from scaffolding.controllers import (
    ABMCTS,
    DVTS,
    MCTS,
    BeamSearch,
    BestOfN,
    BudgetForcing,
    DeepConf,
    Dynasor,
    OnlineDeepConf,
    ParticleFilter,
    Rebase,
    Refine,
    WeightedVote,
)
from scaffolding.testing import ScriptedWorker
from scaffolding.types.candidate import best

STEPWISE = [
    BeamSearch(n=4, branching=2),
    DVTS(n=4, branching=2),
    Rebase(n=4),
    ParticleFilter(n=4),
    MCTS(n=8),
    MCTS(n=8, rollout=False),
]
RAMBLE = "and so on " * 20


async def run(method, script, reward=None, *, start="Q?", max_tokens=12):
    async with Scaffold(ScriptedWorker(script), reward) as scaffold:
        return await scaffold.run(method, start, sampling=Sampling(max_tokens=max_tokens), seed=3)


def likes_rambling(candidate):
    return 0.99 if "so on" in candidate.text else 0.01


def likes_good_steps(candidate):
    return 0.9 if candidate.text.startswith("good") else 0.1


def two_steps_fit():
    first = iter(["poor start\n\n", "good start\n\n"] * 20)

    def script(task):
        if not task.prefix:
            return next(first)
        return PromptTooLong("full") if task.prefix.count("\n\n") >= 2 else "then 7\n\n"

    return script


@pytest.mark.parametrize("search", STEPWISE[:4], ids=repr)
async def test_a_search_that_fills_the_context_returns_its_best_path(search):
    result = await run(search, two_steps_fit(), likes_good_steps)
    assert (result.text, result.score, result.answer) == ("good start\n\nthen 7\n\n", 0.9, None)
    assert (result.candidate.finish_reason, result.stop_reason) == ("length", "done")


@pytest.mark.parametrize("search", STEPWISE, ids=repr)
@pytest.mark.parametrize("reward", [likes_good_steps, None])
async def test_a_context_that_holds_one_step_still_gives_a_path(search, reward):
    result = await run(search, lambda task: PromptTooLong("full") if task.prefix else "good: \\boxed{4}?\n\n", reward)
    assert (result.text, result.answer) == ("good: \\boxed{4}?\n\n", "4")
    assert result.candidate.finish_reason == ("end" if isinstance(search, DVTS) else "length")


@pytest.mark.parametrize("search", STEPWISE, ids=repr)
async def test_a_path_ends_where_the_rewards_context_does(search):
    def reward(candidate):
        if candidate.text.count("step") > 2:
            raise PromptTooLong("full")
        return candidate.text.count("step") / 4

    result = await run(search, "a step\n\n" * 9, reward, max_tokens=40)
    assert (result.text, result.score, result.candidate.finish_reason) == ("a step\n\n" * 2, 0.5, "length")


@pytest.mark.parametrize("method", [*STEPWISE, ABMCTS(n=3), Dynasor(), BudgetForcing(), Refine()], ids=repr)
@pytest.mark.parametrize("start", ["Q?", Candidate(prompt=Prompt("Q?"), text="Given", score=0.5)])
async def test_a_start_that_does_not_fit_is_still_an_error(method, start):
    with pytest.raises(PromptTooLong):
        await run(method, lambda _: PromptTooLong("full"), likes_good_steps, start=start)


@pytest.mark.parametrize("method", [Dynasor(chunk_tokens=3), BudgetForcing(thinking_tokens=3)], ids=repr)
async def test_reasoning_that_fills_the_context_is_returned_cut_off(method):
    result = await run(method, lambda task: PromptTooLong("full") if task.prefix else "one two 3 four")
    assert result.text.startswith("one two 3")
    assert (result.answer, result.candidate.finish_reason) == (None, "length")


async def test_dynasor_answers_with_its_last_probe_when_the_context_is_full():
    def script(task):
        if task.prefix.endswith("\\boxed{"):
            return "8}"
        return PromptTooLong("full") if task.prefix else RAMBLE

    result = await run(Dynasor(chunk_tokens=3), script)
    assert (result.answer, result.candidate.finish_reason) == ("8", "length")


@pytest.mark.parametrize("method", [ABMCTS(n=6, batch=1), Refine()], ids=repr)
async def test_a_revision_that_does_not_fit_leaves_the_draft(method):
    result = await run(
        method, lambda task: PromptTooLong("full") if len(task.prompt.messages) > 1 else "It is 6", likes_good_steps
    )
    assert result.answer == "6"


CHOOSERS = [
    *STEPWISE,
    BestOfN(n=4),
    WeightedVote(n=4),
    ABMCTS(n=4),
    DeepConf(n=4),
    OnlineDeepConf(n=4, warmup=4),
]


@pytest.mark.parametrize("method", CHOOSERS, ids=repr)
@pytest.mark.parametrize("finished", ["It is 5", "I cannot tell"])
async def test_a_finished_sample_beats_a_fragment_that_scores_higher(method, finished):
    result = await run(method, [RAMBLE, finished], likes_rambling)
    assert (result.text, result.candidate.finish_reason) == (finished, "end")


@pytest.mark.parametrize("search", STEPWISE, ids=repr)
async def test_fragments_do_not_crowd_out_a_path_that_has_finished(search):
    first = iter(["and so on\n\n", "It is 5"] * 20)
    result = await run(search, lambda task: RAMBLE if task.prefix else next(first), likes_rambling)
    assert result.answer == "5"


@pytest.mark.parametrize("search", [BeamSearch(n=2, branching=2), DVTS(n=2, branching=2)], ids=repr)
async def test_fragments_do_not_end_a_search_that_has_a_live_path(search):
    result = await run(search, [RAMBLE, "first\n\n", RAMBLE, "second\n\n", RAMBLE, "It is 5"], likes_rambling)
    assert result.text == "first\n\nsecond\n\nIt is 5"


def test_among_fragments_one_that_states_an_answer_wins():
    def fragment(score, answer):
        return Candidate(prompt="Q?", score=score, answer=answer, finish_reason="length")

    assert best([fragment(0.9, None), fragment(0.2, "1"), fragment(0.3, "2")]).answer == "2"
    assert best([fragment(0.1, None), fragment(0.2, None)]).score == 0.2


async def test_refine_keeps_a_whole_draft_over_a_cut_off_revision():
    result = await run(Refine(rounds=1), ["I cannot tell", "Try harder", RAMBLE])
    assert result.text == "I cannot tell"


@pytest.mark.parametrize(
    "method", [BeamSearch(BestOfN(n=2), n=1, step=None, step_tokens=3), Dynasor(BestOfN(n=2), chunk_tokens=3)], ids=repr
)
async def test_a_piece_that_reaches_its_own_limit_is_no_fragment(method):
    first = iter(["Guess 1", RAMBLE])
    result = await run(method, lambda task: "to 5" if task.prefix else next(first), likes_rambling)
    assert result.text == "and so on to 5"
