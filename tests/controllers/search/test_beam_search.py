import pytest

from scaffolding import Budget, ConfigError, Sampling, WorkerError
from scaffolding.controllers import BeamSearch
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import run


def tree(steps):
    """`steps` maps a path to the continuations of its samples, by their place in the round. Steps end with "|"."""
    return ScriptedWorker(lambda task: steps[task.prefix][task.path[0] % 4])


def search(**options):
    return BeamSearch(**{"n": 4, "branching": 2, "step": "|"} | options)


async def test_it_keeps_the_best_distinct_paths_and_never_loses_or_extends_a_finished_one():
    worker = tree(
        {
            "": ["a|x", "a|y", "b|x", "early 1"],
            "a|": ["c|x", None, "d|x", None],
            "b|": [None, "e|x", None, "f|x"],
            "b|e|": ["2", None, "3", None],
            "a|d|": [None, "4", None, "g|x"],
        }
    )
    scores = {"a|": 9, "b|": 5, "early 1": 7, "a|c|": 1, "a|d|": 3, "b|e|": 4, "b|f|": 2, "a|d|g|": 99}
    result = await run(search(), worker, reward=lambda path: scores.get(path.text, 6))
    assert [task.prefix for task in worker.tasks] == [""] * 4 + ["a|", "b|"] * 2 + ["b|e|", "a|d|"] * 2
    assert [path.text for path in result.candidates] == ["early 1", "b|e|2", "a|d|4", "b|e|3"]
    assert (result.answer, result.score) == ("1", 7)


async def test_the_last_round_runs_to_the_end():
    result = await run(search(max_steps=2), ScriptedWorker("a|b|7"))
    assert (result.text, result.candidates[0].finish_reason) == ("a|a|b|7", "end")


@pytest.mark.parametrize("options", [{}, {"step": None, "step_tokens": 2}])
@pytest.mark.parametrize("max_tokens", [4, 5])
async def test_max_tokens_limits_a_whole_path_which_then_abstains(options, max_tokens):
    result = await run(search(**options), ScriptedWorker("so 1| and"), sampling=Sampling(max_tokens=max_tokens))
    assert {(path.tokens, path.finish_reason, path.answer) for path in result.candidates} == {
        (max_tokens, "length", None)
    }


async def test_the_runs_own_stop_string_finishes_a_path():
    result = await run(search(), ScriptedWorker("5 END more|"), sampling=Sampling(stop="END"))
    assert (result.text, result.answer, result.usage.samples) == ("5 END", "5", 4)


async def test_a_stop_string_is_found_across_two_steps():
    text = "It is 4.|Question: next?|It is 9."
    worker = ScriptedWorker(lambda task: text.removeprefix(task.prefix))
    result = await run(search(), worker, sampling=Sampling(stop="|Question:"))
    assert (result.text, result.answer, result.candidate.finish_reason) == ("It is 4.|Question:", "4", "stop")


async def test_an_empty_step_finishes_a_path():
    async def lazy(ctx, path):
        return path if path.text else await ctx.generate(path)

    result = await run(search(controller=lazy), ScriptedWorker("It is 8 |x"))
    assert (result.answer, result.candidates[0].finish_reason, result.usage.scores) == ("8", "end", 8)


async def test_out_of_budget_it_returns_its_best_path_so_far():
    worker = tree({"": ["1|", "3|", "2|", "0|"], "3|": ["x|"] * 4, "2|": ["x|"] * 4})
    result = await run(search(), worker, reward=lambda path: int(path.text[0]), budget=Budget(tokens=4))
    assert (result.text, result.answer, result.stop_reason) == ("3|", None, "budget")
    assert {path.finish_reason for path in result.candidates} == {"length"}


async def test_a_failed_round_keeps_the_finished_paths_and_without_any_raises():
    failing = {"a|": [WorkerError("broken")] * 4}
    result = await run(search(), tree({"": ["a|", "6", "a|", "a|"], **failing}))
    assert (result.answer, len(result.errors)) == ("6", 1)
    with pytest.raises(WorkerError):
        await run(search(), tree({"": ["a|"] * 4, **failing}))


@pytest.mark.parametrize(
    "options", [{"step": ""}, {"step": None}, {"step_tokens": 0}, {"branching": 0}, {"max_steps": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        BeamSearch(**options)
