import asyncio
import json
import math
import random
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from scaffolding import (
    Candidate,
    ConfigError,
    Delta,
    GenerateTask,
    Prompt,
    PromptTooLong,
    Sampling,
    Scaffold,
    Score,
    ScoreTask,
    WorkerError,
    WorkerLost,
    WorkerUnavailable,
)
from scaffolding.controllers import BeamSearch, MajorityVote
from scaffolding.errors import NoAccess
from scaffolding.testing import ScriptedWorker
from scaffolding.workers.distributed.rpc import Hello, Malformed, Proxy, Timing
from scaffolding.workers.distributed.rpc.messages import REPLY
from scaffolding.workers.remote.errors import NotFound

from tests.support import ROOT, until
from tests.support.faults import SteadyWorker
from tests.support.scripts import forever
from tests.workers.distributed.rpc.in_memory import QUICK, Member, MemoryCluster

PATIENT = replace(QUICK, silence=30, client_silence=30, cancel=30)


def task(question="Q?", tokens=1024, **fields):
    return GenerateTask(prompt=Prompt(question), sampling=Sampling(max_tokens=tokens), **fields)


@asynccontextmanager
async def linked(worker, timing=PATIENT, max_bytes=100_000, **faults):
    member = Member(worker, timing, max_bytes)
    async with member.host, member.proxy(**faults) as proxy:
        yield proxy


async def text_of(worker, task):
    deltas = []
    deltas.append(await worker.generate(task, deltas.append))
    return "".join(delta.text for delta in deltas)


def items(wire, kind):
    return [[item for item in json.loads(data)["items"] if item["kind"] == kind] for data in wire.sent]


async def test_the_tasks_of_one_turn_cross_in_one_message():
    async with linked(SteadyWorker(0, 64)) as proxy:
        await asyncio.gather(*(text_of(proxy, task(seed=seed)) for seed in range(50)))
    assert [len(batch) for batch in items(proxy.up, "generate") if batch] == [50]
    assert {Proxy.client_of(data) for data in proxy.down.sent} == {proxy.client}


@pytest.mark.parametrize("text", ["plain é 🙂", "lone \ud83d and \udc00"])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 0.1])
async def test_odd_numbers_and_text_survive_as_strict_json(text, value):
    class Echo(SteadyWorker):
        async def generate(self, task, emit):
            return Delta(text=task.prompt.question + task.prefix, logprobs=(value,))

        async def score(self, task):
            assert task.candidate.text == text
            return Score(value=task.candidate.score)

    async with linked(Echo()) as proxy:
        delta = await proxy.generate(task(text, prefix=text), print)
        score = await proxy.score(ScoreTask(candidate=Candidate(prompt=Prompt(text), text=text, score=value)))
    assert (delta.text, repr(delta.logprobs[0]), repr(score.value)) == (2 * text, repr(value), repr(value))
    for data in proxy.up.sent + proxy.down.sent:
        json.loads(data.decode(), parse_constant=pytest.fail)


async def test_a_search_on_a_linked_generator_and_reward_equals_the_local_one():
    async def search(worker):
        async with Scaffold(worker, worker) as scaffold:
            beam = BeamSearch(n=4, step=None, step_tokens=2, max_steps=3)
            return await scaffold.run(beam, "Q?", sampling=Sampling(max_tokens=6), seed=1, kind="text")

    remote, local = await search(MemoryCluster([SteadyWorker(0, 2) for _ in range(2)])), await search(SteadyWorker(0))
    assert (len(remote.candidates), remote.candidates) == (4, local.candidates)


async def test_an_oversized_task_fails_alone_and_an_oversized_result_is_split():
    long = "wörd" * 20_000
    async with linked(ScriptedWorker(long), max_bytes=2000) as proxy:
        asked = [task("x" * 2000), *(task("x" * 500) for _ in range(8))]
        refused, *answers = await asyncio.gather(*(text_of(proxy, each) for each in asked), return_exceptions=True)
    assert isinstance(refused, PromptTooLong) and "holds 1,744" in str(refused)
    assert answers == [long] * 8
    assert max(map(len, proxy.up.sent + proxy.down.sent)) <= 2000


@pytest.mark.parametrize(
    ("raised", "kind", "words"),
    [
        (PromptTooLong("too long"), PromptTooLong, "too long"),
        (ConfigError("no\x1b[2J"), ConfigError, r"no\x1b[2J"),
        (NoAccess("401"), NoAccess, "401"),
        (NotFound("404"), NoAccess, "404"),
        (WorkerUnavailable("429", retry_after=3), WorkerUnavailable, "429"),
        (WorkerLost("out of memory"), WorkerLost, "out of memory"),
        (KeyError("bug"), WorkerError, "KeyError: 'bug'"),
    ],
)
async def test_errors_cross_by_name(raised, kind, words):
    async with linked(ScriptedWorker([raised])) as proxy:
        with pytest.raises(kind) as caught:
            await text_of(proxy, task())
        assert (type(caught.value), str(caught.value)) == (kind, f"ScriptedWorker: {words}")
        assert getattr(caught.value, "retry_after", None) == getattr(raised, "retry_after", None)
        assert proxy.member.host.failed.done() == bool(proxy.lost) == (kind is WorkerLost)


