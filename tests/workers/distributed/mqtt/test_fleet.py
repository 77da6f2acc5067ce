"""Clients and members that come, go and disagree. Every member is a `scaffolding join` process."""

import asyncio
import json
import signal

import pytest

from scaffolding import (
    Capabilities,
    ConfigError,
    GenerateTask,
    Prompt,
    PromptTooLong,
    Sampling,
    Scaffold,
    WorkerLost,
    WorkerUnavailable,
    workers,
)
from scaffolding.concurrency import cancel_and_wait
from scaffolding.controllers import BestOfN, MajorityVote, Sample
from scaffolding.testing import check_worker
from scaffolding.types.prompt import as_prompt
from scaffolding.workers.distributed.rpc import Hello

from tests.support import until
from tests.support.broker import Broker
from tests.support.images import noise
from tests.workers.distributed.mqtt.programs import CODE, PATIENT, REWARD, outsider


def client(broker, **options):
    return workers.connect(broker.url(), **{"wait": PATIENT, "silence": PATIENT} | options)


async def marked(folder, pattern):
    """The pid of the member that left this mark."""
    await until(lambda: any(folder.glob(pattern)))
    return int(next(folder.glob(pattern)).name.split(".")[1])


def generation(result):
    (span,) = [span for span in result.trace.spans if span.kind == "generate"]
    return span


async def test_the_contract_holds_for_a_generator_and_for_a_reward(broker, join):
    await join("--reward", REWARD)
    generator, reward = client(broker), client(broker, reward=True)
    await check_worker(generator)
    await check_worker(reward)
    assert (generator.capabilities.generate, generator.capabilities.score) == (True, False)
    assert reward.capabilities == Capabilities(score=True, images=True)

    async with Scaffold(generator, reward) as scaffold:  # both start again
        result = await scaffold.run(BestOfN(n=4), "Q", seed=1)
        assert generator.capacity == 16
    assert [each.score for each in result.candidates] == [len(each.text) for each in result.candidates]


async def test_clients_share_a_fleet_and_each_gets_its_own_answers(broker, join):
    from tests.workers.distributed.mqtt.member_code import worker

    async def vote(generator, question):
        async with Scaffold(generator) as scaffold:
            result = await scaffold.run(MajorityVote(n=100), question, seed=1)
        return [candidate.text for candidate in result.candidates]

    await asyncio.gather(join(), join())
    questions = ["first", "second", "third"]
    texts = await asyncio.gather(*(vote(client(broker), question) for question in questions))
    assert texts == [await vote(worker, question) for question in questions]


async def test_a_large_answer_crosses_in_parts_and_a_large_task_is_refused(broker, join):
    await join()
    async with Scaffold(client(broker)) as scaffold:
        question = "x" * 1_500_000  # the answer holds it three times: as text, as a token and as an alternative
        result = await scaffold.run(Sample(), question, kind="text", sampling=Sampling(logprobs=True, top_logprobs=1))
        assert result.text.startswith(f"To {question} with seed")
        with pytest.raises(PromptTooLong, match="shorten the input"):
            await scaffold.run(Sample(), "x" * 2_000_000)
        assert generation(await scaffold.run(Sample(), "Q")).attempts == 1
        assert (await scaffold.run(Sample(), Prompt("Q", images=[noise(1100, "BMP")]))).text.startswith("To Q")
        with pytest.raises(PromptTooLong, match="scale its images down"):
            await scaffold.run(Sample(), Prompt("Q", images=[noise(1300, "BMP")]))


async def test_a_cancelled_task_stops_on_the_member(broker, join, tmp_path):
    await join()
    async with Scaffold(client(broker)) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        await cancel_and_wait([running])
        await marked(tmp_path, "a.*.cancelled")


async def test_a_task_waits_for_the_member_that_replaces_a_dead_one(broker, join, tmp_path):
    first = await join()
    fleet = client(broker, silence=3600)  # so only the will can tell
    async with Scaffold(fleet) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        first.signal(signal.SIGKILL)
        await until(lambda: not fleet.members)
        (tmp_path / "a.go").touch()
        second = await join()
        span = generation(await running)
    assert span.attempts == 2
    assert second.served([span.worker])


@pytest.mark.parametrize(("how", "silence"), [(signal.SIGKILL, 3600), (signal.SIGSTOP, 2)])
async def test_a_member_drops_the_work_of_a_client_that_died(broker, join, launch, tmp_path, how, silence):
    await join(query=f"?silence={silence}")
    asking = launch("ask", "hold a", "--worker", broker.url(), "--controller", "sample")
    await marked(tmp_path, "a.*.started")
    asking.signal(how)
    await marked(tmp_path, "a.*.cancelled")
    assert "exceeded timeout" not in broker.output()  # it did not take the broker to notice the frozen one


