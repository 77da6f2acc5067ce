import asyncio
import itertools
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest

from scaffolding import ConfigError, Message, Prompt, PromptError, Scaffold, ScaffoldClosed, WorkerError
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.support.scripts import forever, run


def echo():
    return ScriptedWorker(lambda task: task.prompt.question)


class Counted(ScriptedWorker):
    starts = closes = 0

    async def start(self):
        self.starts += 1

    async def close(self):
        self.closes += 1


async def test_map_keeps_order_and_goes_on_after_a_failed_item():
    async def script(task):
        question = task.prompt.question
        await asyncio.sleep(0.05 if question == "1" else 0)
        return {"fail": WorkerError("broken"), "bug": KeyError("bug")}.get(question, question)

    async with Scaffold(ScriptedWorker(script)) as scaffold:
        results = [result async for result in scaffold.map(Sample(), ["1", "fail", " ", "bug", "2"])]
    assert [result.answer for result in results] == ["1", None, None, None, "2"]
    assert [result.stop_reason for result in results] == ["done", "error", "error", "error", "done"]
    assert [type(error) for result in results for error in result.errors] == [WorkerError, PromptError, KeyError]


async def test_an_unordered_map_is_not_held_up_by_a_slow_item_and_keeps_the_seeds():
    read = []

    async def script(task):
        if task.prompt.question == "slow":
            await until(lambda: len(read) >= 9)
        return WorkerError("broken") if task.prompt.question == "fail" else str(task.seed)

    prompts = ["slow", "fail", *"abcdefgh"]
    async with Scaffold(ScriptedWorker(script)) as scaffold:
        async for result in scaffold.map(Sample(), prompts, seed=1, concurrency=2, ordered=False):
            read.append(result)
        ordered = [result async for result in scaffold.map(Sample(), prompts, seed=1)]
    assert [result.index for result in read] == [*range(1, 10), 0]
    assert read[0].stop_reason == "error"
    assert {result.index: result.text for result in read} == {at: each.text for at, each in enumerate(ordered)}


def test_part_of_a_map_runs_again_with_the_same_seeds():
    with Scaffold(ScriptedWorker(lambda task: str(task.seed))) as scaffold:
        whole = list(scaffold.map_sync(Sample(), list("abcd"), seed=1))
        part = list(scaffold.map_sync(Sample(), list("db"), seed=1, indices=[3, 1]))
    assert [(each.index, each.text) for each in part] == [(3, whole[3].text), (1, whole[1].text)]


@pytest.mark.parametrize(
    ("indices", "message"),
    [([0], "more prompts"), ([0, 1, 2], "more indices"), ([0, -1], "at least 0"), (2, "Iterable")],
)
async def test_indices_must_fit_the_prompts(indices, message):
    async with Scaffold(echo()) as scaffold:
        with pytest.raises(ConfigError, match=message):
            [result async for result in scaffold.map(Sample(), ["1", "2"], indices=indices)]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(("capacity", "concurrency", "most"), [(64, 3, 3), (4, None, 8)])
async def test_map_is_lazy_and_bounded_and_leaving_it_cancels(capacity, concurrency, most, ordered):
    numbers = itertools.count()
    worker = ScriptedWorker(
        lambda task: "0" if task.prompt.question == "0" else forever(), capacity=capacity, delay=0.05
    )
    async with Scaffold(worker) as scaffold:
        results = scaffold.map(Sample(), map(str, numbers), concurrency=concurrency, ordered=ordered)
        async with aclosing(results):
            assert (await anext(results)).answer == "0"
        assert worker.in_flight == 0
    assert 1 < next(numbers) <= most


async def test_map_fills_the_generator_but_does_not_queue_far_beyond_it():
    worker, numbers = ScriptedWorker(forever, capacity=100), itertools.count()
    async with Scaffold(worker) as scaffold:
        reading = asyncio.create_task(anext(scaffold.map(MajorityVote(n=10), map(str, numbers))))
        await until(lambda: worker.in_flight == 100)
        await asyncio.sleep(0.02)
        assert next(numbers) < 20
        reading.cancel()