async def test_malformed_messages_are_dropped_and_never_quoted(caplog):
    async with linked(ScriptedWorker("7")) as proxy:
        frame = {"v": 1, "client": "other", "member": proxy.hello.member, "epoch": 0, "seq": 0, "items": []}
        bad_task = {"kind": "generate", "id": 0, "task": {"prompt": {"SECRET": 1, "self": 2}}}
        changes = [{"v": 2}, {"client": "SECRET/#"}, {"seq": "SECRET"}, {"items": [bad_task, "SECRET"]}]
        junk = [b"", b"SECRET\xff", b"[" * 50_000, b'"SECRET"', b"SECRET" * 20_000]
        for data in junk + [json.dumps(frame | change).encode() for change in changes]:
            proxy.member.host.receive(data)
            proxy.receive(data)
            with pytest.raises(Malformed):
                Hello.decode(data)
        assert await text_of(proxy, task()) == "7"
        assert (proxy.member.host._complain.count, proxy._complain.count) == (10, 8)
    assert "malformed" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("side", ["up", "down"])
async def test_a_field_from_a_later_release_fails_its_task_alone_and_says_so(side):
    async with linked(ScriptedWorker(lambda task: task.prefix)) as proxy:
        wire = getattr(proxy, side)
        receive = wire.receive
        wire.receive = lambda data: receive(data.replace(b'"new"', b'"new","later":1'))
        asked = [text_of(proxy, task(prefix=prefix)) for prefix in ("new", "old")]
        refused, answer = await asyncio.gather(*asked, return_exceptions=True)
    assert (type(refused), answer) == (WorkerError, "old")
    assert "same release" in str(refused)


async def test_messages_of_version_1_are_still_understood():
    hello, request, reply = (ROOT / "tests/fixtures/rpc-messages.jsonl").read_bytes().splitlines()
    assert Hello.decode(hello).capacity == 16
    async with linked(ScriptedWorker("It is 4")) as proxy:
        answers = []
        proxy.member.down["c1"] = type("Wire", (), {"send": answers.append})
        proxy.member.host.receive(request.replace(b"m1", proxy.hello.member.encode()))
        await until(lambda: answers)
    ours, stored = (REPLY.validate_python(json.loads(data)["items"][0]) for data in (answers[0], reply))
    assert ours == stored


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_stops_the_model_and_reports_its_tokens(stream):
    class Counting(SteadyWorker):
        async def generate(self, task, emit):
            self.started += 1
            try:
                await forever(task)
            finally:
                emit(Delta(completion_tokens=5))

    async with linked(worker := Counting()) as proxy:
        deltas = []
        running = asyncio.create_task(proxy.generate(task(stream=stream), deltas.append))
        await until(lambda: worker.started)
        running.cancel()
        await asyncio.wait([running])
        assert (running.cancelled(), deltas, proxy.member.host.running) == (True, [Delta(completion_tokens=5)], 0)


@pytest.mark.parametrize("turns", range(12))
async def test_tokens_count_once_whenever_the_cancellation_comes(turns):
    class Instant(SteadyWorker):
        async def generate(self, task, emit):
            self.started += 1
            return Delta(completion_tokens=1)

    async with linked(worker := Instant()) as proxy:
        deltas = []
        running = asyncio.create_task(proxy.generate(task(), deltas.append))
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
    assert len(deltas) + (not running.cancelled()) == worker.started


async def test_a_lost_cancellation_is_waited_for_briefly_and_made_good_by_a_heartbeat():
    async with linked(worker := ScriptedWorker(forever), replace(PATIENT, cancel=0.05)) as proxy:
        proxy.up.drops = lambda data: b'"cancel"' in data
        running = asyncio.create_task(text_of(proxy, task()))
        await until(lambda: worker.in_flight)
        running.cancel()
        await until(lambda: running.cancelled() and not worker.in_flight)


@pytest.mark.parametrize("lost", [b'"generate"', b'"result"', b'"n":1,'])
async def test_a_lost_task_result_or_piece_is_noticed(lost):
    async with linked(ScriptedWorker("a b c d", delay=0.005)) as proxy:
        proxy.up.drops = proxy.down.drops = lambda data: lost in data
        deltas = []
        with pytest.raises(WorkerUnavailable, match="lost on the way"):
            await proxy.generate(task(stream=True), deltas.append)
    assert "a b c d".startswith("".join(delta.text for delta in deltas))


async def test_neither_a_long_generation_nor_a_stalled_loop_is_an_alarm():
    async with linked(SteadyWorker(0.7), replace(QUICK, silence=0.1, client_silence=0.1)) as proxy:
        running = asyncio.create_task(text_of(proxy, task(tokens=1)))
        await until(lambda: proxy.member.host.running)
        time.sleep(0.3)  # noqa: ASYNC251
        assert len(await running) == 5


