"""Numerical values of expressions at one fixed point, rounded so that equal expressions give the same text."""

import hashlib
from functools import lru_cache
from typing import Any

import sympy
from sympy.core.function import AppliedUndef

from .formulas import DIGITS

KEPT_DIGITS = 11
PERCENT = sympy.UnevaluatedExpr(sympy.Rational(1, 100))  # how the parser reads the sign
_AGREEMENT = sympy.Float("1e-15")  # relative
_NOISE = sympy.Float("1e-20")  # what terms that cancel may leave at `DIGITS` digits
_UNDERFLOW = sympy.Float("1e-100")  # SymPy stops raising its precision about here.


class Unknown(Exception):
    """The expression has no value that can be trusted."""


@lru_cache(maxsize=1024)
def coordinate(name: str) -> Any:
    """A number between 1 and 2. It is a hash, so that no simple relation holds between the values of two variables."""
    return 1 + sympy.Rational(int.from_bytes(hashlib.blake2b(name.encode(), digest_size=5).digest()), 1 << 40)


def value(expression: Any) -> tuple[Any, Any]:
    """The real and the imaginary part at the fixed point."""
    expression = expression.xreplace({PERCENT: PERCENT.args[0]})
    try:
        return _evaluate(expression)
    except (Unknown, ArithmeticError, TypeError, ValueError):  # It may hold a derivative, a limit or a division by 0.
        return _evaluate(expression.doit())


def rounded(expression: Any, *, signed: bool = True) -> str:
    """The value as text. Without `signed`, an expression and its negative give the same."""
    parts = value(expression)
    if not signed and (parts[0] or parts[1]).is_negative:
        parts = -parts[0], -parts[1]
    # The factor moves round numbers, which answers often are, away from the points where rounding changes direction.
    return " ".join(str((part * coordinate("factor")).evalf(KEPT_DIGITS)) for part in parts)


def _evaluate(expression: Any) -> tuple[Any, Any]:
    if expression in (sympy.zoo, sympy.nan):
        return sympy.oo, sympy.oo
    if expression.has(AppliedUndef):
        expression = expression.replace(lambda node: isinstance(node, AppliedUndef), _some_function)
    point = {symbol: coordinate(str(symbol)) for symbol in expression.free_symbols}
    rough, fine = (expression.evalf(digits, subs=point).as_real_imag() for digits in (DIGITS, 2 * DIGITS))
    return _settled(rough[0], fine[0]), _settled(rough[1], fine[1])


def _some_function(call: Any) -> Any:
    """A stand-in for an unknown function such as f(x). What holds for every function holds for this one."""
    name = call.func.__name__
    return sympy.sqrt(coordinate(name) + sum(coordinate(f"{name} {at}") * arg for at, arg in enumerate(call.args)))


def _settled(rough: Any, fine: Any) -> Any:
    """One number from its estimates at two precisions. Rounding errors shrink with the precision; a value stays."""
    if not (rough.is_Number and fine.is_Number) or sympy.nan in (rough, fine):
        raise Unknown
    if abs(fine) < _UNDERFLOW:
        return sympy.S.Zero
    if rough == fine or (fine.is_finite and abs(rough - fine) < abs(fine) * _AGREEMENT):
        return fine
    if abs(fine) < _NOISE:
        return sympy.S.Zero
    raise Unknown
