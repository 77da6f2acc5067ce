"""2,000 tasks through each fault. `FaultRun.check` compares every result with that of a run without any."""

import asyncio
import signal

from scaffolding import workers

from tests.support import until
from tests.support.faults import WORKER, FaultRun
from tests.workers.distributed.mqtt.programs import PATIENT


async def started(broker, join, count, silence=PATIENT):
    members = await asyncio.gather(*(join(worker=WORKER) for _ in range(count)))
    return workers.MqttWorker(broker.url(), wait=PATIENT, silence=silence), members


async def test_no_fault(broker, join):
    fleet, members = await started(broker, join, 2)
    async with fleet:
        await fleet.wait_for_members(2)
        run = await FaultRun(fleet).check()
    assert run.retried == 0
    assert all(member.served(run.workers) for member in members)


async def test_a_member_is_killed(broker, join):
    fleet, (victim, _) = await started(broker, join, 2)
    async with fleet:
        await fleet.wait_for_members(2)
        run = await FaultRun(fleet).check({500: lambda: victim.signal(signal.SIGKILL)})
        assert len(fleet.members) == 1
    assert run.retried > 0


async def test_a_member_freezes_and_thaws_with_late_answers(broker, join):
    fleet, (victim, _) = await started(broker, join, 2, silence=3)

    async def freeze():
        victim.signal(signal.SIGSTOP)
        await until(lambda: not victim.served(member.name for member in fleet.members))
        victim.signal(signal.SIGCONT)
        await fleet.wait_for_members(2)

    async with fleet:
        await fleet.wait_for_members(2)
        run = await FaultRun(fleet).check({500: freeze})
    assert run.retried > 0


async def test_the_broker_restarts_twice(broker, join):
    fleet, _ = await started(broker, join, 2)

    def restart(how):
        broker.stop(how)
        broker.start()

    async with fleet:
        run = await FaultRun(fleet).check({500: lambda: restart(signal.SIGKILL), 1200: lambda: restart(signal.SIGTERM)})
        await fleet.wait_for_members(2)
    assert run.retried > 0


async def test_a_member_is_added_and_the_first_drains(broker, join):
    fleet, (first,) = await started(broker, join, 1)
    added = []

    async def add():
        first.signal(signal.SIGSTOP)  # or the run might end before a new process has started
        added.append(await join(worker=WORKER))
        await fleet.wait_for_members(2)
        first.signal(signal.SIGCONT)

    run = await FaultRun(fleet).check({300: add, 1200: lambda: first.signal(signal.SIGTERM)})
    assert all(member.served(run.workers) for member in (first, *added))
    assert await first.status() == 0
