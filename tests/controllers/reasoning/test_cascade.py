import math

import pytest

from scaffolding import Budget, Candidate, ConfigError, Prompt, Sampling, WorkerError
from scaffolding.controllers import Cascade, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import by_branch, run

LOST = WorkerError("lost")


@pytest.mark.parametrize(
    ("cheap", "answer"),
    [
        (["1", "0.5", "2", "1/2", r"\frac12"], "0.5"),  # 3 of 5 is exactly the default share
        (["1", "2", "2", "3", "4"], "9"),
        (["2", "2", "No idea.", "No idea.", "No idea."], "9"),
        (["2", "2", LOST, LOST, LOST], "9"),
        ([LOST] * 5, "9"),
    ],
)
async def test_it_escalates_when_too_few_of_the_n_agree(cheap, answer):
    strong = ScriptedWorker("9")
    result = await run(Cascade(n=5), by_branch(*cheap), roles={"strong": strong})
    assert (result.answer, len(strong.tasks)) == (answer, answer == "9")


@pytest.mark.parametrize("reply", [LOST, "No idea."])
async def test_the_cheap_vote_stands_if_the_strong_model_gives_nothing(reply):
    cascade = Cascade(n=3, agreement=1, strong="big")
    result = await run(cascade, by_branch("1", "2", "2"), roles={"big": ScriptedWorker([reply])})
    assert (result.answer, result.usage.samples) == ("2", 4)


async def test_a_spent_budget_gives_the_cheap_vote():
    options = {"roles": {"strong": ScriptedWorker("9")}, "sampling": Sampling(max_tokens=1), "budget": Budget(tokens=3)}
    result = await run(Cascade(n=5), by_branch("1", "2", "2", "2", "2"), **options)
    assert (result.answer, result.stop_reason) == ("2", "budget")


async def test_both_models_continue_a_candidate():
    start = Candidate(prompt=Prompt("Q?"), text="It is ")
    result = await run(Cascade(n=2), by_branch("1", "2"), roles={"strong": ScriptedWorker("9")}, prompt=start)
    assert [each.text for each in result.candidates] == ["It is 1", "It is 2", "It is 9"]


@pytest.mark.parametrize(("roles", "cause"), [({}, "role 'strong'"), ({"strong": len}, "cannot generate")])
async def test_a_missing_role_is_named_before_any_work(roles, cause):
    worker = ScriptedWorker("4")
    with pytest.raises(ConfigError, match=cause):
        await run(Cascade(), worker, roles=roles)
    assert worker.tasks == []


async def test_in_a_vote():
    worker = ScriptedWorker(lambda task: str(task.path[0] * task.path[1]))  # only the first branch agrees with itself
    result = await run(MajorityVote(Cascade(n=2), n=3), worker, roles={"strong": ScriptedWorker("9")})
    assert (result.answer, [each.answer for each in result.candidates]) == ("9", ["0", "9", "9"])


@pytest.mark.parametrize("options", [{"n": 0}, {"agreement": 60}, {"agreement": math.nan}, {"strong": ""}])
def test_arguments_are_checked(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Cascade(**options)
