"""Rate limits and outages, on a clock that skips the waiting."""

import asyncio
import random

import pytest

from scaffolding import (
    Budget,
    Capabilities,
    ConfigError,
    Delta,
    Outage,
    PatienceExceeded,
    RateLimited,
    SampleRejected,
    Sampling,
    Scaffold,
    Worker,
    WorkerError,
    WorkerLost,
    WorkerUnavailable,
)
from scaffolding.controllers import AdaptiveVote, BestOfN, Cascade, EarlyStoppingVote, MajorityVote, Sample
from scaffolding.errors import TimedOut
from scaffolding.testing import ScriptedWorker
from scaffolding.workers import JudgeWorker

from tests.support.limits import fixed_window, sliding_window, token_bucket
from tests.support.scripts import run
from tests.support.virtual_time import in_virtual_time, now


class Backend(Worker):
    """Raises what `fault(task)` returns after `delay` seconds, or else answers after `seconds`."""

    capabilities = Capabilities(generate=True)

    def __init__(self, fault, seconds=0.1, delay=0.002, text="4"):
        self.fault, self.seconds, self.delay, self.text = fault, seconds, delay, text
        self.refused = self.busy = 0
        self.loads = []

    async def generate(self, task, emit):
        await asyncio.sleep(self.delay)
        if error := self.fault(task):
            self.refused += 1
            raise error
        self.busy += 1
        self.loads.append(self.busy)
        try:
            await asyncio.sleep(self.seconds)
        finally:
            self.busy -= 1
        return Delta(text=self.text, completion_tokens=1)


def timed(method, backend, *, budget=None, reward=None, **options):
    """The result or the error, and the seconds that it took."""

    async def main():
        async with Scaffold(backend, reward, **options) as scaffold:
            try:
                return await scaffold.run(method, "Q?", budget=budget), now()
            except WorkerError as error:
                return error, now()

    return in_virtual_time(main())


@pytest.mark.parametrize("kind", [WorkerUnavailable, Outage, RateLimited])
@pytest.mark.parametrize("seconds", [2, 30, 280])
def test_an_outage_costs_no_sample_and_few_requests(kind, seconds):
    backend = Backend(lambda _: now() < seconds and kind("down"))
    result, took = timed(MajorityVote(n=64), backend)
    assert (len(result.candidates), result.lost, result.errors) == (64, 0, ())
    assert took < seconds + 10
    assert backend.refused < 200


@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize(
    "limit",
    [lambda: token_bucket(10, 10), lambda: token_bucket(10, 1), lambda: sliding_window(10), lambda: fixed_window(10)],
)
def test_a_rate_limit_is_mostly_used(limit, retry_after):
    accepts = limit()
    backend = Backend(lambda _: not accepts(now()) and RateLimited("429", retry_after=retry_after))
    result, took = timed(MajorityVote(n=1_000), backend)
    assert len(result.candidates) == 1_000
    assert 1_000 / took > 8
    assert backend.refused < 700


def test_concurrency_falls_under_a_limit_and_climbs_back():
    backend = Backend(lambda _: now() < 60 and backend.busy >= 4 and RateLimited("busy"), seconds=1)
    result, _ = timed(MajorityVote(n=2_000), backend)
    assert (len(result.candidates), max(backend.loads[:150]), max(backend.loads[-200:])) == (2_000, 4, 64)
    assert backend.refused < 300


def test_stray_refusals_do_not_throttle():
    rng = random.Random(1)
    result, took = timed(MajorityVote(n=2_000), Backend(lambda _: rng.random() < 0.05 and RateLimited("429")))
    assert (len(result.candidates), took < 20) == (2_000, True)


def test_a_backend_that_is_busy_with_long_samples_is_not_given_up():
    backend = Backend(lambda _: backend.busy >= 2 and RateLimited("busy"), seconds=900)
    assert len(timed(MajorityVote(n=4), backend)[0].candidates) == 4


def test_separate_outages_do_not_add_up_during_a_long_sample():
    class Restarting(Backend):
        async def generate(self, task, emit):
            if 30 < now() < 100:
                await asyncio.sleep(400)
            self.fault = lambda _: now() < 600 and Outage("restarting")
            return await super().generate(task, emit)

    assert timed(Sample(), Restarting(None))[0].answer == "4"


def test_a_few_samples_that_a_working_server_always_fails_are_lost_after_a_minute():
    backend = Backend(lambda task: task.path[0] < 3 and WorkerUnavailable("cannot parse"))
    result, took = timed(MajorityVote(n=8), backend)
    assert (result.answer, result.lost, 60 < took < 100) == ("4", 3, True)


@pytest.mark.parametrize(("kind", "served"), [(WorkerUnavailable, 0), (Outage, 60), (RateLimited, 60)])
def test_past_its_patience_the_run_fails_with_the_cause(kind, served):
    backend = Backend(lambda _: len(backend.loads) >= served and kind("the cause"))
    error, took = timed(MajorityVote(n=64), backend)
    assert isinstance(error, PatienceExceeded)
    assert "300 s: the cause" in str(error)
    assert 300 <= took < 310


