from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaffolding.answers import equivalent
from scaffolding.answers.math import symbolic

SAME_ON_SIGHT = [
    ("1,234,567", r"1\,234\,567"),
    (r"11,\! 111", "11111.0"),
    ("1 000", "1e3"),
    ("£3.50", r"\dfrac72"),
    ("2½", "2 1/2"),
    (r"-2 \frac{1}{2}", "-2.5"),
    (r"\frac{1}{-2}", "-.5"),
    ("+5", "5"),
    ("6.02 × 10²³", r"6.02\cdot10^{23}"),
    (r"2.5 \text{ million}", "2,500,000"),
    (r"100\text{ square units}", "100"),
    (r"1,500 \text{ sq. ft.}", "1500"),
    ("5 km per hour", "5"),
    (r"20^\circ\text{C}", "20"),
    ("35%", "35"),
    ("35 percent", "0.35"),
    ("0.666667", "2/3"),
    ("0.30000000000000004", "0.3"),
    ("√2", r"\sqrt2"),
    ("2*sqrt(3)", r"2*\sqrt{3}"),
    (r"\text{Evelyn}", "evelyn"),
    (r"\text{(E)}", "E"),
    (r"4:30 \text{ p.m.}", "4:30 PM"),
    ("101_{2}", "101_2"),
]
DIFFERENT_ON_SIGHT = [
    ("35%", "0.35%"),
    ("0.33", "1/3"),
    ("0.500001", "1/2"),
    ("1e-30", "0"),
    ("2 1/2", "21/2"),
    ("3 million", "3 billion"),
    ("101_2", "101_3"),
    ("1:30", "2:60"),
    ("listen", "silent"),
    ("", "0"),
    ("9" * 5000, "9" * 4999 + "8"),
    (None, None),
]
SAME_BY_ALGEBRA = [
    ("(x+1)(x-1)", "x^2-1"),
    (r"\sin^2 x + \cos^2 x", "1"),
    (r"\frac{1}{\sqrt{2}}", r"\frac{\sqrt2}{2}"),
    (r"\sqrt{8} \text{ cm}", r"2\sqrt{2}"),
    (r"0.5\pi", "π/2"),
    ("3.141593", r"\pi"),
    ("2**10", "1,024"),
    ("5!", "120"),
    (r"\binom{5}{2}", "10"),
    (r"\log_2 8", "3"),
    ("(1+i)^2", "2i"),
    ("2h", "h + h"),
    ("z = 1 + 2i", "2i + 1"),
    (r"x = 1 \pm 2i", "1 - 2i, 1 + 2i"),
    ("z = 1 + 2i", "z = 2 i + 1"),
    ("x = 1,000", "1000"),
    ("y = 2x + 1", "2x - y + 1 = 0"),
    ("x > 3", "3 < x"),
    ("1 < x < 2", "(1, 2)"),
    (r"x \in [-2, 7]", "[-2,7]"),
    (r"\{1, 2, 3\}", r"\{3, 1, 2\}"),
    (r"2 \text{ and } 3", "3, 2"),
    ("x = 2 or x = 3", "2, 3"),
    (r"\pm 2", "-2, 2"),
    ("(0.5, 2, 1)", r"\left(\frac12, 2, 1\right)"),
    (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", "(0.5, 3)"),
    ("∞", r"+\infty"),
]
DIFFERENT_BY_ALGEBRA = [
    ("3.14", r"\pi"),
    ("2h", "2"),
    ("2ab", "2"),
    ("2abc", "2"),
    (r"2 \text{i}", "2"),
    ("x = 1", "y = 1"),
    ("z = 1 + 2i", "z = 3 + 4i"),
    (r"x = 1 \pm 2i", r"x = 1 \pm 3i"),
    ("x^2 + 1 = 0", "x^2 + 2 = 0"),
    ("2x + z = 1", "1"),
    ("(1, 2)", "(2, 1)"),
    ("(1, 2, 3)", "(3, 2, 1)"),
    ("[1, 2]", "(1, 2)"),
    ("(1,200)", "1200"),
    ("1, 200", "1200"),
    ("2^{-100}", "2^{-101}"),
    ("2^{-100}", "0"),
    (r"\sqrt{x^2}", "x"),
    ("R", "r"),
    (r"\begin{pmatrix} 1 \\ 2 \\ 3 \end{pmatrix}", "(3, 2, 1)"),
    ("9^{9^{9^9}}", "1"),
    (r"\frac{1}{", "1"),
]


def verdicts(a, b, kind="math"):
    return equivalent(a, b, kind), equivalent(b, a, kind)


@pytest.mark.parametrize(("pairs", "same"), [(SAME_ON_SIGHT, True), (DIFFERENT_ON_SIGHT, False)])
def test_strings_and_rationals_need_no_algebra(monkeypatch, pairs, same):
    monkeypatch.setattr(symbolic, "submit", lambda a, b: pytest.fail(f"asked for algebra on {a} and {b}"))
    assert [pair for pair in pairs if verdicts(*pair) != (same, same)] == []


@pytest.mark.parametrize(("a", "b"), SAME_BY_ALGEBRA)
def test_equal_formulas(a, b):
    assert verdicts(a, b) == (True, True)


@pytest.mark.parametrize(("a", "b"), DIFFERENT_BY_ALGEBRA)
def test_different_formulas(a, b):
    assert verdicts(a, b) == (False, False)


@pytest.mark.parametrize(
    ("kind", "a", "b", "same"),
    [
        ("choice", r"\text{(c)}", "C) Paris", True),
        ("choice", "A", "B", False),
        ("choice", "Berlin", "Bern", False),
        ("text", "“Buenos  Aires.”", r"\text{buenos aires}", True),
        ("text", "7:15 a.m.", "7:15AM", True),
        ("text", "1/2", "0.5", False),
        ("text", "!", ".", False),
    ],
)
def test_choices_and_phrases(kind, a, b, same):
    assert verdicts(a, b, kind) == (same, same)


def test_threads_each_get_their_own_verdict():
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: equivalent(rf"\sqrt{{{n * n}}}", str(n + n % 2)), range(20, 28)))
    assert found == [True, False] * 4


@settings(derandomize=True, database=None, deadline=None)
@given(st.fractions(max_denominator=10**6), st.integers(1, 9), st.sampled_from([0, 1, Fraction(1, 10**12)]))
def test_fractions_are_compared_exactly(number, factor, error):
    other = number + error
    latex = rf"\dfrac{{{other.numerator * factor}}}{{{other.denominator * factor}}}"
    assert equivalent(str(number), latex) == (error == 0)