async def test_a_silent_member_leaves_has_its_work_dropped_and_comes_back():
    async with MemoryCluster([worker := ScriptedWorker(lambda t: forever(t) if t.seed else "7")]) as cluster:
        (proxy,) = cluster.proxies
        running = asyncio.create_task(text_of(proxy, task(seed=1)))
        await until(lambda: worker.in_flight)
        proxy.up.drops = proxy.down.drops = lambda data: True
        with pytest.raises(WorkerLost, match=r"silent for 0\.3 s"):
            await running
        assert not cluster.members
        await until(lambda: not worker.in_flight and not proxy.member.host.clients)
        proxy.up.drops = proxy.down.drops = lambda data: False
        assert await text_of(cluster, task()) == "7"


async def test_a_stream_moves_to_another_member_only_before_its_first_text():
    async def reading(ctx, prompt):
        async with ctx.stream(prompt) as stream:
            await until(lambda: workers[0].in_flight)
            cluster.proxies[0].lose("killed")
            async for delta in stream:
                seen.append(delta.text)
                cluster.proxies[1].lose("killed")
        return stream.candidate

    workers = [ScriptedWorker(forever), ScriptedWorker("a " * 500, delay=0.01), ScriptedWorker("never")]
    seen = []
    async with Scaffold(cluster := MemoryCluster(workers)) as scaffold:
        with pytest.raises(WorkerLost, match="member 1 is lost: killed"):
            await scaffold.run(reading, "Q?")
    assert (set(seen), workers[2].tasks) == ({"a "}, [])


async def test_clients_share_a_member_fairly_within_its_capacity():
    async with linked(worker := ScriptedWorker("1", delay=0.002, capacity=4)) as large, large.member.proxy() as small:
        flood = asyncio.gather(*(text_of(large, task("large")) for _ in range(60)))
        await asyncio.gather(flood, *(text_of(small, task("small")) for _ in range(4)))
    assert [each.prompt.question for each in worker.tasks[:16]].count("small") == 4
    assert worker.peak_in_flight == 4


async def test_a_client_that_says_goodbye_has_its_work_dropped():
    async with linked(worker := ScriptedWorker(forever, capacity=1)) as proxy:
        running = asyncio.gather(*(text_of(proxy, task()) for _ in range(3)), return_exceptions=True)
        await until(lambda: worker.in_flight)
        await proxy.close()
        await until(lambda: not worker.in_flight)
        assert ({type(each) for each in await running}, len(worker.tasks)) == ({WorkerLost}, 1)


async def test_draining_finishes_what_runs_and_hands_back_the_rest_at_no_cost():
    old, new = SteadyWorker(0.1, 2), SteadyWorker(0, 2)
    async with Scaffold(cluster := MemoryCluster([old], timing=PATIENT), retries=0) as scaffold:
        member = cluster.proxies[0].member
        async with member.proxy() as rival:
            theirs = asyncio.create_task(text_of(rival, task()))
            voting = asyncio.create_task(scaffold.run(MajorityVote(n=6), "Q?"))
            await until(lambda: any(session.waiting for session in member.host._sessions.values()))
            await member.host.drain()
            await member.host.close()
            await cluster.add(new)
            result = await voting
            assert (len(result.candidates), result.errors, old.started, new.started) == (6, (), 2, 5)
            assert await theirs


@pytest.mark.parametrize("seed", range(8))
async def test_on_a_bad_link_a_task_is_right_or_fails_and_never_runs_twice(seed):
    rng = random.Random(seed)
    faults = {"loss": rng.choice([0.02, 0.1]) * (seed > 1), "repeats": 0.3, "delays": 0.1 * (seed > 0)}
    tasks = [task(tokens=rng.choice([1, 5, 256]), seed=each, stream=rng.random() < 0.3) for each in range(60)]
    expected = [await text_of(SteadyWorker(0), each) for each in tasks]
    async with linked(worker := SteadyWorker(0.002, 32), max_bytes=1024, seed=seed, **faults) as proxy:

        async def check(task, text):
            await asyncio.sleep(rng.random() / 20)
            deltas = []
            try:
                deltas.append(await proxy.generate(task, deltas.append))
            except WorkerUnavailable:
                assert text.startswith("".join(delta.text for delta in deltas)) and (task.stream or not deltas)
                return False
            assert "".join(delta.text for delta in deltas) == text
            return True

        right = sum(await asyncio.gather(*map(check, tasks, expected)))
        await until(lambda: not proxy.member.host.running)
    assert (60 if seed == 0 else 15) <= right <= worker.started <= 60
    assert not proxy._attempts


@pytest.mark.parametrize("options", [{"beat": 0}, {"silence": math.nan}, {"beat": 6}, {"cancel": "1"}])
def test_timings_are_checked(options):
    with pytest.raises(ConfigError):
        Timing(**options)
