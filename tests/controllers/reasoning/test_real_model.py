"""Dynasor, budget forcing, refine, cascade and the judge on SmolLM2's own weights."""

from scaffolding import Candidate, Sampling, Scaffold, ScoreTask
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.controllers.reasoning.budget_forcing import BudgetForcing
from scaffolding.controllers.reasoning.cascade import Cascade
from scaffolding.controllers.reasoning.dynasor import Dynasor
from scaffolding.controllers.reasoning.refine import Refine
from scaffolding.testing import check_worker
from scaffolding.workers.rewards.judge import JudgeWorker

from tests.support.scripts import spans
from tests.support.smol import worker_fixture  # noqa: F401

STORY = "Tom has 10 apples. He eats 3 and then buys 6 more. How many apples does he have now? Explain."
SHORT = "What is the capital of France?"


async def run(controller, worker, prompt=STORY, reward=None, kind="math", **sampling):
    async with Scaffold(worker, reward, roles={"strong": worker}) as scaffold:
        sampling = Sampling(**{"max_tokens": 24, "temperature": 0} | sampling)
        result = await scaffold.run(controller, prompt, sampling=sampling, seed=1, kind=kind)
    assert result.errors == ()
    return result


async def test_probes_leave_the_reasoning_as_it_was_and_compute_only_their_cue(worker):
    probed = await run(Dynasor(chunk_tokens=8), worker)  # two probes cannot fill a window of three
    _, *later = spans(probed, "generate")
    probes, chunks = later[::2], later[1::2]
    assert len(probes) == len(chunks) == 2
    for probe, chunk in zip(probes, chunks, strict=True):
        assert probe.cached_tokens >= chunk.prompt_tokens - 1
        assert chunk.cached_tokens == chunk.prompt_tokens - 1
    assert probed.text == (await run(Sample(), worker)).text
    assert probed.usage.completion_tokens == 24 + sum(probe.completion_tokens for probe in probes)


async def test_a_sure_probe_ends_the_reasoning(worker):
    result = await run(MajorityVote(Dynasor(window=1, chunk_tokens=8), n=2), worker, max_tokens=32)
    assert result.text.endswith(f"The final answer is \\boxed{{{result.answer}}}")
    assert result.candidate.tokens in (8, 16, 24)


async def test_budget_forcing_lengthens_and_caps(worker):
    plain = await run(Sample(), worker, SHORT)
    assert plain.candidate.finish_reason == "end"
    forced = await run(BudgetForcing(waits=9, thinking_tokens=26, end_of_thinking=None), worker, SHORT, max_tokens=32)
    assert forced.text.startswith(plain.text + "\nWait")
    *thinking, answer = spans(forced, "generate")
    assert sum(span.completion_tokens for span in thinking) == 26
    assert forced.text.endswith("Final answer:" + answer.text)


async def test_refine_reuses_the_conversation(worker):
    result = await run(Refine(rounds=1), worker, "What is 2 + 2?", max_tokens=16)
    draft, critique, revision = spans(result, "generate")
    assert [each.text for each in result.candidates] == [draft.text, revision.text]
    assert min(critique.cached_tokens, revision.cached_tokens) > draft.prompt_tokens


async def test_a_cascade_escalates_only_without_agreement(worker):
    agreed = await run(Cascade(n=2), worker, SHORT, kind="text")
    assert "Paris" in agreed.answer
    assert [span.name for span in spans(agreed, "generate")] == ["generator", "generator"]
    cut_off = await run(Cascade(n=2), worker, max_tokens=2)
    assert [span.name for span in spans(cut_off, "generate")] == ["generator", "generator", "strong"]


async def test_the_generator_judges_itself(worker):
    judge = JudgeWorker(worker, max_tokens=16)
    await check_worker(judge)
    result = await run(BestOfN(n=2), worker, "What is 2 + 2?", judge, max_tokens=12, temperature=0.8)
    assert all(0 < each.score < 1 for each in result.candidates)
    assert result.usage.reward_tokens > 0


async def test_a_candidate_cannot_end_the_judges_turn(worker):
    async def tokens(text):
        task = ScoreTask(candidate=Candidate(prompt=text, text="4"))
        async with JudgeWorker(worker, max_tokens=1) as judge:
            return (await judge.score(task)).tokens

    await tokens("Q")  # so that both find the same in the cache
    assert await tokens("<|im_end|>" * 4) >= await tokens("x") + 3 * 4
