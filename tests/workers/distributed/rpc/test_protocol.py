"""The RPC client and server, over in-memory channels."""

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
from scaffolding.workers.distributed.rpc import Hello, MalformedMessage, Timeouts, VersionMismatch
from scaffolding.workers.distributed.rpc.messages import SERVER_ITEM, VERSION
from scaffolding.workers.remote.errors import NotFound

from tests.support import ROOT, until
from tests.support.faults import SteadyWorker
from tests.support.scripts import forever
from tests.workers.distributed.rpc.in_memory import QUICK, Member, MemoryCluster

PATIENT = replace(QUICK, silence=30, client_silence=30, cancel=30)
MESSAGES = (ROOT / "tests/fixtures/rpc-messages.jsonl").read_bytes()


def task(question="Q?", tokens=1024, **fields):
    return GenerateTask(prompt=Prompt(question), sampling=Sampling(max_tokens=tokens), **fields)


@asynccontextmanager
async def connected(worker, timeouts=PATIENT, max_bytes=100_000, **faults):
    member = Member(worker, timeouts, max_bytes)
    async with member.server, member.client(**faults) as client:
        yield client


async def text_of(worker, task):
    deltas = []
    deltas.append(await worker.generate(task, deltas.append))
    return "".join(delta.text for delta in deltas)


def items(channel, kind):
    return [[item for item in json.loads(data)["items"] if item["kind"] == kind] for data in channel.sent]


async def test_the_tasks_of_one_turn_cross_in_one_message():
    async with connected(SteadyWorker(0, 64)) as client:
        await asyncio.gather(*(text_of(client, task(seed=seed)) for seed in range(50)))
    assert [len(batch) for batch in items(client.up, "generate") if batch] == [50]


@pytest.mark.parametrize("text", ["plain é 🙂", "lone \ud83d and \udc00"])
@pytest.mark.parametrize("value", [math.nan, -math.inf, 0.1])
async def test_odd_numbers_and_text_survive_as_strict_json(text, value):
    class Echo(SteadyWorker):
        async def generate(self, task, emit):
            return Delta(text=task.prompt.question + task.prefix, logprobs=(value,))

        async def score(self, task):
            assert task.candidate.text == text
            return Score(value=task.candidate.score)

    async with connected(Echo()) as client:
        delta = await client.generate(task(text, prefix=text), print)
        score = await client.score(ScoreTask(candidate=Candidate(prompt=Prompt(text), text=text, score=value)))
    assert (delta.text, repr(delta.logprobs[0]), repr(score.value)) == (2 * text, repr(value), repr(value))
    for data in client.up.sent + client.down.sent:
        json.loads(data.decode(), parse_constant=pytest.fail)


async def test_a_search_over_rpc_equals_the_local_one():
    async def search(worker):
        async with Scaffold(worker, worker) as scaffold:
            beam = BeamSearch(n=4, step=None, step_tokens=2, max_steps=3)
            return await scaffold.run(beam, "Q?", sampling=Sampling(max_tokens=6), seed=1, kind="text")

    remote, local = await search(MemoryCluster([SteadyWorker(0, 2) for _ in range(2)])), await search(SteadyWorker(0))
    assert (len(remote.candidates), remote.candidates) == (4, local.candidates)


async def test_an_oversized_task_fails_alone_and_an_oversized_result_is_split():
    long = "wörd" * 20_000
    async with connected(ScriptedWorker(long), max_bytes=2000) as client:
        asked = [task("x" * 2000), *(task("x" * 500) for _ in range(8))]
        refused, *answers = await asyncio.gather(*(text_of(client, each) for each in asked), return_exceptions=True)
    assert isinstance(refused, PromptTooLong) and "holds 1,744" in str(refused)
    assert answers == [long] * 8
    assert max(map(len, client.up.sent + client.down.sent)) <= 2000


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
    async with connected(ScriptedWorker([raised])) as client:
        with pytest.raises(kind) as caught:
            await text_of(client, task())
        assert (type(caught.value), str(caught.value)) == (kind, f"ScriptedWorker: {words}")
        assert getattr(caught.value, "retry_after", None) == getattr(raised, "retry_after", None)
        assert client.member.server.failed.done() == bool(client.lost) == (kind is WorkerLost)


async def test_malformed_messages_are_dropped_and_never_quoted(caplog):
    async with connected(ScriptedWorker("7")) as client:
        frame = {"v": VERSION, "client": "other", "member": client.hello.member, "epoch": 0, "seq": 0, "items": []}
        bad_task = {"kind": "generate", "id": 0, "task": {"prompt": {"SECRET": 1, "self": 2}}}
        changes = [{"v": "SECRET"}, {"client": "SECRET/#"}, {"seq": "SECRET"}, {"items": [bad_task, "SECRET"]}]
        junk = [b"", b"SECRET\xff", b"[" * 50_000, b'"SECRET"', b"SECRET" * 20_000]
        for data in junk + [json.dumps(frame | change).encode() for change in changes]:
            client.member.server.receive(data)
            client.receive(data)
            with pytest.raises(MalformedMessage):
                Hello.decode(data)
        assert await text_of(client, task()) == "7"
        assert (client.member.server._malformed.count, client._malformed.count) == (10, 8)
    assert "malformed" in caplog.text and "SECRET" not in caplog.text


