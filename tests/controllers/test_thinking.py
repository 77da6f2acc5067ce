"""What methods, rewards and results make of a model's thought."""

import json

import pytest

from scaffolding import Capabilities, ConfigError, Delta, Prompt, Sampling, ToolCall, ToolSpec, WorkerError
from scaffolding.controllers import BeamSearch, BestOfN, BudgetForcing, Dynasor, MajorityVote, Refine, Sample
from scaffolding.reasoning.formats import FORMATS, HARMONY
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import JudgeWorker

from tests.support.scripts import run, words

GUESS = "First try: \\boxed{12}. Wait "


def reciting(text, **options):
    return ScriptedWorker(lambda task: text.removeprefix(task.prefix), **options)


async def test_a_guess_in_a_thought_that_the_template_opened_does_not_vote():
    replies = [GUESS + words(20), GUESS + words(20), "No.</think>It is 7"]
    worker = ScriptedWorker(replies, thought_opener="<think>")
    result = await run(MajorityVote(n=3), worker, sampling=Sampling(max_tokens=10))
    assert [(each.answer, each.thought_closed) for each in result.candidates] == [(None, False)] * 2 + [("7", True)]
    assert (result.answer, result.thought, result.final_text, result.cut_off) == ("7", "No.", "It is 7", 2)
    assert result.text == "No.</think>It is 7"
    assert [span.thought_opener for span in result.trace.spans] == ["", *["", "<think>"] * 3]


async def test_a_turn_that_ends_inside_its_thought_has_no_answer_of_any_kind():
    class Whole:
        def extract(self, text):
            return text

        def equivalent(self, a, b):
            return a == b

    for kind in "math", "choice", "text", "json", Whole():
        assert (await run(Sample(), ScriptedWorker("1", thought_opener="<think>"), kind=kind)).answer is None
    assert (await run(Sample(), ScriptedWorker("[THINK]a[/THINK] b"), kind=Whole())).answer == "b"


async def test_cut_offs_are_counted_through_nested_methods_but_pieces_are_not():
    worker = ScriptedWorker(["It is 4", words(9)])
    assert (await run(MajorityVote(MajorityVote(n=2), n=3), worker, sampling=Sampling(max_tokens=5))).cut_off == 3
    worker = ScriptedWorker(["It is 4", words(9)])
    search = BeamSearch(BestOfN(n=2), n=1, step=None, step_tokens=5)
    result = await run(search, worker, reward=lambda each: each.answer == "4")
    assert (result.answer, result.cut_off) == ("4", 0)


@pytest.mark.parametrize("stop", ["\n", "\n\n", "Q:"])
async def test_a_search_steps_through_the_thought_which_the_users_stop_string_skips(stop):
    worker = reciting("Q: one\n\nQ: two\n\n</think>It is 4\n\nQ: next 8", thought_opener="<think>")
    seen = []
    result = await run(BeamSearch(n=1), worker, sampling=Sampling(stop=stop), reward=lambda c: seen.append(c.text) or 1)
    assert seen[:2] == ["Q: one\n\n", "Q: one\n\nQ: two\n\n"]
    assert (result.answer, result.final_text) == ("4", "It is 4" + ("\n\nQ:" if stop == "Q:" else stop))


async def test_a_stop_string_that_a_controller_adds_sees_the_thought():
    async def first_sentence(ctx, prompt):
        return await ctx.generate(prompt, stop=(*ctx.sampling.stop, "."))

    result = await run(first_sentence, ScriptedWorker("<think>a, b. c"), sampling=Sampling(stop=","))
    assert result.text == "<think>a, b."


@pytest.mark.parametrize("form", FORMATS[:5], ids=lambda form: form.opener)
async def test_budget_forcing_uses_the_models_own_tags(form):
    worker = ScriptedWorker([f"{form.opener}It is 5\n{form.ending}5", f", {words(20)}", " 4"])
    result = await run(BudgetForcing(thinking_tokens=8), worker)
    assert result.thought.startswith("It is 5\nWait, word")
    assert result.text.endswith(f"\n{form.ending}\n\nFinal answer: 4")
    assert result.answer == "4"


def rambler(task):
    if task.prefix.endswith("\\boxed{"):
        return "4}"
    return '{"n": 4}' if HARMONY.ending in task.prefix else words(100)


@pytest.mark.parametrize("method", [Dynasor(chunk_tokens=4), BudgetForcing(thinking_tokens=8)])
async def test_a_thought_that_is_cut_short_is_followed_by_the_schemas_text(method):
    worker = ScriptedWorker(rambler, thought_opener=HARMONY.opener)
    result = await run(method, worker, sampling=Sampling(json_schema={"type": "object"}), kind="text")
    assert json.loads(result.final_text) == {"n": 4}


