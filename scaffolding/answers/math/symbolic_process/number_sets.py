"""Reads the ways to write a set of numbers that Math-Verify does not: set-builder notation, "or", "and" and "not"."""

import re
from functools import lru_cache
from typing import Any

import sympy

from .formulas import examine, items

SET_NOTATION = re.compile(
    r"\\(?:mid|neq?|setminus|backslash|lor|land|vee|wedge)(?![a-z])| (?:or|and) |!=|\\mathbb"
    r"|^(?:\\\{)?[a-z](?: ?\\in.*)? ?[|:]"
)
SET_BUILDER = re.compile(
    r"(?:\\\{)? ?(?P<variable>[a-z]) ?(?:\\in(?P<domain>.+?))?(?:\\mid|\\vert|\\colon|[|:])(?P<condition>.+?)(?:\\\})?"
)
VARIABLE = re.compile(r"(?<![\\A-Za-z])[a-df-z](?![A-Za-z])")
GREEK = re.compile(r"\\(?:theta|alpha|lambda)(?![a-z])")  # A bound variable's name does not matter.
MEMBER = re.compile(r"(?P<variable>[a-z]) ?\\in(?![a-z])")
OR = re.compile(r" or |\\lor|\\vee")
AND = re.compile(r" and |\\land|\\wedge")
WITHOUT = re.compile(r"\\setminus|\\backslash|- ?(?=\\\{)")
NUMBER_SETS = {r"\mathbb{R}": sympy.Interval(-sympy.oo, sympy.oo), r"\mathbb{Z}": sympy.Integers}
NUMBER_SETS["R"] = NUMBER_SETS[r"\mathbb{R}"]


def solutions(condition: str, variable: str) -> Any:
    """The real values of `variable` that satisfy inequalities joined by "and" and "or"."""
    if len(parts := OR.split(condition)) > 1:
        return sympy.Union(*(solutions(part, variable) for part in parts))
    if len(parts := AND.split(condition)) > 1:
        return sympy.Intersection(*(solutions(part, variable) for part in parts))
    if len(parts := items(condition)) > 1:
        # The parent writes a comma for the "or" before an equation. Between other conditions it means "and".
        join = sympy.Union if any(re.match(rf"{variable} ?=", part) for part in parts) else sympy.Intersection
        return join(*(solutions(part, variable) for part in parts))
    if (member := MEMBER.match(condition := condition.strip())) and member["variable"] == variable:
        return named_set(condition[member.end() :])
    relation, huge, _ = examine(condition)
    if huge or {str(symbol) for symbol in relation.free_symbols} != {variable}:
        raise ValueError("not a condition on the variable alone")
    links = relation.args if isinstance(relation, sympy.And) else [relation]
    return sympy.Intersection(*(link.doit().as_set() for link in links))


def named_set(latex: str) -> Any:
    """The set that intervals, listed numbers and the symbols for sets of numbers make."""
    if (latex := latex.strip()) in NUMBER_SETS:
        return NUMBER_SETS[latex]
    if len(parts := WITHOUT.split(latex)) == 2:
        return named_set(parts[0]) - named_set(parts[1])
    found, huge, _ = examine(latex)
    if huge or not isinstance(found, sympy.Set) or found.free_symbols:
        raise ValueError("not a set of numbers")
    return sympy.FiniteSet(*found.doit().args) if isinstance(found, sympy.FiniteSet) else found.doit()


@lru_cache(maxsize=1024)
def number_set(latex: str) -> tuple[Any, str | None] | None:
    """The set of numbers that `latex` describes, and its variable unless it is bound. None if it is no such set."""
    try:
        if builder := SET_BUILDER.fullmatch(GREEK.sub("w", latex) if GREEK.match(latex, 2) else latex):
            domain = named_set(builder["domain"] or r"\mathbb{R}")
            return domain & solutions(builder["condition"], builder["variable"]), None
        if variable := VARIABLE.search(re.sub(r"\\mathbb ?\{.\}", "", latex)):
            return solutions(latex, variable[0]), variable[0]
        return named_set(latex), None
    except Exception:  # The parser raises a bare Exception for anything that it cannot read.
        return None


def same_set(first: Any, second: Any) -> bool:
    first, second = (
        sympy.FiniteSet(*s) if isinstance(s, sympy.Range) and s.size < 1000 else s for s in (first, second)
    )
    return bool(first == second or first.symmetric_difference(second) == sympy.EmptySet)
