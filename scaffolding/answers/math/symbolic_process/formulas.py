"""Reads LaTeX into SymPy expressions, and estimates their values."""

import re
from functools import lru_cache
from typing import Any

import sympy
import sympy.physics.units  # Import it now: it needs the string parser that `disable_string_parser` takes away.
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify.grader import should_treat_as_complex
from sympy.parsing import sympy_parser

LARGEST_OPERAND = 10**5  # The largest exponent or factorial operand that is evaluated.
DIGITS = 30  # The precision of numerical estimates.
NUMERAL = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?")
PRECISE_DECIMAL = re.compile(r"-?\d*\.(\d{6,})")  # The 6 is `rationals.PRECISE_PLACES`.
# The parent has already removed units. The library's own rule for them would drop the variable from "2h".
NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")


def read_numeral(text: str, *args: object, **kwargs: object) -> Any:
    """Replaces SymPy's string parser, which would `eval` a model's text. Decimals become exact rationals."""
    if not NUMERAL.fullmatch(text):
        raise ValueError("only numerals may be converted from strings")
    return sympy.Rational(text)


def disable_string_parser() -> None:
    sympy_parser.parse_expr = read_numeral


@lru_cache(maxsize=1024)
def parse(latex: str, *, real: bool = True) -> Any:
    return latex2sympy(
        latex,
        is_real=real and not should_treat_as_complex(latex),
        normalization_config=NORMALIZATION,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def estimate(expression: Any) -> Any:
    """Evaluate a scalar expression numerically, or return None if that is not possible.

    Each variable gets a value that is derived from its name, so two formulas are evaluated at the same point.
    """
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix:
        return None
    point = {s: sympy.Rational(int.from_bytes(str(s).encode()) % 997 + 1009, 811) for s in expression.free_symbols}
    try:
        real, imaginary = expression.evalf(DIGITS, subs=point, strict=True).as_real_imag()
    except (ArithmeticError, TypeError, ValueError):  # This includes terms that cancel and leave no significant digit.
        return None
    return real + imaginary * sympy.I if all(part.is_Number and part.is_finite for part in (real, imaginary)) else None


def is_huge(expression: Any) -> bool:
    """Whether a power or a factorial in `expression` is too large to evaluate.

    Inner nodes are checked first, so the check itself never evaluates a huge one.
    """
    for node in sympy.postorder_traversal(expression):
        if isinstance(node, sympy.Pow | sympy.factorial) and abs(estimate(node.args[-1]) or 0) > LARGEST_OPERAND:
            return True
    return False


@lru_cache(maxsize=1024)
def examine(latex: str) -> tuple[Any, bool, Any]:
    """The parsed formula, whether it is huge, and its estimate."""
    expression = parse(latex)
    if is_huge(expression):
        return expression, True, None
    if any(str(symbol) == "i" for symbol in expression.free_symbols):
        # The z of z = 1 + 2i is not real.
        expression = with_imaginary_unit(parse(latex, real=False) if expression.has(sympy.Eq, sympy.Ne) else expression)
    return expression, False, estimate(expression)


def with_imaginary_unit(expression: Any) -> Any:
    """The parser treats i as a variable. Equations stay unevaluated, or SymPy would reduce many to the same "false"."""
    if isinstance(expression, sympy.Eq):
        return sympy.Eq(*map(with_imaginary_unit, expression.args), evaluate=False)
    return expression.subs({symbol: sympy.I for symbol in expression.free_symbols if str(symbol) == "i"})


def as_tuple(expression: Any) -> Any:
    """A vector as the tuple of its entries; anything else unchanged."""
    is_vector = isinstance(expression, sympy.MatrixBase) and 1 in expression.shape
    return sympy.Tuple(*expression) if is_vector else expression


def items(latex: str) -> list[str]:
    """The items of a bare list. Any other formula is its own only item, and so is a set, where repeats do not count."""
    if latex.startswith("[") and latex.endswith("]") and latex.count("[") == 1 and latex.count(",") > 1:
        latex = latex[1:-1]
    found, depth, start = [], 0, 0
    for at, character in enumerate(latex):
        depth += (character in "([{") - (character in ")]}")
        if character in ",;" and not depth:
            found.append(latex[start:at].strip())
            start = at + 1
    return [item for item in (*found, latex[start:].strip()) if item]
