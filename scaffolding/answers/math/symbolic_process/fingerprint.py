"""Fingerprints, which rule out nearly all unequal pairs of formulas at the cost of one evaluation for each formula.

A formula has some labels and seeks some. Two can be equal only if one seeks a label of the other. A single hash would
not do, since equality is not transitive: `x = 5` and `y = 5` both seek the label of `5`, and not each other's.

A label that is shared by chance costs one exact comparison, whereas a missing one separates equal answers. So each way
in which `equality.equal` can find two formulas equal has its label here.
"""

import hashlib
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations, product
from typing import Any

import sympy
from math_verify.grader import (
    get_pct_val,
    is_assignment_relation,
    is_relation,
    take_first_relation,
    take_last_relation,
    unwrap_fcs,
)
from sympy.core.relational import Relational

from .cpu_limit import TooHard
from .evaluation import Unknown, rounded, value
from .formulas import PRECISE_DECIMAL, as_tuple, examine
from .number_sets import SET_NOTATION, number_set

# A condition whose solutions are not known seeks one of these labels, and so is compared with all that have it.
ANY_SET, ANY_SET_NOTATION = "set", "set notation"
MOST_LABELS = 1024
MOST_ROOTS = 6  # whose subsets each get a label
DECIMAL_CELLS = 10**6  # to the unit. A precise decimal is less than one cell away from the number that it stands for.


def fingerprint(latex: str) -> tuple[list[str], list[str]]:
    """The formula's labels, and those that it seeks. It raises an exception if they cannot be found."""
    labels: set[str] = set()
    sought: set[str] = set()
    if SET_NOTATION.search(latex) and (described := number_set(latex)):
        sought |= keys(described[0])
        labels |= sought | {ANY_SET, ANY_SET_NOTATION}
        try:
            examine(latex)
        except Exception:  # The parser raises a bare Exception for anything that it cannot read.
            return sorted(labels), sorted(sought)
    expression, huge, estimate = examine(latex)
    if huge:  # It equals only what is parsed to the same tree.
        return [tree := digest(sympy.srepr(expression))], [tree]

    expression = as_tuple(expression.doit() if isinstance(expression, sympy.MatrixExpr) else expression)
    if is_relation(expression):
        labels |= (own := relation_keys(expression))
        sought |= own
        if is_assignment_relation(expression):
            sought |= keys(assigned := take_last_relation(expression).rhs)
            if isinstance(assigned, sympy.Set):  # An inequality may equal it, as it may the set itself.
                labels |= keys(assigned) | {ANY_SET}
    elif isinstance(expression, sympy.Tuple | sympy.Interval):
        # A bare list in any order may equal it, but another tuple must have the same order.
        in_order = joined(expression.args[: 2 if isinstance(expression, sympy.Interval) else None], ordered=True)
        labels |= keys(expression) | in_order
        sought |= in_order
    else:
        labels |= (own := keys(expression))
        sought |= own
    if isinstance(expression, sympy.Set):
        labels.add(ANY_SET)
    if estimate is not None and not expression.free_symbols and abs(real := value(expression)[0]) < 10**50:
        cell = int(real * DECIMAL_CELLS)
        labels.add(f"near {cell}")
        if PRECISE_DECIMAL.fullmatch(latex):
            sought |= {f"near {cell + step}" for step in range(-2, 3)}
    return sorted(labels), sorted(sought | solution_keys(latex, expression))


def keys(expression: Any) -> set[str]:
    """Keys such that two equal expressions always share one. They ignore the order of a tuple."""
    expression = as_tuple(expression.doit() if isinstance(expression, sympy.MatrixExpr) else expression)
    if isinstance(expression, sympy.MatrixBase):
        return joined(expression.flat(), ordered=True)
    if is_assignment_relation(expression):
        return relation_keys(expression) | keys(take_last_relation(expression).rhs)
    if is_relation(expression):
        return relation_keys(expression)
    if isinstance(expression, sympy.Tuple):
        return joined(expression)
    if isinstance(expression, sympy.Set):
        return joined(landmarks(expression))
    if isinstance(expression, sympy.Expr):
        return {rounded(each) for each in {expression, get_pct_val(expression, expression)}}  # 5% also equals 5.
    raise Unknown


def joined(parts: Iterable[Any], *, ordered: bool = False) -> set[str]:
    """The keys of a collection: one for each choice among the keys of its parts. {5} has the key of 5."""
    choices = [keys(part) for part in parts]
    if math.prod(map(len, choices)) > MOST_LABELS:
        raise Unknown
    if ordered:
        return {digest(choice) for choice in product(*choices)}
    distinct = [sorted(set(choice)) for choice in product(*choices)]
    return {each[0] if len(each) == 1 else digest(each) for each in distinct}


