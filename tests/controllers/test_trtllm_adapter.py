"""Generator-style controllers, in both task layouts, on our workers."""

import asyncio
import copy
import importlib.util
from collections import Counter

import pytest

from scaffolding import Budget, BudgetExceeded, Candidate, ConfigError, Prompt, Sampling, WorkerError
from scaffolding.controllers import BestOfN, MajorityVote, TensorRTLLMController
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import TorchWorker

from tests.controllers.trtllm_protocol import Controller, Newer, Older, ParallelProcess, vote_by_result
from tests.support.models import save_random, small_config
from tests.support.scripts import by_branch, forever, run, words


@pytest.fixture(params=[Older, Newer])
def layout(request):
    return request.param


def adapted(layout, process):
    return TensorRTLLMController(Controller(layout, process))


def once(**fields):
    def process(task):
        for name, value in fields.items():
            setattr(task, name, value)
        yield [task]

    return process


def vote(task):
    samples = [copy.deepcopy(task) for _ in range(3)]
    yield ParallelProcess(*(once()(sample) for sample in samples))
    counts = Counter(sample.output_str for sample in samples)
    task.adopt(max(samples, key=lambda sample: counts[sample.output_str]))


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_llm"), reason="tensorrt_llm is not installed")
async def test_a_vote_from_the_real_library():
    from tensorrt_llm.scaffolding import MajorityVoteController, NativeGenerationController

    theirs = MajorityVoteController(NativeGenerationController(), default_sample_num=3)
    result = await run(TensorRTLLMController(theirs), by_branch(r"\boxed{7}", r"\boxed{4}", r"\boxed{4}"))
    assert result.answer == "4"


async def test_a_vote(layout):
    result = await run(adapted(layout, vote), by_branch("It is 7", "It is 4", "It is 4"))
    assert (result.answer, result.text, result.usage.samples) == ("4", "It is 4", 3)
    assert [candidate.answer for candidate in result.candidates] == ["7", "4", "4"]


async def test_a_winner_is_picked_by_assigning_its_result_at_any_depth(layout):
    worker = ScriptedWorker(["It is 7", "It is 7", "It is 1", *["It is 2", "It is 4", "It is 4"] * 2])
    result = await run(adapted(layout, vote_by_result(vote_by_result(once(), 3), 3)), worker)
    assert (result.text, result.usage.samples) == ("It is 4", 9)


async def test_a_newer_task_keeps_a_result_of_the_controllers_own():
    kept = []

    def process(task):
        yield [task]
        task.result = {"verdict": 1}
        kept.append(copy.deepcopy(task).result)

    assert (await run(adapted(Newer, process), ScriptedWorker("It is 4"))).text == "It is 4"
    assert kept == [{"verdict": 1}]


async def test_it_nests_in_ours_with_a_clone_for_each_branch(layout):
    worker = by_branch("It is 7", "It is surely 4")
    result = await run(BestOfN(adapted(layout, vote), n=2), worker, reward=lambda candidate: len(candidate.text))
    assert (result.answer, result.usage.samples) == ("4", 6)


async def test_a_cut_off_winner_still_abstains(layout):
    result = await run(MajorityVote(adapted(layout, once(max_tokens=3)), n=2), ScriptedWorker("First take 12 and"))
    assert (result.answer, result.candidates[0].finish_reason) == (None, "length")


async def test_text_that_the_controller_wrote_is_read_for_an_answer(layout):
    def process(task):
        yield [task]
        task.adopt(task, r"\boxed{9}")

    assert (await run(adapted(layout, process), ScriptedWorker("It is 4"))).answer == "9"