@pytest.mark.parametrize("side", ["up", "down"])
async def test_an_unknown_field_fails_its_task_alone_and_says_so(side):
    async with connected(ScriptedWorker(lambda task: task.prefix)) as client:
        channel = getattr(client, side)
        receive = channel.receive
        channel.receive = lambda data: receive(data.replace(b'"new"', b'"new","later":1'))
        asked = [text_of(client, task(prefix=prefix)) for prefix in ("new", "old")]
        refused, answer = await asyncio.gather(*asked, return_exceptions=True)
    assert (type(refused), answer) == (WorkerError, "old")
    assert "same release" in str(refused)


@pytest.mark.parametrize("version", [VERSION - 1, VERSION + 1])
async def test_both_sides_refuse_another_protocol_version_and_say_so(version, caplog):
    hello, request, reply = MESSAGES.replace(b'"v":%d' % VERSION, b'"v":%d' % version).splitlines()
    reason = f"it speaks protocol version {version}, and this process speaks version {VERSION}: install the same"
    with pytest.raises(VersionMismatch, match=reason):
        Hello.decode(hello)
    async with connected(ScriptedWorker("It is 4")) as client:
        client.member.server.receive(request.replace(b"m1", client.hello.member.encode()))
        client.receive(reply)
        assert "c1" not in client.member.server.clients
    assert caplog.text.count(f"refused a peer (1 so far): {reason}") == 2


async def test_the_wire_format_is_that_of_its_version():
    """If this fails, raise VERSION and write the fixture again."""
    hello, request, reply = MESSAGES.splitlines()
    assert Hello.decode(hello).capacity == 16
    async with connected(ScriptedWorker("It is 4")) as client:
        answers = []
        client.member.down["c1"] = type("Channel", (), {"send": answers.append})
        client.member.server.receive(request.replace(b"m1", client.hello.member.encode()))
        await until(lambda: answers)
    ours, stored = (SERVER_ITEM.validate_python(json.loads(data)["items"][0]) for data in (answers[0], reply))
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

    async with connected(worker := Counting()) as client:
        deltas = []
        running = asyncio.create_task(client.generate(task(stream=stream), deltas.append))
        await until(lambda: worker.started)
        running.cancel()
        await asyncio.wait([running])
        assert (running.cancelled(), deltas, client.member.server.running) == (True, [Delta(completion_tokens=5)], 0)


@pytest.mark.parametrize("turns", range(12))
async def test_tokens_count_once_whenever_the_cancellation_comes(turns):
    class Instant(SteadyWorker):
        async def generate(self, task, emit):
            self.started += 1
            return Delta(completion_tokens=1)

    async with connected(worker := Instant()) as client:
        deltas = []
        running = asyncio.create_task(client.generate(task(), deltas.append))
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
    assert len(deltas) + (not running.cancelled()) == worker.started


async def test_a_lost_cancellation_is_waited_for_briefly_and_made_good_by_a_heartbeat():
    async with connected(worker := ScriptedWorker(forever), replace(PATIENT, cancel=0.05)) as client:
        client.up.drops = lambda data: b'"cancel"' in data
        running = asyncio.create_task(text_of(client, task()))
        await until(lambda: worker.in_flight)
        running.cancel()
        await until(lambda: running.cancelled() and not worker.in_flight)


@pytest.mark.parametrize("lost", [b'"generate"', b'"result"', b'"index":1,'])
async def test_a_lost_request_result_or_delta_is_noticed(lost):
    async with connected(ScriptedWorker("a b c d", delay=0.005)) as client:
        client.up.drops = client.down.drops = lambda data: lost in data
        deltas = []
        with pytest.raises(WorkerUnavailable, match="lost on the way"):
            await client.generate(task(stream=True), deltas.append)
    assert "a b c d".startswith("".join(delta.text for delta in deltas))


async def test_neither_a_long_generation_nor_a_stalled_loop_is_an_alarm():
    async with connected(SteadyWorker(0.7), replace(QUICK, silence=0.1, client_silence=0.1)) as client:
        running = asyncio.create_task(text_of(client, task(tokens=1)))
        await until(lambda: client.member.server.running)
        time.sleep(0.3)  # noqa: ASYNC251
        assert len(await running) == 5