async def test_a_member_drops_its_work_when_it_loses_the_broker_and_both_sides_return(broker, join, tmp_path):
    member = await join(query="?silence=3600")
    async with Scaffold(client(broker)) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        broker.stop()
        await marked(tmp_path, "a.*.cancelled")
        (tmp_path / "a.go").touch()
        broker.start()
        assert generation(await running).attempts == 2
    assert "Reconnecting" in member.err


async def test_sigterm_finishes_the_tasks_that_have_begun_and_exits_0(broker, join, tmp_path):
    leaving = await join("--drain-seconds", PATIENT)
    fleet = client(broker)
    async with Scaffold(fleet) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        leaving.signal(signal.SIGTERM)
        await leaving.says("Draining 1 task.")
        await until(lambda: not fleet.members)
        staying = await join()
        assert staying.served([generation(await scaffold.run(Sample(), "Q")).worker])
        (tmp_path / "a.go").touch()
        span = generation(await running)
    assert span.attempts == 1
    assert leaving.served([span.worker])
    assert await leaving.status() == 0


@pytest.mark.parametrize(("seconds", "signals", "status"), [(3600, 2, -signal.SIGTERM), (0.1, 1, 0)])
async def test_a_drain_ends_at_a_second_signal_or_at_its_limit(broker, join, tmp_path, seconds, signals, status):
    member = await join("--drain-seconds", seconds)
    async with Scaffold(client(broker)) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        for _ in range(signals):
            member.signal(signal.SIGTERM)
            await member.says("Draining")
        assert await member.status() == status
        (tmp_path / "a.go").touch()
        await join()
        assert generation(await running).attempts == 2


async def test_a_member_whose_worker_is_lost_exits_1(broker, join):
    member = await join()
    async with client(broker) as fleet:
        fleet.wait = 0
        with pytest.raises(WorkerUnavailable):
            await fleet.generate(GenerateTask(prompt=as_prompt("die")), print)
    assert await member.status() == 1
    assert "the GPU fell off" in member.err


async def test_a_member_with_another_model_is_refused_and_told(broker, join, caplog):
    first = await join("--name", "small")
    async with client(broker) as fleet, Scaffold(fleet) as scaffold:
        other = await join("--name", "large")
        await other.says("A client refused this member")
        assert "serves 'large', and the client uses 'small'" in other.err
        assert "serves 'large', and the client uses 'small'" in caplog.text
        result = await scaffold.run(MajorityVote(n=64), "Q")
        assert not other.served(span.worker or "" for span in result.trace.spans)

    async with client(broker, model="large") as fleet:
        assert [other.served([member.name]) for member in fleet.members] == [True]
        await first.says("serves 'small', and the client uses 'large'")

    fleet = client(broker, model="huge")
    starting = asyncio.create_task(fleet.__aenter__())
    await until(lambda: "A member was refused" in fleet.absence())
    assert "the client uses 'huge'" in fleet.absence()
    await cancel_and_wait([starting])


async def test_the_model_of_the_earliest_member_is_the_default(broker, monkeypatch):
    monkeypatch.setattr("scaffolding.workers.distributed.mqtt.worker._ROLL_CALL", 1)
    async with outsider(broker) as wire:
        await wire.subscribe("scaffolding/fleet/clients/+")
        fleet = client(broker)
        starting = asyncio.create_task(fleet.__aenter__())
        while not (await anext(wire.messages)).payload:
            pass
        ages = {"a": 1, "b": 500, "c": 20}
        members = {f"scaffolding/fleet/members/{name * 16}": announcement(name, age) for name, age in ages.items()}
        await asyncio.gather(*(wire.publish(topic, payload) for topic, payload in members.items()))
        await starting
        assert [member.name for member in fleet.members] == ["b"]
        await fleet.__aexit__()


async def test_a_member_that_can_do_less_is_refused_and_told(broker, join):
    await join("--name", "same")
    async with client(broker) as fleet:
        lesser = await join("--name", "same", worker=f"{CODE}:lesser")
        await lesser.says("it lacks continuation")
        assert len(fleet.members) == 1


def announcement(name, age=1e6, model=None):
    able = Capabilities(generate=True, continuation=True, tools=True, sampling=frozenset(Sampling.model_fields))
    hello = Hello(v=1, member="ghost", name=name, model=model or name, capabilities=able, capacity=1000)
    return json.dumps(json.loads(hello.encode()) | {"age": age})


