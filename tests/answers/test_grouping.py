import asyncio
import subprocess
import sys
import threading
from itertools import chain, permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffolding.answers.grouping import group
from scaffolding.answers.kinds import Calls, resolve_kind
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


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (MATH, [["5", "5 km", "5 km"], ["5 cm"]]),
        (MATH, [["5", "5", "5", "5 cm"], ["5 km"]]),
        (MATH, [["5", "5 kilometers", "5.0 km"], ["5 cm"]]),
        (MATH, [["9", "9 degrees", "9°F", "9°F"], ["9°C"]]),
        (MATH, [["35", "35", "35%"], ["0.35"]]),
        (MATH, [["0.35", "35%", "7/20"], ["35"]]),
        (MATH, [["5", "y=5", "y=5"], ["x=5"]]),
        (MATH, [["0.333333", "0.3333333", "1/3"]]),
        (Calls(), [["5", "5 km", "5 km"], ["5 cm"]]),
        (Comparing(lambda a, b: abs(int(a) - int(b)) <= 1), [["2", "3", "3"], ["1"]]),
    ],
)
async def test_an_answer_that_fits_several_groups_joins_the_commonest_in_any_order(kind, expected):
    for answers in set(permutations(chain(*expected))):
        assert await partition(kind, answers) == sorted(expected)


async def partition(kind, answers):
    return sorted(sorted(answers[index] for index in members) for members in await group(kind, answers))


def test_rationals_and_identical_strings_are_settled_without_waiting():
    numbers = [f"{n % 200}{'.0' * (n // 200 % 2)}" for n in range(512)]
    for kind, answers, count in [(MATH, numbers, 200), (MATH, ["x+1"] * 9, 1), (Comparing(max), ["a"] * 9, 1)]:
        with pytest.raises(StopIteration) as finished:
            group(kind, answers).send(None)
        assert len(finished.value.value) == count


SPELLINGS = ["50", "50%", "0.5", "1/2", "0.5%", "0.333333", "1/3", "2^{-1}", "x=50", "y=50", "odd", "Odd"]
SPELLINGS += ["50 cm", "50 km", "0.5 km", "0,5", "0, 5"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@seeded
@given(st.lists(st.sampled_from([*SPELLINGS, None])), st.randoms())
def test_order_never_changes_the_groups(answers, random):
    shuffled = random.sample(answers, len(answers))
    assert asyncio.run(partition(MATH, answers)) == asyncio.run(partition(MATH, shuffled))


@seeded
@given(st.sampled_from(SPELLINGS), st.sampled_from(SPELLINGS))
def test_two_answers_share_a_group_exactly_if_they_are_equivalent(a, b):
    assert (asyncio.run(group(MATH, [a, b])) == [[0, 1]]) == MATH.equivalent(a, b)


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
