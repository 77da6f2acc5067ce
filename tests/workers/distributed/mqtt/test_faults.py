"""Many tasks through each fault of a fleet. `FaultRun.check` compares each result with a fault-free run's."""

import signal

import pytest

from scaffolding import workers

from tests.support import until
from tests.support.faults import WORKER, FaultRun, SteadyWorker
from tests.workers.distributed.mqtt.programs import PATIENT, served_here

pytestmark = pytest.mark.slow


def client(broker, silence=PATIENT):
    return workers.MqttWorker(broker.url(), wait=PATIENT, silence=silence)


async def test_nothing_is_retried_until_a_member_is_killed(broker, join, join_here):
    victim = await join(worker=WORKER)
    await join_here(SteadyWorker())
    async with client(broker) as fleet:
        await fleet.wait_for_members(2)
        run = await FaultRun(fleet).check()
        assert (run.retried, victim.served(run.workers), served_here(run.workers)) == (0, True, True)
        run = await FaultRun(fleet).check({200: lambda: victim.signal(signal.SIGKILL)})
        assert len(fleet.members) == 1
    assert run.retried > 0


async def test_a_member_freezes_and_thaws_with_late_answers(broker, join, join_here):
    victim = await join(worker=WORKER)
    await join_here(SteadyWorker())

    async def freeze():
        victim.signal(signal.SIGSTOP)
        await until(lambda: not victim.served(member.name for member in fleet.members))
        victim.signal(signal.SIGCONT)
        await fleet.wait_for_members(2)

    async with client(broker, silence=2) as fleet:
        await fleet.wait_for_members(2)
        run = await FaultRun(fleet).check({200: freeze})
    assert run.retried > 0


async def test_the_broker_restarts_twice(broker, join_here):
    def restart(how):
        broker.stop(how)
        broker.start()

    for _ in range(2):
        await join_here(SteadyWorker())
    async with client(broker) as fleet:
        run = await FaultRun(fleet).check({200: lambda: restart(signal.SIGKILL), 500: lambda: restart(signal.SIGTERM)})
        await fleet.wait_for_members(2)
    assert run.retried > 0


async def test_a_member_is_added_and_the_first_drains(broker, join, join_here):
    first, fleet = await join(worker=WORKER), client(broker)

    async def add():
        first.signal(signal.SIGSTOP)  # Otherwise the run might end before the new member has joined.
        await join_here(SteadyWorker())
        await fleet.wait_for_members(2)
        first.signal(signal.SIGCONT)

    run = await FaultRun(fleet).check({100: add, 500: lambda: first.signal(signal.SIGTERM)})
    assert first.served(run.workers) and served_here(run.workers)
    assert await first.status() == 0