async def test_a_tasks_options_override_the_runs(layout):
    worker = ScriptedWorker("One. Two. Three.")
    seen = []

    def process(task):
        yield from once(temperature=0, top_k=5, stop=["Two."], presence_penalty=0.5)(task)
        seen.append(task.output_str)

    await run(adapted(layout, process), worker, sampling=Sampling(top_p=0.9, temperature=1, frequency_penalty=1))
    expected = Sampling(temperature=0, top_k=5, top_p=0.9, stop="Two.", presence_penalty=0.5, frequency_penalty=1)
    assert (dict(worker.tasks[0].sampling), seen) == (dict(expected) | {"stop_in_thought": ("Two.",)}, ["One. "])


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = Prompt([SYSTEM, {"role": "user", "content": "Q?"}])


@pytest.mark.parametrize(
    ("prompt", "fields", "sent", "prefix"),
    [
        (CHAT, {}, CHAT, ""),
        (CHAT, {"input_str": "Q?So far"}, CHAT, "So far"),
        (CHAT, {"input_str": "Check Q?"}, Prompt([SYSTEM, {"role": "user", "content": "Check Q?"}]), ""),
        (Prompt(text="Q?"), {"input_str": "Q?So far"}, Prompt(text="Q?So far"), ""),
        (CHAT, {"input_str": None, "input_tokens": [4, 5]}, Prompt(token_ids=[4, 5]), ""),
    ],
)
async def test_inputs_take_the_form_of_the_prompt(layout, prompt, fields, sent, prefix):
    worker = ScriptedWorker("new")
    result = await run(adapted(layout, once(**fields)), worker, prompt=prompt)
    assert (worker.tasks[0].prompt, worker.tasks[0].prefix, result.text) == (sent, prefix, "new")


async def test_it_continues_a_candidate(layout):
    async def outer(ctx, prompt):
        return await ctx.run(adapted(layout, vote), Candidate(prompt=prompt, text="It is "))

    assert (await run(outer, ScriptedWorker(lambda task: "4" if task.prefix else "?"))).text == "It is 4"


async def test_tags_are_roles(layout):
    controller = adapted(layout, once(worker_tag="critic"))
    assert (await run(controller, ScriptedWorker("A"), roles={"critic": ScriptedWorker("B")})).text == "B"
    with pytest.raises(ConfigError, match="No worker has the role 'critic'"):
        await run(controller, ScriptedWorker("A"))


async def test_timing_changes_no_seed(layout):
    def two_steps(name):
        for step in "12":
            yield [layout.GenerationTask(input_str=name + step)]

    def process(task):
        yield ParallelProcess(two_steps("a"), two_steps("b"))
        yield [task]

    async def seeds(slow):
        async def script(task):
            for _ in range(50 * (task.prompt.question == slow)):
                await asyncio.sleep(0)
            return "x"

        worker = ScriptedWorker(script)
        await run(adapted(layout, process), worker)
        return {task.prompt.question: task.seed for task in worker.tasks}

    first, second = await seeds("a1"), await seeds("b1")
    assert list(first) != list(second)
    assert first == second and len(set(first.values())) == 5


@pytest.mark.parametrize("step", [0, 1, 4])
async def test_a_stream_is_read_in_steps_to_its_end(layout, step):
    seen = []

    def process(task):
        stream = layout.StreamGenerationTask(input_str=task.input_str, streaming_step=step)
        while not stream.end_flag:
            yield [stream]
            seen.append(len(stream.output_str.split()))
        task.adopt(stream)

    result = await run(adapted(layout, process), ScriptedWorker(words(60)))
    assert (result.text, result.usage.samples, result.candidates[0].finish_reason) == (words(60), 1, "end")
    assert len(seen) > 2 and all(b - a >= step or b == 60 for a, b in zip([0, *seen], seen, strict=False))


@pytest.mark.parametrize("cancels", [True, False])
async def test_a_stream_that_is_cancelled_or_left_stops_the_model(layout, cancels):
    worker = ScriptedWorker(words(1000))

    def process(task):
        stream = layout.StreamGenerationTask(input_str=task.input_str, streaming_step=3)
        yield [stream]
        if cancels:
            stream.cancel_flag = True
            yield [stream]
            assert stream.end_flag and worker.in_flight == 0
        task.adopt(stream)

    result = await run(adapted(layout, process), worker)
    assert 3 <= result.usage.completion_tokens < 100 and worker.in_flight == 0