async def test_a_silent_member_leaves_has_its_work_dropped_and_comes_back():
    async with MemoryCluster([worker := ScriptedWorker(lambda t: forever(t) if t.seed else "7")]) as cluster:
        (client,) = cluster.clients
        running = asyncio.create_task(text_of(client, task(seed=1)))
        await until(lambda: worker.in_flight)
        client.up.drops = client.down.drops = lambda data: True
        with pytest.raises(WorkerLost, match=r"silent for 0\.3 s"):
            await running
        assert not cluster.members
        await until(lambda: not worker.in_flight and not client.member.server.clients)
        client.up.drops = client.down.drops = lambda data: False
        assert await text_of(cluster, task()) == "7"


async def test_a_stream_moves_to_another_member_only_before_its_first_text():
    async def reading(ctx, prompt):
        async with ctx.stream(prompt) as stream:
            await until(lambda: workers[0].in_flight)
            cluster.clients[0].mark_lost("killed")
            async for delta in stream:
                seen.append(delta.text)
                cluster.clients[1].mark_lost("killed")
        return stream.candidate

    workers = [ScriptedWorker(forever), ScriptedWorker("a " * 500, delay=0.01), ScriptedWorker("never")]
    seen = []
    async with Scaffold(cluster := MemoryCluster(workers)) as scaffold:
        with pytest.raises(WorkerLost, match="member 1 is lost: killed"):
            await scaffold.run(reading, "Q?")
    assert (set(seen), workers[2].tasks) == ({"a "}, [])


async def test_clients_share_a_member_fairly_within_its_capacity():
    async with (
        connected(worker := ScriptedWorker("1", delay=0.002, capacity=4)) as large,
        large.member.client() as small,
    ):
        flood = asyncio.gather(*(text_of(large, task("large")) for _ in range(60)))
        await asyncio.gather(flood, *(text_of(small, task("small")) for _ in range(4)))
    assert [each.prompt.question for each in worker.tasks[:16]].count("small") == 4
    assert worker.peak_in_flight == 4


async def test_a_client_that_says_goodbye_has_its_work_dropped():
    async with connected(worker := ScriptedWorker(forever, capacity=1)) as client:
        running = asyncio.gather(*(text_of(client, task()) for _ in range(3)), return_exceptions=True)
        await until(lambda: worker.in_flight)
        await client.close()
        await until(lambda: not worker.in_flight)
        assert ({type(each) for each in await running}, len(worker.tasks)) == ({WorkerLost}, 1)


async def test_draining_finishes_what_runs_and_hands_back_the_rest_at_no_cost():
    old, new = SteadyWorker(0.1, 2), SteadyWorker(0, 2)
    async with Scaffold(cluster := MemoryCluster([old], timeouts=PATIENT), retries=0) as scaffold:
        member = cluster.clients[0].member
        async with member.client() as rival:
            theirs = asyncio.create_task(text_of(rival, task()))
            voting = asyncio.create_task(scaffold.run(MajorityVote(n=6), "Q?"))
            await until(lambda: any(session.waiting for session in member.server._sessions.values()))
            await member.server.drain()
            await member.server.close()
            await cluster.add(new)
            result = await voting
            assert (len(result.candidates), result.errors, old.started, new.started) == (6, (), 2, 5)
            assert await theirs


@pytest.mark.parametrize("seed", range(8))
async def test_on_a_lossy_channel_a_task_is_right_or_fails_and_never_runs_twice(seed):
    rng = random.Random(seed)
    faults = {"loss": rng.choice([0.02, 0.1]) * (seed > 1), "repeats": 0.3, "delays": 0.1 * (seed > 0)}
    tasks = [task(tokens=rng.choice([1, 5, 256]), seed=each, stream=rng.random() < 0.3) for each in range(60)]
    expected = [await text_of(SteadyWorker(0), each) for each in tasks]
    async with connected(worker := SteadyWorker(0.002, 32), max_bytes=1024, seed=seed, **faults) as client:

        async def check(task, text):
            await asyncio.sleep(rng.random() / 20)
            deltas = []
            try:
                deltas.append(await client.generate(task, deltas.append))
            except WorkerUnavailable:
                assert text.startswith("".join(delta.text for delta in deltas)) and (task.stream or not deltas)
                return False
            assert "".join(delta.text for delta in deltas) == text
            return True

        right = sum(await asyncio.gather(*map(check, tasks, expected)))
        await until(lambda: not client.member.server.running)
    assert (60 if seed == 0 else 15) <= right <= worker.started <= 60
    assert not client._pending


@pytest.mark.parametrize("options", [{"heartbeat": 0}, {"silence": math.nan}, {"heartbeat": 6}, {"cancel": "1"}])
def test_timeouts_are_checked(options):
    with pytest.raises(ConfigError):
        Timeouts(**options)