def landmarks(numbers: Any) -> list[Any]:
    """The listed members of a set, and the ends of its intervals."""
    if not isinstance(numbers, sympy.Interval | sympy.FiniteSet):
        numbers = numbers.doit()
    found = []
    for piece in numbers.args if isinstance(numbers, sympy.Union) else [numbers]:
        if isinstance(piece, sympy.Interval):
            found += [piece.start, piece.end]
        elif isinstance(piece, sympy.FiniteSet) or (isinstance(piece, sympy.Range) and piece.size < 1000):
            found += piece
        elif isinstance(piece, sympy.Range) or piece in (sympy.Integers, sympy.Naturals, sympy.Rationals):
            found += [piece.inf, piece.sup]
        elif piece is not sympy.EmptySet:
            raise Unknown
    return found


def relation_keys(relation: Any) -> set[str]:
    """Math-Verify compares the differences of the two sides, and then the solutions of equations."""
    if isinstance(relation, sympy.And):
        if not is_assignment_relation(relation):
            return joined(relation.args)
        relation = sympy.Eq(take_first_relation(relation).lhs, take_last_relation(relation).rhs, evaluate=False)
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in relation.args):
        return {digest("=", key) for key in joined(relation.args)}  # Such as x \in [0, 1].
    if not isinstance(relation, sympy.Eq | sympy.Ne):
        return {digest(relation.rel_op.replace(">", "<"), rounded(relation.gts - relation.lts))}
    difference = relation.lhs - relation.rhs
    found = {digest(relation.rel_op, rounded(difference, signed=False))}
    if isinstance(relation, sympy.Eq) and len(relation.free_symbols) > 1:  # With one variable it never solves.
        # What cannot be solved here, or not in time, cannot be solved four times over in the exact comparison.
        with suppress(TooHard, NotImplementedError):
            found |= root_keys(difference.doit())
    return found


def root_keys(difference: Any) -> set[str]:
    """For each variable that `difference = 0` may be solved for, the value of the monic polynomial with those roots.

    This is the same for every rearrangement of the equation, and usually needs no solving.
    """
    numerator = sympy.fraction(sympy.cancel(difference))[0]
    polynomials = {symbol: numerator.as_poly(symbol) for symbol in numerator.free_symbols}
    found = set()
    for symbol, polynomial in polynomials.items():
        if polynomial is not None:
            simple = polynomial.sqf_part() if polynomial.degree() > 1 else polynomial
            found.add(digest(str(symbol), rounded(simple.as_expr() / simple.LC())))
    degrees = [None if each is None else each.degree() for each in polynomials.values()]
    if 1 in degrees or None not in degrees:  # SymPy solves for a linear variable if there is one.
        return found
    for symbol in sympy.ordered(polynomials):  # Otherwise it takes the first that it can solve for.
        with suppress(NotImplementedError):
            # Checking the roots is slow, so any of them may be false.
            if roots := sympy.solve(difference, symbol, check=False, simplify=False):
                sizes = range(1, len(roots) + 1) if len(roots) <= MOST_ROOTS else [len(roots)]
                subsets = (subset for size in sizes for subset in combinations(roots, size))
                products = (sympy.Mul(*(symbol - root for root in subset)) for subset in subsets)
                return found | {digest(str(symbol), rounded(each)) for each in products}
    return found


def solution_keys(latex: str, expression: Any) -> set[str]:
    """What a condition on one variable seeks, since it equals the set of its solutions."""
    relations = expression.atoms(Relational) if isinstance(expression, sympy.Basic) else ()
    if not relations or len(unwrap_fcs(expression).free_symbols) > 1:
        return set()
    if all(isinstance(each, sympy.Eq) for each in relations):
        # Only our own set notation is compared with an equation's solutions. It is too rare to solve every equation.
        explicit = all(each.lhs.is_Symbol and not each.rhs.free_symbols for each in relations)
        return set() if explicit else {ANY_SET_NOTATION}
    try:
        if is_relation(expression):
            return keys(solved(unwrap_fcs(expression).doit()))
        return keys(described[0]) if (described := number_set(latex)) else set()
    except (TooHard, Exception):
        return {ANY_SET}


def solved(condition: Any) -> Any:
    """`condition.as_set()`, with a shortcut for polynomial inequalities that is many times faster."""
    if isinstance(condition, sympy.And):
        return sympy.Intersection(*map(solved, condition.args))
    if isinstance(condition, Relational) and len(condition.free_symbols) == 1:
        polynomial = (condition.lhs - condition.rhs).as_poly(*condition.free_symbols)
        if polynomial is not None and (polynomial.domain.is_ZZ or polynomial.domain.is_QQ):
            return sympy.Union(*sympy.solve_poly_inequality(polynomial, condition.rel_op))
    return condition.as_set()


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
