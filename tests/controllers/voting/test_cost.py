"""Votes make a linear number of comparisons, and none after the budget's seconds and grace."""

import threading
from collections import Counter
from concurrent.futures import Future
from fractions import Fraction
from itertools import permutations
from math import comb

import pytest

from scaffolding import Budget, Scaffold
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.math import symbolic
from scaffolding.controllers import AdaptiveVote, EarlyStoppingVote, MajorityVote
from scaffolding.controllers.voting.adaptive_vote import _probability_leader_wins
from scaffolding.testing import ScriptedWorker

ORDERS = [", ".join(order) for order in permutations("1234")]
METHODS = [MajorityVote, AdaptiveVote, EarlyStoppingVote]


@pytest.fixture
def requests(monkeypatch):
    """How often the checker was asked for a comparison and for a fingerprint."""
    counts = Counter()

    def counted(name, function):
        return lambda *formulas: counts.update([name]) or function(*formulas)

    for name in ("submit", "fingerprint"):
        monkeypatch.setattr(symbolic, name, counted(name, getattr(symbolic, name)))
    return counts


async def vote(method, answers, **options):
    async with Scaffold(ScriptedWorker([rf"\boxed{{{answer}}}" for answer in answers])) as scaffold:
        return await scaffold.run(method(n=len(answers)), "Q?", **options)


@pytest.mark.parametrize(
    "forms",
    [
        ["y = Nx + 3"],
        ["Nx - y = 0"],
        ["x^2 + Nx + 1 = 0"],
        ["(x-1)^2 + (y-N)^2 = 25"],
        [r"\sqrt{x} + \sqrt{y} = N"],
        ["f(x) = x + N"],
        ["z = 1 + Ni"],
        ["x_{N} = 1"],
        [r"x + \sqrt{N}"],
        [r"N\pi", "0.N000001", "N"],
        [r"-1 < x \le N", "[0, N)", r"x \ne N"],
        ["x + Ny > 1"],
        [r"(-\infty, 0) \cup [N, \infty)"],
        [r"\{-1, 0, N\}", "x = 1, y = N"],
        ["(ORDER)"],
        [r"\begin{pmatrix} 1 & N \\ 0 & 1 \end{pmatrix}"],
        ["N^{9^{9^9}}"],
    ],
    ids=str,
)
@pytest.mark.parametrize("method", METHODS)
async def test_distinct_formulas_are_evaluated_once_and_never_compared(requests, method, forms):
    answers = [forms[n % len(forms)].replace("N", str(n + 2)).replace("ORDER", ORDERS[n]) for n in range(16)]
    assert len((await vote(method, answers)).candidates) == 16
    assert requests == {"fingerprint": 16}


@pytest.mark.parametrize("method", METHODS)
async def test_each_other_spelling_costs_one_comparison(requests, method):
    answers = [form.replace("N", str(n)) for n in range(2, 10) for form in ("y = Nx", "Nx - y = 0")]
    assert (await vote(method, [*answers[:-1], "y = 5x"])).answer == "y = 5x"
    assert requests["submit"] == 7


@pytest.mark.parametrize(("kind", "form"), [("math", "N"), ("math", "0.N5"), ("text", "route N")])
@pytest.mark.parametrize("method", METHODS)
async def test_the_work_on_plain_answers_grows_linearly(monkeypatch, requests, method, kind, form):
    made, new = Counter(), CanonicalForm.__new__
    monkeypatch.setattr(CanonicalForm, "__new__", lambda *args, **fields: made.update([n]) or new(*args, **fields))
    for n in (16, 160):
        await vote(method, [form.replace("N", str(number)) for number in range(n)], kind=kind)
    assert 0 < made[160] <= 10 * made[16]
    assert not requests


@pytest.mark.parametrize("method", METHODS)
async def test_a_vote_that_runs_out_of_time_goes_by_canonical_forms(monkeypatch, method):
    queued = []
    monkeypatch.setattr(symbolic, "fingerprint", lambda formula: queued.append(Future()) or queued[-1])
    answers = ["x+x", "0.5", "2x", "1/2", "x \\cdot 2", "y", "z", "w"]
    result = await vote(method, answers, budget=Budget(seconds=0.5, grace=0.1))
    assert (result.answer, result.stop_reason) == ("0.5", "budget")
    assert [future.cancelled() for future in queued] == [True]


@pytest.mark.parametrize("method", METHODS)
async def test_a_users_kind_keeps_to_the_budget_and_its_verdicts_so_far_count(method):
    release, stuck = threading.Event(), []

    class Slow:
        def extract(self, text):
            return text[7]

        def equivalent(self, a, b):
            if "x" in (a, b):
                stuck.append(threading.current_thread())
                release.wait()
            return a.lower() == b.lower()

    result = await vote(method, "aBbxyz|~", kind=Slow(), budget=Budget(seconds=0.5, grace=0.1))
    release.set()
    stuck[0].join()
    assert (result.answer, result.stop_reason, len(stuck)) == ("B", "budget", 1)


async def test_grouping_may_use_the_grace_and_is_then_complete():
    class Slow:
        def extract(self, text):
            return text[7]

        def equivalent(self, a, b):
            threading.Event().wait(0.3)
            return a.lower() == b.lower()

    result = await vote(MajorityVote, "aBb", kind=Slow(), budget=Budget(seconds=0.3, grace=600))
    assert (result.answer, result.stop_reason) == ("B", "done")


def test_the_stopping_probability_is_the_binomial_tail():
    for u, v in [(0, 0), (4, 0), (7, 7), (30, 19), (510, 470)]:
        at_most_v = Fraction(sum(comb(u + v + 1, heads) for heads in range(v + 1)), 2 ** (u + v + 1))
        assert _probability_leader_wins(u, v) == 1 - float(at_most_v)
