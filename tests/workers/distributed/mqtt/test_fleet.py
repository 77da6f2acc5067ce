"""Clients and members that come, go and disagree, on Mosquitto."""

import asyncio
import json
import re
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
from scaffolding.testing import ScriptedWorker, check_worker
from scaffolding.types.prompt import as_prompt
from scaffolding.workers.distributed.rpc import Hello
from scaffolding.workers.distributed.rpc.messages import VERSION

from tests.support import until
from tests.support.broker import Broker
from tests.support.images import noise
from tests.workers.distributed.mqtt.programs import CODE, PATIENT, REWARD, outsider, served_here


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


@pytest.mark.slow
async def test_clients_share_a_fleet_and_each_gets_its_own_answers(broker, join_here):
    from tests.workers.distributed.mqtt.member_code import worker

    async def vote(generator, question):
        async with Scaffold(generator) as scaffold:
            result = await scaffold.run(MajorityVote(n=100), question, seed=1)
        return [candidate.text for candidate in result.candidates]

    await asyncio.gather(join_here(), join_here())
    questions = ["first", "second", "third"]
    texts = await asyncio.gather(*(vote(client(broker), question) for question in questions))
    assert texts == [await vote(worker, question) for question in questions]


@pytest.mark.slow
async def test_a_large_answer_crosses_in_parts_and_a_large_task_is_refused(broker, join_here):
    await join_here()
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


@pytest.mark.slow
async def test_a_cancelled_task_stops_on_the_member(broker, join_here, tmp_path):
    await join_here()
    async with Scaffold(client(broker)) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        await cancel_and_wait([running])
        await marked(tmp_path, "a.*.cancelled")


@pytest.mark.slow
async def test_a_task_waits_for_the_member_that_replaces_a_dead_one(broker, join, join_here, tmp_path):
    first = await join()
    fleet = client(broker, silence=3600)  # so only the will can tell
    async with Scaffold(fleet) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        first.signal(signal.SIGKILL)
        await until(lambda: not fleet.members)
        (tmp_path / "a.go").touch()
        await join_here()
        span = generation(await running)
    assert span.attempts == 2
    assert served_here([span.worker])


@pytest.mark.parametrize(("how", "silence"), [(signal.SIGKILL, 3600), (signal.SIGSTOP, 2)])
@pytest.mark.slow
async def test_a_member_drops_the_work_of_a_client_that_died(broker, join_here, launch, tmp_path, how, silence):
    await join_here(query=f"?silence={silence}")
    asking = launch("ask", "hold a", "--worker", broker.url(), "--controller", "sample")
    await marked(tmp_path, "a.*.started")
    asking.signal(how)
    await marked(tmp_path, "a.*.cancelled")
    assert "exceeded timeout" not in broker.output()  # The member noticed before the broker's keep-alive did.


@pytest.mark.slow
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


@pytest.mark.slow
async def test_sigterm_finishes_the_tasks_that_have_begun_and_exits_0(broker, join, join_here, tmp_path):
    leaving = await join("--drain-seconds", PATIENT)
    fleet = client(broker)
    async with Scaffold(fleet) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        leaving.signal(signal.SIGTERM)
        await leaving.says("Draining 1 task.")
        await until(lambda: not fleet.members)
        await join_here()
        assert served_here([generation(await scaffold.run(Sample(), "Q")).worker])
        (tmp_path / "a.go").touch()
        span = generation(await running)
    assert span.attempts == 1
    assert leaving.served([span.worker])
    assert await leaving.status() == 0


@pytest.mark.parametrize(("seconds", "signals", "status"), [(3600, 2, -signal.SIGTERM), (0.1, 1, 0)])
@pytest.mark.slow
async def test_a_drain_ends_at_a_second_signal_or_at_its_limit(
    broker, join, join_here, tmp_path, seconds, signals, status
):
    member = await join("--drain-seconds", seconds)
    async with Scaffold(client(broker)) as scaffold:
        running = asyncio.create_task(scaffold.run(Sample(), "hold a"))
        await marked(tmp_path, "a.*.started")
        for _ in range(signals):
            member.signal(signal.SIGTERM)
            await member.says("Draining")
        assert await member.status() == status
        (tmp_path / "a.go").touch()
        await join_here()
        assert generation(await running).attempts == 2


@pytest.mark.slow
async def test_a_member_whose_worker_is_lost_exits_1(broker, join):
    member = await join()
    async with client(broker) as fleet:
        fleet.wait = 0
        with pytest.raises(WorkerUnavailable):
            await fleet.generate(GenerateTask(prompt=as_prompt("die")), print)
    assert await member.status() == 1
    assert "the GPU fell off" in member.err


@pytest.mark.slow
async def test_a_member_with_another_model_is_refused_and_told(broker, join, join_here, caplog):
    await join_here(model="small")
    async with client(broker) as fleet, Scaffold(fleet) as scaffold:
        other = await join("--name", "large")
        await other.says("A client refused this member")
        assert "serves 'large', and the client uses 'small'" in other.err
        assert "serves 'large', and the client uses 'small'" in caplog.text
        result = await scaffold.run(MajorityVote(n=64), "Q")
        assert not other.served(span.worker or "" for span in result.trace.spans)

    async with client(broker, model="large") as fleet:
        assert [other.served([member.name]) for member in fleet.members] == [True]
        await until(
            lambda: re.search("refused this member: .* serves 'small', and the client uses 'large'", caplog.text)
        )

    fleet = client(broker, model="huge")
    starting = asyncio.create_task(fleet.__aenter__())
    await until(lambda: "A member was refused" in fleet.absence())
    assert "the client uses 'huge'" in fleet.absence()
    await cancel_and_wait([starting])


