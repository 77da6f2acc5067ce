import asyncio
import gc

import pytest

from scaffolding import ConfigError, PromptError, Scaffold, ScaffoldClosed
from scaffolding.controllers import MajorityVote, Sample
from scaffolding.testing import ScriptedWorker

from tests.support import until
from tests.support.scripts import by_branch, forever, words


async def test_a_handle_gives_the_result_that_run_would():
    async with Scaffold(ScriptedWorker(lambda task: str(task.seed))) as scaffold:
        handle = scaffold.start(MajorityVote(n=3), "Q?", instruction="Be brief.")
        assert not handle.done()
        result = await handle
        again = await scaffold.run(MajorityVote(n=3), "Q?", instruction="Be brief.", seed=handle.seed)
    assert handle.done() and await handle is result
    assert result.candidates == again.candidates
    assert (handle.usage, handle.trace) == (result.usage, result.trace)


async def test_usage_and_trace_are_live_and_outlast_a_cancellation():
    async with Scaffold(worker := by_branch(words(3), forever)) as scaffold:
        handle = scaffold.start(MajorityVote(n=2), "Q?")
        assert (handle.usage.samples, handle.usage.seconds, handle.trace.spans) == (0, 0, ())
        await until(lambda: handle.usage.completion_tokens == 3)
        statuses = [span.status for span in handle.trace.spans if span.kind == "generate"]
        assert (handle.usage.samples, statuses) == (2, ["ok", "running"])
        handle.cancel()
        with pytest.raises(asyncio.CancelledError):
            await handle
        assert worker.in_flight == 0
    assert [span.status for span in handle.trace.spans if span.kind == "generate"] == ["ok", "cancelled"]
    assert handle.usage == handle.usage  # The clock has stopped.


async def test_a_failed_run_still_tells_what_it_used():
    async def buggy(ctx, prompt):
        await ctx.generate(prompt)
        raise KeyError("bug")

    async with Scaffold(ScriptedWorker(words(4))) as scaffold:
        handle = scaffold.start(buggy, "Q?")
        with pytest.raises(KeyError):
            await handle
    assert (handle.usage.completion_tokens, handle.trace.spans[0].status) == (4, "failed")


async def test_a_timeout_around_the_wait_cancels_the_run():
    async with Scaffold(worker := ScriptedWorker(forever)) as scaffold:
        handle = scaffold.start(Sample(), "Q?")
        await until(lambda: worker.in_flight)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle, 0.001)
        assert (handle.done(), worker.in_flight) == (True, 0)


async def test_closing_ends_every_handle_quietly(caplog):
    async with Scaffold(worker := ScriptedWorker(forever)) as scaffold:
        handles = [scaffold.start(Sample(), "Q?") for _ in range(2)]
        await until(lambda: worker.in_flight == 2)
        handles.append(scaffold.start(Sample(), "Q?"))
    assert all(handle.done() for handle in handles)
    with pytest.raises(ScaffoldClosed):
        await handles[0]
    with pytest.raises(ScaffoldClosed):
        scaffold.start(Sample(), "Q?")
    del handles
    gc.collect()
    assert not caplog.records


def test_from_blocking_code():
    worker = ScriptedWorker(lambda task: "7" if task.prompt.question == "quick" else forever())
    with Scaffold(worker) as scaffold:
        quick, cancelled, abandoned = (scaffold.start_sync(Sample(), name) for name in ("quick", "slow", "slow"))
        assert quick.result_sync().answer == "7"
        cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            cancelled.result_sync()
        with pytest.raises(ConfigError, match="start_sync"):
            scaffold.start(Sample(), "quick")
    abandoned.cancel()
    with pytest.raises(ScaffoldClosed):
        abandoned.result_sync()
    assert quick.result_sync().usage == quick.usage


async def test_mistakes_are_raised_at_once():
    async with Scaffold(ScriptedWorker("1")) as scaffold:
        with pytest.raises(ConfigError, match="Budget"):
            scaffold.start(Sample(), "Q?", budget=100)
        with pytest.raises(PromptError, match="empty"):
            scaffold.start(Sample(), " ")


async def test_waiting_in_the_wrong_way_is_an_error_and_no_hang():
    scaffold = Scaffold(ScriptedWorker("7"))
    handle = scaffold.start(Sample(), "Q?")
    with pytest.raises(ConfigError, match="keep awaiting"):
        handle.result_sync()
    assert (await handle).answer == "7"
    await scaffold.close()
    with Scaffold(ScriptedWorker(forever)) as blocking, pytest.raises(ConfigError, match="result_sync"):
        await blocking.start_sync(Sample(), "Q?")
