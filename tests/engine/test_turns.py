import threading
from contextlib import contextmanager

import pytest

from scaffolding import WorkerLost
from scaffolding.workers.engine import turns

from support import until
from support.models import complete


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(turns, "_patient_from", 0.0)


@contextmanager
def engine_at_work():
    """Yields an event that ends its turn."""
    begun, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (turns.take_turn(), begun.set(), done.wait(), turns.end_turn()))
    thread.start()
    begun.wait()
    try:
        yield done
    finally:
        done.set()
        thread.join()


def is_free():
    return turns._turn.acquire(blocking=False) and turns._turn.release() is None


def test_an_event_loop_waits_for_the_turn_to_end(monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST_WAIT", 60)
    with engine_at_work() as done:
        threading.Timer(0.05, done.set).start()
        turns.give_way()
        assert done.is_set()
    assert not turns._turn._is_owned()


def test_a_turn_that_never_ends_stops_nobody_and_stays_its_owners():
    with engine_at_work():
        turns.give_way()
        turns.take_turn()
        turns.end_turn()
        assert not is_free()


def test_an_event_loop_runs_for_as_long_as_it_waited(monkeypatch):
    now, waits = 100, []

    def wait():
        nonlocal now
        waits.append(now)
        now += 3

    monkeypatch.setattr(turns, "monotonic", lambda: now)
    monkeypatch.setattr(turns, "take_turn", wait)
    for _ in range(7):
        turns.give_way()
        now += 1
    assert waits == [100, 106, 112]


async def test_an_engine_has_the_turn_for_its_steps_and_not_when_idle_or_crashed(make_worker, monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST_WAIT", 60)
    async with make_worker() as worker:
        engine, held = worker._engine, []
        runner, launch = engine.runner, engine.runner.launch
        runner.graphed = True
        runner.launch = lambda *step: held.append(turns._turn._is_owned()) or launch(*step)
        await complete(worker, [[5, 6]], max_tokens=3)
        assert held[-1]
        await until(is_free)
        runner.launch = None
        with pytest.raises(WorkerLost):
            await complete(worker, [[5, 6]])
        await until(is_free)