async def test_map_loses_no_result_when_its_source_fails():
    def prompts():
        yield from "123"
        raise OSError("disk")

    answers = []
    async with Scaffold(ScriptedWorker(lambda task: task.prompt.question, delay=0.01)) as scaffold:
        with pytest.raises(OSError, match="disk"):
            async for result in scaffold.map(Sample(), prompts()):
                answers.append(result.answer)
    assert answers == ["1", "2", "3"]


async def test_each_item_of_map_has_a_seed_that_run_repeats():
    async with Scaffold(ScriptedWorker(lambda task: str(task.seed))) as scaffold:
        first, second = [result async for result in scaffold.map(Sample(), ["Q?"] * 2, seed=1)]
        assert first.text != second.text == (await scaffold.run(Sample(), "Q?", seed=second.seed)).text


async def test_the_blocking_forms_work_inside_a_running_loop_as_in_jupyter():
    with Scaffold(echo()) as scaffold:
        assert scaffold.run_sync(MajorityVote(), "7").answer == "7"
        assert [result.answer for result in scaffold.map_sync(Sample(), ["1", "2", "3"])] == ["1", "2", "3"]
        with pytest.raises(ConfigError, match="another event loop"):
            await scaffold.run(Sample(), "7")
    scaffold.close_sync()
    assert "scaffolding-loop" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(ScaffoldClosed):
        scaffold.run_sync(Sample(), "7")


async def test_leaving_a_blocking_map_cancels_its_runs():
    worker = ScriptedWorker(lambda task: "1" if task.prompt.question == "1" else forever(), delay=0.05)
    with Scaffold(worker) as scaffold:
        for _ in scaffold.map_sync(Sample(), ["1", "2", "3"]):
            assert worker.in_flight == 2
            break
        await until(lambda: worker.in_flight == 0)


async def test_closing_ends_runs_in_flight_and_closes_each_worker_once():
    worker = Counted(forever, capacity=2)
    scaffold = Scaffold(worker, roles={"critic": worker})
    runs = [asyncio.create_task(scaffold.run(MajorityVote(), "Q?")) for _ in range(2)]
    await until(lambda: worker.in_flight == 2)
    await scaffold.close()
    await scaffold.close()
    for late in [*runs, scaffold.run(Sample(), "Q?")]:
        with pytest.raises(ScaffoldClosed):
            await late
    assert (worker.starts, worker.closes, worker.in_flight) == (1, 1, 0)


async def test_closing_while_a_worker_starts():
    worker = Counted("1")
    worker.start = forever
    scaffold = Scaffold(worker)
    running = asyncio.create_task(scaffold.run(Sample(), "Q?"))
    await asyncio.sleep(0.01)
    await scaffold.close()
    with pytest.raises(ScaffoldClosed):
        await running
    assert worker.closes == 1


async def test_a_worker_that_fails_to_start_closes_the_others():
    class Broken(Counted):
        async def start(self):
            await asyncio.sleep(0.01)
            raise ConfigError("no such model")

    good = Counted("1")
    with pytest.raises(ConfigError, match="no such model"):
        await run(Sample(), [good, Broken("1")])
    assert (good.starts, good.closes) == (1, 1)


async def test_a_worker_that_was_entered_outlives_its_scaffolds():
    async with Counted("1") as worker:
        for _ in range(2):
            await run(Sample(), worker)
        assert (worker.starts, worker.closes) == (1, 0)
    assert worker.closes == 1


