"""The turn that an engine holds while it prepares a step."""

import threading
from contextlib import contextmanager

import pytest

from scaffolding import WorkerLost
from scaffolding.workers.engine import gil

from tests.support import until
from tests.support.models import complete


@pytest.fixture(autouse=True)
def no_recent_wait(monkeypatch):
    monkeypatch.setattr(gil, "_next_wait_at", 0.0)


@contextmanager
def engine_at_work():
    """Yields an event that ends its turn."""
    begun, done = threading.Event(), threading.Event()
    thread = threading.Thread(
        target=lambda: (gil.acquire_launch_lock(), begun.set(), done.wait(), gil.release_launch_lock())
    )
    thread.start()
    begun.wait()
    try:
        yield done
    finally:
        done.set()
        thread.join()


def is_free():
    return gil._lock.acquire(blocking=False) and gil._lock.release() is None


def test_an_event_loop_waits_for_the_turn_to_end(monkeypatch):
    monkeypatch.setattr(gil, "_LONGEST_WAIT", 60)
    with engine_at_work() as done:
        threading.Timer(0.05, done.set).start()
        gil.yield_to_engine()
        assert done.is_set()
    assert not gil._lock._is_owned()


def test_a_turn_that_never_ends_stops_nobody_and_stays_its_owners():
    with engine_at_work():
        gil.yield_to_engine()
        gil.acquire_launch_lock()
        gil.release_launch_lock()
        assert not is_free()


def test_an_event_loop_runs_for_as_long_as_it_waited(monkeypatch):
    now, waits = 100, []

    def wait():
        nonlocal now
        waits.append(now)
        now += 3

    monkeypatch.setattr(gil, "monotonic", lambda: now)
    monkeypatch.setattr(gil, "acquire_launch_lock", wait)
    for _ in range(7):
        gil.yield_to_engine()
        now += 1
    assert waits == [100, 106, 112]


async def test_an_engine_has_the_turn_for_its_steps_and_not_when_idle_or_crashed(make_worker, monkeypatch):
    monkeypatch.setattr(gil, "_LONGEST_WAIT", 60)
    async with make_worker() as worker:
        engine, held = worker._engine, []
        runner, launch = engine.runner, engine.runner.launch
        runner.uses_cuda_graphs = True
        runner.launch = lambda *step: held.append(gil._lock._is_owned()) or launch(*step)
        await complete(worker, [[5, 6]], max_tokens=3)
        assert held[-1]
        await until(is_free)
        runner.launch = None
        with pytest.raises(WorkerLost):
            await complete(worker, [[5, 6]])
        await until(is_free)
