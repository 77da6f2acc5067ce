import pytest

from scaffolding import Budget, Candidate, ConfigError, Delta, Prompt, PromptTooLong, Sampling, WorkerError
from scaffolding.controllers import BudgetForcing, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support.scripts import run, words


@pytest.mark.parametrize("opening", ["<think>", ""])  # without it, the chat template has opened the block
async def test_each_wait_takes_the_place_of_the_marker(opening):
    worker = ScriptedWorker([f"{opening}five\n</think> It is 5", ", six\n</think>", ", four\n</think>", " It is 4"])
    result = await run(BudgetForcing(waits=2), worker)
    assert (result.text, result.answer) == (f"{opening}five\nWait, six\nWait, four\n</think> It is 4", "4")
    assert [task.sampling.stop_in_thought[:1] for task in worker.tasks] == [("</think>",)] * 3 + [()]


@pytest.mark.parametrize(("marker", "shown"), [("</think>", "\n</think>"), (None, "")])
async def test_the_cap_counts_all_stretches(marker, shown):
    worker = ScriptedWorker([f"a b c {marker or 'd'}", f", {words(50)}", " 4"])
    controller = BudgetForcing(waits=5, thinking_tokens=10, end_of_thinking=marker)
    result = await run(controller, worker, sampling=Sampling(max_tokens=30))
    assert result.text.endswith(f"Wait, {words(5)}{shown}\n\nFinal answer: 4")
    assert ([task.sampling.max_tokens for task in worker.tasks], result.answer) == ([10, 6, 20], "4")


async def test_a_model_without_a_block_is_made_to_go_on_past_the_end_of_its_turn():
    result = await run(BudgetForcing(), ScriptedWorker(["It is 5.", ", it is 4."]))
    assert (result.text, result.answer, result.usage.samples) == ("It is 5.\nWait, it is 4.", "4", 2)


async def test_a_turn_that_ends_inside_its_block_is_asked_for_the_answer():
    result = await run(BudgetForcing(waits=0), ScriptedWorker(["<think>so 4", " 4"]))
    assert (result.text, result.answer) == ("<think>so 4\n</think>\n\nFinal answer: 4", "4")


async def test_a_failed_extension_keeps_the_thinking():
    result = await run(BudgetForcing(), ScriptedWorker(["<think>hm</think>", WorkerError("lost"), "It is 4"]))
    assert (result.text, len(result.errors)) == ("<think>hm</think>It is 4", 1)


@pytest.mark.parametrize(
    ("replies", "answer", "reason"), [(["It is 5.", words(50)], "5", "end"), ([words(50)], None, "length")]
)
@pytest.mark.parametrize("tokens", [5, 8])  # it runs out in the thinking, and in the answer
async def test_a_spent_budget_gives_the_best_so_far(replies, answer, reason, tokens):
    worker = ScriptedWorker([*replies, words(50)])
    result = await run(BudgetForcing(thinking_tokens=7), worker, budget=Budget(tokens=tokens))
    assert (result.answer, result.candidate.finish_reason, result.stop_reason) == (answer, reason, "budget")


async def test_the_runs_stop_string_ends_the_sample():
    result = await run(BudgetForcing(), ScriptedWorker("It is 4. Q: more"), sampling=Sampling(stop="Q:"))
    assert (result.text, result.usage.samples) == ("It is 4. Q:", 1)


async def test_a_candidate_that_has_finished_thinking_is_only_continued():
    start = Candidate(prompt=Prompt("Q?"), text="<think>hm</think>It is ")
    assert (await run(BudgetForcing(), ScriptedWorker("4"), prompt=start)).text == start.text + "4"


async def test_in_a_vote():
    worker = ScriptedWorker(lambda task: f", it is {min(task.path[0], 1)}." if task.prefix else "It is 9.")
    result = await run(MajorityVote(BudgetForcing(), n=3), worker)
    assert (result.answer, [each.answer for each in result.candidates]) == ("1", ["0", "1", "1"])


async def test_a_cap_that_leaves_no_room_is_refused():
    with pytest.raises(ConfigError, match="raise max_tokens"):
        await run(BudgetForcing(thinking_tokens=32_768), ScriptedWorker("4"))


@pytest.mark.parametrize("options", [{"waits": -1}, {"thinking_tokens": 0}, {"end_of_thinking": 3}])
def test_arguments_are_checked(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        BudgetForcing(**options)


def endless_thinker(context=None, *, refuses=True):
    def script(task):
        room = (context or 50_000) - len(task.prefix.split())
        if room <= 0:
            return PromptTooLong("The context is full.")
        return " 4" if task.prefix.endswith("Final answer:") else words(room + 1)

    class Limited(ScriptedWorker):
        async def generate(self, task, emit):
            if not refuses and len(task.prefix.split()) >= context:
                return Delta(finish_reason="length")
            sampling = task.sampling.model_copy(update={"max_tokens": min(task.sampling.max_tokens, context or 50_000)})
            return await super().generate(task.model_copy(update={"sampling": sampling}), emit)

    return Limited(script, thought_opener="<think>")


@pytest.mark.parametrize(("n", "tokens", "thinking"), [(1, 4_000, 3_000), (4, 8_000, 1_500), (4, 3_200, 768)])
async def test_by_default_the_thinking_leaves_some_of_a_budget_for_the_answer(n, tokens, thinking):
    result = await run(MajorityVote(BudgetForcing(), n=n), endless_thinker(), budget=Budget(tokens=tokens))
    assert [(each.answer, each.tokens) for each in result.candidates] == [("4", thinking + 2)] * n


@pytest.mark.parametrize("refuses", [True, False])
async def test_thinking_that_fills_the_context_gives_up_its_end_to_the_answer(refuses):
    result = await run(BudgetForcing(), endless_thinker(context=400, refuses=refuses))
    assert (result.answer, result.cut_off, len(result.thought.split())) == ("4", 0, 300)


@pytest.mark.parametrize("mention", ["`</think>", "</reasoning>"])
async def test_a_marker_that_the_thought_only_mentions_neither_ends_it_nor_lifts_the_cap(mention):
    worker = ScriptedWorker([f"<think>Use {mention}", f" {words(50)}", " 4"])
    result = await run(BudgetForcing(thinking_tokens=10), worker)
    assert result.text == f"<think>Use {mention} {words(7)}\n</think>\n\nFinal answer: 4"
