"""A controller gives the same result through the server as in process."""

import pytest

from scaffolding import Capabilities, Sampling, Scaffold, Score, Worker
from scaffolding.apps.controller_specs import parse_controller
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import OpenAIWorker, connect

SPECS = [
    *("sample", "vote(n=3)", "best_of_n(n=3)", "weighted_vote(n=3)", "adaptive(n=4)", "esc(n=8)", "refine"),
    *("beam(n=2)", "dvts(n=4)", "rebase(n=2)", "particles(n=2)", "mcts(n=4)", "ab_mcts(n=4)"),
    *("dynasor", "budget_forcing"),
]
FINAL = "It is \\boxed{19}.\n\nDone. Question: more"


class FinalLength(Worker):
    capabilities = Capabilities(score=True)

    async def score(self, task):
        return Score(value=len(task.candidate.final_text) / 100)


def thinker(opener):
    def rest(task):
        if "</think>" in task.prefix:
            return FINAL.removeprefix(task.prefix.partition("</think>")[2])
        steps = ["Question: is it \\boxed{12}?\n\n", "No.\n\n"][task.prefix.count("\n\n") :]
        start = "" if opener or task.prefix else "<think>"
        return f"{start}{''.join(steps)}</think>{FINAL}"

    return ScriptedWorker(rest, thought_opener=opener)


def without_delivery(tasks):
    """What decides a generation. The server draws its own seed from the client's."""
    return sorted(task.model_dump_json(exclude={"seed", "path", "stream"}) for task in tasks)


@pytest.mark.parametrize("opener", ["", "<think>"])
@pytest.mark.parametrize("spec", SPECS)
async def test_every_controller(serve, spec, opener):
    sampling = Sampling(stop="Question:", thinking=True, reasoning_effort="low", chat_template_kwargs={"a": "é"})
    local, server = thinker(opener), await serve(thinker(opener), FinalLength())
    results = []
    for workers in ((local, FinalLength()), (OpenAIWorker(server.url), connect(server.url, reward=True))):
        async with Scaffold(*workers) as scaffold:
            result = await scaffold.run(parse_controller(spec), "Q", sampling=sampling, seed=1)
        results.append(result.model_dump(exclude={"usage", "trace", "scored_by"}))
    assert results[1] == results[0]
    assert without_delivery(server.worker.tasks) == without_delivery(local.tasks)
    assert (results[0]["answer"], results[0]["errors"]) == ("19", [])


@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_p": 1, "top_k": 0, "max_tokens": 32_768}])
async def test_an_option_arrives_set_only_if_it_was_set(serve, options):
    server = await serve()
    async with Scaffold(OpenAIWorker(server.url)) as scaffold:
        await scaffold.run(parse_controller("sample"), "Q", sampling=Sampling(**options))
    assert server.worker.tasks[0].sampling.model_dump(exclude_unset=True) == options


async def test_a_greedy_default_does_not_make_a_clients_samples_identical(serve):
    server = await serve(sampling=Sampling(temperature=0))
    async with Scaffold(OpenAIWorker(server.url)) as scaffold:
        await scaffold.run(parse_controller("vote(n=2)"), "Q")
    assert {task.sampling.temperature for task in server.worker.tasks} == {0.8}