async def test_a_schema_holds_for_the_final_text():
    sampling = Sampling(json_schema={"type": "integer"})
    assert (await run(Sample(), ScriptedWorker("[THINK]hm[/THINK] 4"), sampling=sampling)).answer == "4"
    with pytest.raises(WorkerError, match="inside its thought"):
        await run(Sample(), ScriptedWorker("4", thought_opener="<think>"), sampling=sampling)


async def test_a_critic_reads_no_thought_and_approves_in_none():
    worker = ScriptedWorker(
        ["secret</think>It is 5", "NO ISSUES\n</think>Wrong.", "hm</think>It is 4"], thought_opener="<think>"
    )
    assert (await run(Refine(rounds=1), worker)).answer == "4"
    assert worker.tasks[1].prompt.messages[1].content == "It is 5"


@pytest.mark.parametrize("thinks", [True, None])
async def test_a_judge_thinks_to_the_end_and_its_verdict_comes_after(thinks):
    judge = ScriptedWorker(f"Yes, let me check. {words(2_000)}</think>No.", thought_opener="<think>")
    judge.capabilities = judge.capabilities.model_copy(update={"thinks": thinks})
    result = await run(BestOfN(n=1), ScriptedWorker("<think>secret</think>It is 5"), reward=JudgeWorker(judge))
    assert (result.score, len(judge.tasks)) == (0, 1 if thinks else 2)
    assert "secret" not in judge.tasks[-1].prompt.question
    assert "temperature" not in judge.tasks[-1].sampling.model_fields_set


async def test_thinking_controls_are_ignored_only_by_a_model_that_does_not_think():
    sampling, worker = Sampling(thinking=False, reasoning_effort="low"), ScriptedWorker("4")
    worker.capabilities = Capabilities(generate=True, thinks=False)
    assert (await run(Sample(), worker, sampling=sampling)).answer == "4"
    worker.capabilities = Capabilities(generate=True)
    with pytest.raises(ConfigError, match="reasoning_effort, thinking"):
        await run(Sample(), worker, sampling=sampling)


def test_the_controls_are_checked():
    assert Sampling(reasoning_effort="none") == Sampling(thinking=False)
    assert Sampling(chat_template_kwargs={"b": 1, "a": 2}) == Sampling(chat_template_kwargs='{"a": 2, "b": 1}')
    for bad, cause in ([1], "JSON object"), ("{", "JSON object"), ({"chat_template": "x"}, "'chat_template' is not"):
        with pytest.raises(ConfigError, match=cause):
            Sampling(chat_template_kwargs=bad)
    with pytest.raises(ConfigError, match="give them in both"):
        Sampling(stop_in_thought="x")
    with pytest.raises(ConfigError, match="drop one"):
        Sampling(reasoning_effort="none", thinking=True)


async def test_a_system_prompt_comes_first_and_keeps_the_chats_own():
    worker = ScriptedWorker("4")
    await run(Sample(), worker, system="Be brief.")
    chat = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Q?"}]
    await run(Sample(), worker, prompt=chat, system="Be brief.")
    assert [[message.content for message in task.prompt.messages] for task in worker.tasks] == [
        ["Be brief.", "Q?"],
        ["Be brief.\n\nBe kind.", "Q?"],
    ]
    with pytest.raises(ConfigError, match="needs a chat"):
        await run(Sample(), worker, prompt=Prompt(text="Q?"), system="Be brief.")


@pytest.mark.parametrize("method", [BeamSearch(BestOfN(MajorityVote())), Dynasor(), BudgetForcing()])
async def test_a_method_that_continues_is_refused_before_it_spends(method):
    worker = ScriptedWorker(words(99))
    worker.capabilities = worker.capabilities.model_copy(update={"continuation": False})
    with pytest.raises(ConfigError, match="cannot continue"):
        await run(method, worker)
    assert not worker.tasks


async def test_a_worker_is_told_of_the_turns_that_a_method_will_continue():
    async def search_then_sample(ctx, prompt):
        await ctx.run(BeamSearch(BestOfN(n=1), n=1), prompt)
        return await ctx.generate(prompt)

    await run(search_then_sample, worker := ScriptedWorker("4"))
    assert [task.will_continue for task in worker.tasks] == [True, False]


@pytest.mark.parametrize(("parallel", "reason", "count"), [(True, "length", 2), (False, "tool", 1)])
async def test_calls_that_were_complete_before_a_cut_off_are_kept(parallel, reason, count):
    class CutOff(ScriptedWorker):
        async def generate(self, task, emit):
            return Delta(finish_reason="length", tool_calls=[ToolCall(name="f", arguments="{}")] * 2)

    prompt, sampling = Prompt("Q?", tools=[ToolSpec("f")]), Sampling(parallel_tool_calls=parallel)
    turn = (await run(Sample(), CutOff("-"), prompt=prompt, sampling=sampling)).candidate
    assert (turn.finish_reason, len(turn.tool_calls)) == (reason, count)