@pytest.mark.slow
async def test_the_model_of_the_earliest_member_is_the_default(broker, monkeypatch):
    monkeypatch.setattr("scaffolding.workers.distributed.mqtt.worker._DISCOVERY_SECONDS", 1)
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


@pytest.mark.slow
async def test_a_member_that_can_do_less_is_refused_and_told(broker, join_here, caplog):
    lesser = ScriptedWorker("a")
    lesser.capabilities = lesser.capabilities.model_copy(update={"continuation": False})
    await join_here()
    async with client(broker) as fleet:
        await join_here(lesser)
        await until(lambda: re.search("refused this member: .*it lacks continuation", caplog.text))
        assert len(fleet.members) == 1


@pytest.mark.slow
async def test_a_member_of_another_protocol_version_is_refused_with_the_reason(broker, caplog):
    async with outsider(broker) as wire:
        await wire.subscribe("scaffolding/fleet/clients/+")
        fleet = client(broker)
        starting = asyncio.create_task(fleet.__aenter__())
        while not (await anext(wire.messages)).payload:
            pass
        older = json.loads(announcement("older")) | {"v": VERSION - 1}
        await wire.publish(f"scaffolding/fleet/members/{'a' * 16}", json.dumps(older))
        await until(lambda: "A member was refused" in fleet.absence())
        for text in (fleet.absence(), caplog.text):
            assert f"it speaks protocol version {VERSION - 1}, and this process speaks version {VERSION}" in text
        assert not fleet.members
        await cancel_and_wait([starting])


@pytest.mark.slow
async def test_a_member_logs_a_client_of_another_protocol_version_and_answers_it(
    broker, join_here, caplog, monkeypatch
):
    monkeypatch.setattr("scaffolding.workers.distributed.mqtt.member._ANNOUNCE_INTERVAL", 3600)
    async with outsider(broker) as wire:
        await wire.subscribe("scaffolding/fleet/members/+")
        await join_here()
        while not (await anext(wire.messages)).payload:  # The member announces itself once on joining.
            pass
        await wire.publish(f"scaffolding/fleet/clients/{'a' * 16}", json.dumps({"v": VERSION - 1}))
        async with asyncio.timeout(60):
            assert json.loads((await anext(wire.messages)).payload)["v"] == VERSION
    assert f"refused a peer (1 so far): it speaks protocol version {VERSION - 1}" in caplog.text


def announcement(name, age=1e6, model=None):
    able = ScriptedWorker("a").capabilities
    hello = Hello(v=VERSION, member="ghost", name=name, model=model or name, capabilities=able, capacity=1000)
    return json.dumps(json.loads(hello.encode()) | {"age": age})


@pytest.mark.slow
async def test_a_stale_retained_announcement_costs_no_task(broker, join_here):
    await join_here()
    async with outsider(broker) as wire:
        stale = announcement("ghost", model="ScriptedWorker")
        await wire.publish(f"scaffolding/fleet/members/{'a' * 16}", stale, qos=1, retain=True)
        async with client(broker) as fleet, Scaffold(fleet) as scaffold:
            result = await scaffold.run(MajorityVote(n=64), "Q")
            assert len(fleet.members) == 1
            await wire.publish(f"scaffolding/fleet/members/{'a' * 16}", stale)  # live, the same bytes do count
            await until(lambda: len(fleet.members) == 2)
    assert [span.attempts for span in result.trace.spans if span.kind == "generate"] == [1] * 64


@pytest.mark.slow
async def test_repeats_count_once_and_malformed_messages_are_logged_and_dropped(broker, join, caplog):
    member = await join()
    junk = [b"\x1b[2J", b"\xff\xfe", b"[" * 100_000, b'{"v":1}', b"x" * 1_950_000]
    junk.append(b'{"v":%d,"refused":7}' % VERSION)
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
        await wire.publish(inbox, json.dumps({"v": VERSION, "refused": "\x1b[2Jno"}, separators=(",", ":")), qos=1)
        await member.says(r"refused this member: \x1b[2Jno")
        disturbed = await scaffold.run(MajorityVote(n=32), "Q", seed=1)

    for result in (repeated, disturbed):
        assert (result.candidates, result.errors) == (expected.candidates, ())
        assert result.usage.completion_tokens == expected.usage.completion_tokens
    for log in (member.err, caplog.text):
        assert "dropped a malformed message (1 so far): it is not JSON" in log
        assert "\x1b" not in log


@pytest.mark.slow
async def test_no_member_is_an_error_that_states_the_wait(broker, join):
    await join("--reward", REWARD, worker=None)  # A reward does not count as a generator.
    with pytest.raises(WorkerUnavailable, match=r"no member with a generator for 1 s.*scaffolding join .* --worker"):
        async with client(broker, wait=1):
            pass


@pytest.mark.slow
async def test_a_broker_that_stays_away_fails_tasks_until_it_is_back(broker, join_here):
    await join_here()
    fleet = client(broker)
    async with Scaffold(fleet) as scaffold:
        fleet.wait = 0.2
        broker.stop()
        with pytest.raises(WorkerLost, match=r"The broker of .* has been away for 0.2 s"):
            await scaffold.run(Sample(), "Q")
        broker.start()
        await until(lambda: fleet.members)
        assert (await scaffold.run(Sample(), "Q")).text.startswith("To Q")


@pytest.mark.slow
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


async def test_the_identity_of_a_members_model_reaches_the_client(broker, join_here, monkeypatch):
    async def identity(worker):
        return {"weights": "a"}

    monkeypatch.setattr("scaffolding.worker.Worker.model_identity", identity)
    await join_here()
    async with client(broker) as fleet:
        assert await fleet.model_identity() == {"weights": "a"}
