"""The exact comparison of two formulas: Math-Verify's, with our corrections around it."""

import re
from typing import Any

import sympy
from math_verify import verify

from .formulas import DIGITS, PRECISE_DECIMAL, as_tuple, examine, items
from .number_sets import SET_NOTATION, number_set, same_set

LISTED_SET = re.compile(r"\\\{(?!.*(?:[|:]|\\mid|\\cup)).*\\\}")


def equal(a: str, b: str) -> bool:
    if (SET_NOTATION.search(a) or SET_NOTATION.search(b)) and (x := number_set(a)) and (y := number_set(b)):
        return (x[1] == y[1] or None in (x[1], y[1])) and same_set(x[0], y[0])
    return same_formula(a, b) and same_repeats(a, b)


def same_formula(a: str, b: str) -> bool:
    (first, first_huge, x), (second, second_huge, y) = examine(a), examine(b)
    if first_huge or second_huge:
        return bool(first == second)
    if x is not None and y is not None:
        if decimal := PRECISE_DECIMAL.fullmatch(a) or PRECISE_DECIMAL.fullmatch(b):
            constant = not (first.free_symbols or second.free_symbols)
            return constant and bool(abs(x - y) < min(sympy.Rational(1, 10 ** len(decimal[1])), abs(x) / 10**5))
        # Most pairs differ, and the estimates show that far faster than simplification does. The tolerance is relative,
        # so it also separates tiny values that Math-Verify would round to zero.
        if abs(x - y) > (abs(x) + abs(y)) / 10 ** (DIGITS - 5):
            return False
    for latex, other in [(a, second), (b, first)]:  # Math-Verify would equate the set {1, 2} with the pair (1, 2).
        if LISTED_SET.fullmatch(latex) and isinstance(other, sympy.Interval | sympy.Tuple):
            return False
    if isinstance(first, sympy.MatrixBase) != isinstance(second, sympy.MatrixBase):
        first, second = as_tuple(first), as_tuple(second)
    # Math-Verify is more lenient with its second argument. Neither answer is the gold one, so both orders must agree.
    return all(
        verify(gold, target, allow_set_relation_comp=True, timeout_seconds=None)
        for gold, target in [(first, second), (second, first)]
    )


def repeats(latex: str) -> list[tuple[str, int]]:
    """The items that a list holds more than once, with their counts."""
    if len(listed := items(latex)) < 2:
        return []
    listed = [signed for item in listed for signed in {item.replace(r"\pm", sign) for sign in "+-"}]
    by_value: dict[Any, list[str]] = {}
    for item in listed:
        expression, _, value = examine(item)
        by_value.setdefault(str(expression if value is None else value.evalf(DIGITS - 5)), []).append(item)
    return [(same[0], len(same)) for same in by_value.values() if len(same) > 1]


def same_repeats(a: str, b: str) -> bool:
    """Math-Verify reads a list as a set, but a double root or a repeated eigenvalue is part of the answer."""
    ours, theirs = repeats(a), repeats(b)
    return len(ours) == len(theirs) and all(
        any(count == times and same_formula(item, other) for other, times in theirs) for item, count in ours
    )