async def test_entering_a_worker_that_is_closing_starts_it_again():
    events = []

    class Slow(ScriptedWorker):
        async def start(self):
            events.append("start")

        async def close(self):
            events.append("closing")
            await asyncio.sleep(0.01)
            events.append("closed")

    worker = Slow("1")
    first = asyncio.create_task(run(Sample(), worker))
    await until(lambda: "closing" in events)
    async with worker:
        await first
        assert events == ["start", "closing", "closed", "start"]
    assert events[4:] == ["closing", "closed"]


async def test_a_prompt_is_unaltered_but_for_the_instruction():
    chat = [{"role": role, "content": f" {role} "} for role in ("system", "user", "assistant", "user", "tool")]
    worker = ScriptedWorker("1")
    await run(Sample(), worker, prompt=chat)
    await run(Sample(), worker, prompt=chat, instruction="Box it.")
    plain, instructed = (task.prompt.messages for task in worker.tasks)
    assert plain == tuple(Message(**message) for message in chat)
    assert instructed == (*plain[:3], Message(role="user", content=" user \n\nBox it."), plain[4])
    with pytest.raises(ConfigError, match="last user turn"):
        await run(Sample(), worker, prompt=Prompt(text="raw"), instruction="Box it.")


@pytest.mark.parametrize("prompt", ["", " \n", [], Prompt(text=""), Prompt(token_ids=[])])
async def test_an_empty_prompt_is_refused(prompt):
    with pytest.raises(PromptError, match="empty"):
        await run(Sample(), echo(), prompt=prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling": {"top_k": 1}}, "Sampling"),
        ({"budget": 100}, "Budget"),
        ({"seed": "1"}, "seed"),
        ({"kind": "maths"}, "math"),
    ],
)
async def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        await run(Sample(), echo(), **options)


@pytest.mark.parametrize(
    ("generator", "message"), [("gpt2", "connect"), ([], "list of workers"), (print, "must be a worker")]
)
def test_bad_workers(generator, message):
    with pytest.raises(ConfigError, match=message):
        Scaffold(generator)


async def test_a_blocking_reward_runs_off_the_event_loop():
    threads = set()

    def reward(candidate):
        threads.add(threading.current_thread())
        return True

    assert (await run(BestOfN(n=2), echo(), reward=reward)).score == 1
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("reward", "error"),
    [(lambda _: None, ConfigError), (lambda _: "0.5", ConfigError), (lambda _: next(iter([])), RuntimeError)],
)
async def test_a_reward_that_gives_no_number(reward, error):
    with pytest.raises(error):
        await run(BestOfN(n=2), echo(), reward=reward)


def test_importing_needs_no_torch_and_a_hung_reward_does_not_delay_exit():
    script = """
import sys, time
import scaffolding, scaffolding.answers, scaffolding.workers
from scaffolding.controllers import BestOfN
from scaffolding.testing import ScriptedWorker
scaffold = scaffolding.Scaffold(ScriptedWorker("1"), lambda _: time.sleep(1000))
try:
    scaffold.run_sync(BestOfN(), "Q?", budget=scaffolding.Budget(seconds=0.2, grace=0))
except scaffolding.BudgetExceeded:
    print([name for name in ("torch", "transformers", "sympy", "numpy") if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")


async def test_a_task_that_is_being_cancelled_cannot_run_on_a_closed_scaffold():
    async def cleans_up():
        try:
            await forever()
        finally:
            await scaffold.run(MajorityVote(n=8), "Q?")

    async with Scaffold(worker := ScriptedWorker("1", capacity=2)) as scaffold:
        task = asyncio.create_task(cleans_up())
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(ScaffoldClosed):
        await task
    assert worker.tasks == []


def test_scaffolds_on_two_threads_start_a_shared_worker_once():
    class Slow(Counted):
        async def start(self):
            await asyncio.sleep(0.05)
            await super().start()

    worker, both_open = Slow("1"), threading.Barrier(2)

    def use():
        with Scaffold(worker):
            both_open.wait(30)

    threads = [threading.Thread(target=use) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (worker.starts, worker.closes) == (1, 1)