def test_every_waiting_run_fails_together_and_a_later_one_may_succeed():
    async def main():
        async with Scaffold(Backend(lambda _: now() < 40 and Outage("down")), patience=20) as scaffold:
            failed = [each async for each in scaffold.map(MajorityVote(n=8), ["Q?"] * 8)]
            assert now() < 30
            await asyncio.sleep(20)
            return failed, await scaffold.run(Sample(), "Q?")

    failed, later = in_virtual_time(main())
    assert {type(each.errors[-1]) for each in failed} == {PatienceExceeded}
    assert later.answer == "4"


def test_a_wait_beyond_the_patience_is_refused_at_once_and_a_silent_backend_after_two_tries():
    error, took = timed(MajorityVote(n=8), Backend(lambda _: RateLimited("tomorrow", retry_after=86_400)))
    assert (type(error), took < 1) == (PatienceExceeded, True)
    error, took = timed(MajorityVote(n=8), Backend(lambda _: TimedOut("silent"), delay=600))
    assert (type(error), took < 1_210) == (PatienceExceeded, True)


def test_a_healthy_replica_takes_over_for_good():
    backends = [Backend(lambda _: Outage("down")), Backend(lambda _: None, seconds=200)]
    assert len(timed(MajorityVote(n=256), backends)[0].candidates) == 256


@pytest.mark.parametrize(("kind", "within"), [(WorkerUnavailable, 60), (Outage, 900)])
def test_a_task_that_alone_keeps_failing_is_lost(kind, within):
    tries = []
    backend = Backend(lambda task: task.path[0] == 3 and (tries.append(now()) or kind("this one")), seconds=20)
    backend.capacity = 8
    result, _ = timed(MajorityVote(n=200), backend)
    assert (len(result.candidates), result.lost) == (199, 1)
    assert tries[-1] < within


def test_a_judge_waits_too():
    judge = Backend(lambda _: now() < 30 and RateLimited("429"), text="Yes.")
    result, _ = timed(BestOfN(n=16), Backend(lambda _: None), reward=JudgeWorker(judge))
    assert (len(result.candidates), result.score, result.usage.lower_bound) == (16, 1, False)


def test_a_budget_that_an_outage_ate_into_is_reported_and_so_is_the_wait():
    async def main():
        backend = Backend(lambda task: task.path[0] == 1 and RateLimited("429", retry_after=30))
        async with Scaffold(backend) as scaffold:
            handle = scaffold.start(MajorityVote(n=2), "Q?", budget=Budget(seconds=10))
            await asyncio.sleep(5)
            assert str(scaffold.roles["generator"].waiting_for) == "429"
            return await handle

    result = in_virtual_time(main())
    assert (result.stop_reason, [type(error) for error in result.errors]) == ("budget", [WorkerUnavailable])


def test_a_busy_server_is_waited_for_at_the_start():
    class Loading(Backend):
        async def start(self):
            if now() < 20:
                raise Outage("loading")

    assert timed(Sample(), Loading(lambda _: None))[0].answer == "4"
    with pytest.raises(Outage, match="loading"):
        timed(Sample(), Loading(lambda _: None), patience=10)
    with pytest.raises(ConfigError, match="patience"):
        Scaffold(Loading(None), patience=-1)


@pytest.mark.parametrize("method", [MajorityVote(n=8), BestOfN(n=8), AdaptiveVote(n=8), EarlyStoppingVote(n=8)])
async def test_a_vote_reports_lost_samples_and_fails_if_they_are_most(method):
    def losing(count):
        return ScriptedWorker(lambda task: WorkerError("filtered") if task.path[0] < count else "4")

    result = await run(method, losing(4))
    assert (result.answer, result.lost) == ("4", 4)
    with pytest.raises(WorkerError, match=r"5 of 8 samples failed.*filtered"):
        await run(method, losing(5))


@pytest.mark.parametrize(("other", "kind"), [("no", SampleRejected), (WorkerError("broken"), WorkerError)])
async def test_a_failed_vote_is_the_models_own_fault_only_if_every_loss_is(other, kind):
    with pytest.raises(WorkerError) as caught:
        await run(
            MajorityVote(n=3), ScriptedWorker(["no", other, "4"]), sampling=Sampling(json_schema={"type": "integer"})
        )
    assert caught.type is kind


async def test_a_cascade_still_falls_back():
    result = await run(Cascade(), ScriptedWorker([WorkerError("no")]), roles={"strong": ScriptedWorker("4")})
    assert (result.answer, result.lost) == ("4", 8)


async def test_usage_is_a_lower_bound_after_a_replica_died():
    result = await run(MajorityVote(n=4), [ScriptedWorker([WorkerLost("dead")]), ScriptedWorker("4")])
    assert (len(result.candidates), result.usage.lower_bound) == (4, True)