async def test_a_stale_retained_announcement_costs_no_task(broker, join):
    await join()
    async with outsider(broker) as wire:
        stale = announcement("ghost", model="ScriptedWorker")
        await wire.publish(f"scaffolding/fleet/members/{'a' * 16}", stale, qos=1, retain=True)
        async with client(broker) as fleet, Scaffold(fleet) as scaffold:
            result = await scaffold.run(MajorityVote(n=64), "Q")
            assert len(fleet.members) == 1
            await wire.publish(f"scaffolding/fleet/members/{'a' * 16}", stale)  # live, the same bytes do count
            await until(lambda: len(fleet.members) == 2)
    assert [span.attempts for span in result.trace.spans if span.kind == "generate"] == [1] * 64


async def test_repeats_count_once_and_malformed_messages_are_logged_and_dropped(broker, join, caplog):
    member = await join()
    junk = [b"\x1b[2J", b"\xff\xfe", b"[" * 100_000, b'{"v":2}', b'{"v":1,"refused":7}', b"x" * 1_950_000]
    async with outsider(broker) as wire, Scaffold(client(broker)) as scaffold:
        expected = await scaffold.run(MajorityVote(n=32), "Q", seed=1)
        await wire.subscribe([("scaffolding/fleet/tasks/#", 0), ("scaffolding/fleet/results/#", 0)])
        seen = set()

        async def repeat():
            async for message in wire.messages:
                if (topic := message.topic.value, message.payload) not in seen:
                    seen.add((topic, message.payload))
                    await wire.publish(topic, message.payload)

        repeating = asyncio.create_task(repeat())
        repeated = await scaffold.run(MajorityVote(n=32), "Q", seed=1)
        await until(lambda: len({topic for topic, _ in seen}) == 2)
        await cancel_and_wait([repeating])
        assert "malformed" not in member.err + caplog.text

        conversation = {topic for topic, _ in seen}
        presence = [f"scaffolding/fleet/{side}/{peer}" for side in ("members", "clients") for peer in ("b" * 16, "odd")]
        for topic in (*conversation, *presence):
            for payload in junk:
                await wire.publish(topic, payload, qos=1)
        (inbox,) = [topic for topic in conversation if "/tasks/" in topic]
        await wire.publish(inbox, json.dumps({"v": 1, "refused": "\x1b[2Jno"}, separators=(",", ":")), qos=1)
        await member.says(r"refused this member: \x1b[2Jno")
        disturbed = await scaffold.run(MajorityVote(n=32), "Q", seed=1)

    for result in (repeated, disturbed):
        assert (result.candidates, result.errors) == (expected.candidates, ())
        assert result.usage.completion_tokens == expected.usage.completion_tokens
    for log in (member.err, caplog.text):
        assert "dropped a malformed message (1 so far): it is not JSON" in log
        assert "\x1b" not in log


async def test_no_member_is_an_error_that_states_the_wait(broker, join):
    await join("--reward", REWARD, worker=None)  # which is no generator
    with pytest.raises(WorkerUnavailable, match=r"no member with a generator for 2 s.*scaffolding join .* --worker"):
        async with client(broker, wait=2):
            pass


async def test_a_broker_that_stays_away_fails_tasks_until_it_is_back(broker, join):
    await join()
    fleet = client(broker)
    async with Scaffold(fleet) as scaffold:
        fleet.wait = 0.2
        broker.stop()
        with pytest.raises(WorkerLost, match=r"The broker of .* has been away for 0.2 s"):
            await scaffold.run(Sample(), "Q")
        broker.start()
        await until(lambda: fleet.members)
        assert (await scaffold.run(Sample(), "Q")).text.startswith("To Q")


async def test_a_withdrawn_password_fails_the_client_and_ends_the_member(launch, tmp_path):
    with Broker(tmp_path, users={"ann": "right"}) as broker:
        url = broker.url(login="ann:right")
        member = await launch("join", url, "--worker", f"{CODE}:worker").says("Joined")
        async with Scaffold(workers.connect(url, wait=3600)) as scaffold:
            broker.stop()
            next(tmp_path.glob("*/passwords")).write_text("")
            broker.start()
            with pytest.raises(WorkerLost, match="refuses the login"):
                await scaffold.run(Sample(), "Q")
        assert await member.status() == 2


@pytest.mark.parametrize("options", [{"wait": 0}, {"silence": float("nan")}, {"model": 3}, {"reward": "yes"}])
def test_wrong_arguments_are_named(held_port, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        workers.MqttWorker(f"mqtt://127.0.0.1:{held_port}/fleet", **options)