@pytest.mark.parametrize("step", [0, 1])
async def test_a_stream_that_fails_raises(layout, step):
    def process(task):
        stream = layout.StreamGenerationTask(input_str=task.input_str, streaming_step=step)
        while not stream.end_flag:
            yield [stream]

    with pytest.raises(WorkerError, match="broke"):
        await run(adapted(layout, process), ScriptedWorker([WorkerError("broke")]))


@pytest.mark.slow
@pytest.mark.parametrize("num_logprobs", [0, 1])
async def test_token_ids_and_logprobs_from_the_engine(layout, num_logprobs, tmp_path):
    save_random(tmp_path, small_config())
    tasks = []

    def process(task):
        yield from once(num_logprobs=num_logprobs, max_tokens=4)(task)
        tasks.append(task)

    result = await run(
        adapted(layout, process), TorchWorker(tmp_path, device="cpu"), sampling=Sampling(ignore_eos=True)
    )
    (task,), (winner,) = tasks, result.candidates
    assert len(task.output_tokens) == 4 and task.output_tokens == list(winner.token_ids)
    assert [table[id_].logprob for id_, table in zip(task.output_tokens, task.logprobs, strict=True)] == list(
        winner.logprobs
    )


@pytest.mark.parametrize("error", [WorkerError("broke"), KeyError("a bug")])
async def test_a_failure_arrives_as_itself_and_cancels_the_other_branches(layout, error):
    worker = by_branch(error, forever, forever)
    with pytest.raises(type(error)) as caught:
        await run(adapted(layout, vote), worker)
    assert (caught.value, len(worker.tasks), worker.in_flight) == (error, 3, 0)


async def test_a_budget_is_hard(layout):
    with pytest.raises(BudgetExceeded):
        await run(
            adapted(layout, vote), ScriptedWorker(words(9)), sampling=Sampling(max_tokens=5), budget=Budget(tokens=10)
        )


@pytest.mark.parametrize(
    "field",
    [
        {"n": 2},
        {"best_of": 2},
        {"seed": 0},
        {"num_logprobs": 20},
        {"return_context_logits": True},
        {"echo": True},
        {"logit_bias": {"5": 1.0}},
        {"suffix": "."},
    ],
    ids=lambda field: next(iter(field)),
)
async def test_a_field_with_no_equivalent_is_named(layout, field):
    worker = ScriptedWorker("x")
    with pytest.raises(ConfigError, match=f"{next(iter(field))}=.* has no equivalent"):
        await run(adapted(layout, once(**field)), worker)
    assert not worker.tasks


@pytest.mark.parametrize(
    ("process", "prompt", "message"),
    [
        (lambda task: iter([[type("ChatTask", (Newer.StreamGenerationTask,), {})()]]), "Q?", "A ChatTask has no"),
        (lambda task: iter([task]), "Q?", "must yield a list of tasks"),
        (lambda task: iter([]), "Q?", "returned no text"),
        (once(input_str=None), "Q?", "needs input_str or input_tokens"),
        (once(num_logprobs=0), "Q?", "needs a worker that reports token ids"),
        (once(num_logprobs=1), "Q?", "needs a worker that reports token ids"),
        (once(), Prompt(token_ids=[1]), "takes text"),
    ],
)
async def test_what_cannot_be_mapped_is_a_clear_error(layout, process, prompt, message):
    with pytest.raises(ConfigError, match=message):
        await run(adapted(layout, process), ScriptedWorker("x"), prompt=prompt)


@pytest.mark.parametrize("wrong", [Controller, MajorityVote(), None])
def test_only_their_controllers_are_accepted(wrong):
    with pytest.raises(ConfigError, match="Expected an instance"):
        TensorRTLLMController(wrong)
