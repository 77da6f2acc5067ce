import asyncio
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffolding.answers.grouping import group
from scaffolding.answers.kinds import resolve_kind
from scaffolding.answers.math import symbolic

MATH = resolve_kind("math")


class Comparing:
    def __init__(self, equivalent):
        self.equivalent = equivalent

    def extract(self, text):
        return text


async def test_groups_keep_the_order_of_first_appearance():
    answers = ["3", None, r"\sqrt{4}", "0.5", "2", "3.0", r"\frac12", None, "3"]
    assert await group(MATH, answers) == [[0, 5, 8], [2, 4], [3, 6]]
    assert await group(MATH, [None]) == await group(Comparing(max), []) == []


async def test_only_first_members_are_compared():
    assert await group(MATH, ["35", "35%", "0.35"]) == [[0, 1], [2]]
    assert await group(MATH, ["35%", "35", "0.35"]) == [[0, 1, 2]]
    assert await group(Comparing(lambda a, b: abs(int(a) - int(b)) <= 1), ["1", "2", "3", "2"]) == [[0, 1, 3], [2]]


def test_rationals_and_identical_strings_are_settled_without_waiting():
    numbers = [f"{n % 200}{'.0' * (n // 200 % 2)}" for n in range(512)]
    for kind, answers, count in [(MATH, numbers, 200), (MATH, ["x+1"] * 9, 1), (Comparing(max), ["a"] * 9, 1)]:
        with pytest.raises(StopIteration) as finished:
            group(kind, answers).send(None)
        assert len(finished.value.value) == count


SPELLINGS = ["50", "50%", "0.5", "1/2", "0.5%", "0.333333", "1/3", "2^{-1}", "x=50", "y=50", "odd", "Odd", None]


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(SPELLINGS)))
def test_the_index_agrees_with_comparing_every_pair(answers):
    assert asyncio.run(group(MATH, answers)) == asyncio.run(group(Comparing(MATH.equivalent), answers))


async def test_cancelling_stops_a_users_comparisons():
    loop, entered, release, threads = asyncio.get_running_loop(), asyncio.Event(), threading.Event(), []

    def slow(a, b):
        threads.append(threading.current_thread())
        loop.call_soon_threadsafe(entered.set)
        return not release.wait()

    grouping = asyncio.create_task(group(Comparing(slow), list("abcdef")))
    await entered.wait()
    grouping.cancel()
    with pytest.raises(asyncio.CancelledError):
        await grouping
    release.set()
    threads[0].join()
    assert len(threads) == 1


async def test_cancelling_leaves_algebra_working_for_others():
    grouping = asyncio.create_task(group(MATH, [f"z^{{{n}}}" for n in range(50)]))
    await asyncio.sleep(0)
    grouping.cancel()
    with pytest.raises(asyncio.CancelledError):
        await grouping
    assert await asyncio.wrap_future(symbolic.submit("z+z", "2z"))


@pytest.mark.parametrize(
    ("bug", "error"), [(lambda a, b: 1 / 0, ZeroDivisionError), (lambda a, b: next(iter([])), RuntimeError)]
)
async def test_a_users_bug_reaches_the_caller(bug, error):
    with pytest.raises(error):
        await group(Comparing(bug), ["a", "b"])


def test_a_stuck_comparison_does_not_delay_exit():
    script = """
import asyncio, threading
from scaffolding.answers.grouping import group

class Stuck:
    def equivalent(self, a, b):
        threading.Event().wait()

try:
    asyncio.run(asyncio.wait_for(group(Stuck(), ["a", "b"]), 0.05))
except TimeoutError:
    print("gave up")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "gave up\n"
