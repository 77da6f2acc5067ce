"""The script that `symbolic.py` runs. It is never imported, and imports nothing of ours.

Each line is JSON. It greets with `true`, or with the reason it cannot work. Then `[formula]` asks whether a formula
can be read and `[a, b]` whether two are equal; the reply is a boolean. It exits when its input closes.
"""

import faulthandler
import json
import re
import signal
import sys
from functools import lru_cache
from typing import Any

try:
    import sympy
    import sympy.physics.units  # `simplify` imports it on first use, and it needs the string parser that we remove
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify import verify
    from math_verify.grader import should_treat_as_complex
    from sympy.parsing import sympy_parser
except ImportError as error:
    print(json.dumps(str(error)))
    sys.exit(1)

CPU_SECONDS = 1.0  # a request; processor time, so that a busy machine reaches the same verdicts as an idle one
LARGEST_OPERAND = 10**5  # of an exponent or a factorial that is worth evaluating
DIGITS = 30
NUMERAL = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?")
PRECISE_DECIMAL = re.compile(r"-?\d*\.(\d{6,})")  # as in rationals.PRECISE_PLACES
LISTED_SET = re.compile(r"\\\{(?!.*(?:[|:]|\\mid|\\cup)).*\\\}")
# Units are gone by now, and the library's own rule would take the variable from "2h".
NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")


def read_numeral(text: str, *args: object, **kwargs: object) -> Any:
    """Stands in for SymPy's string parser, which ends in `eval`. Decimals come out exact, so none is rounded away."""
    if not NUMERAL.fullmatch(text):
        raise ValueError("only numerals may be converted from strings")
    return sympy.Rational(text)


@lru_cache(maxsize=1024)
def parse(latex: str) -> Any:
    return latex2sympy(
        latex,
        is_real=not should_treat_as_complex(latex),
        normalization_config=NORMALISATION,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def estimate(expression: Any) -> Any:
    """The value of a scalar expression, each variable being set to a number made from its name; otherwise None."""
    if not isinstance(expression, sympy.Expr) or expression.is_Matrix:
        return None
    point = {s: sympy.Rational(int.from_bytes(str(s).encode()) % 997 + 1009, 811) for s in expression.free_symbols}
    try:
        real, imaginary = expression.evalf(DIGITS, subs=point, strict=True).as_real_imag()
    except (ArithmeticError, TypeError, ValueError):  # also when terms cancel, leaving no significant digit
        return None
    return real + imaginary * sympy.I if all(part.is_Number and part.is_finite for part in (real, imaginary)) else None


def is_huge(expression: Any) -> bool:
    """Whether it holds a power or a factorial too large to evaluate. Inner ones come first, so the check is safe."""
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
    # The parser leaves i a variable.
    expression = expression.subs({s: sympy.I for s in expression.free_symbols if str(s) == "i"})
    return expression, False, estimate(expression)


def as_tuple(expression: Any) -> Any:
    """A vector as the tuple of its entries; anything else unchanged."""
    is_vector = isinstance(expression, sympy.MatrixBase) and 1 in expression.shape
    return sympy.Tuple(*expression) if is_vector else expression


def equal(a: str, b: str) -> bool:
    (first, first_huge, x), (second, second_huge, y) = examine(a), examine(b)
    if first_huge or second_huge:
        return bool(first == second)
    if x is not None and y is not None:
        if decimal := PRECISE_DECIMAL.fullmatch(a) or PRECISE_DECIMAL.fullmatch(b):
            constant = not (first.free_symbols or second.free_symbols)
            return constant and bool(abs(x - y) < min(sympy.Rational(1, 10 ** len(decimal[1])), abs(x) / 10**5))
        # Most pairs differ, and this says so far sooner than simplification. Being relative, it also tells apart
        # tiny values, which Math-Verify rounds to zero.
        if abs(x - y) > (abs(x) + abs(y)) / 10 ** (DIGITS - 5):
            return False
    for latex, other in [(a, second), (b, first)]:  # Math-Verify would take the set {1, 2} for the pair (1, 2)
        if LISTED_SET.fullmatch(latex) and isinstance(other, sympy.Interval | sympy.Tuple):
            return False
    if isinstance(first, sympy.MatrixBase) != isinstance(second, sympy.MatrixBase):
        first, second = as_tuple(first), as_tuple(second)
    # Math-Verify is more lenient with its second argument; neither of ours is the reference.
    return all(
        verify(gold, target, allow_set_relation_comp=True, timeout_seconds=None)
        for gold, target in [(first, second), (second, first)]
    )


def reply(formulas: list[str]) -> bool:
    try:
        return equal(*formulas) if len(formulas) == 2 else bool(examine(*formulas))
    except Exception:  # the parser raises a bare Exception for whatever it cannot read
        return False


def die_after(seconds: float) -> None:
    """Set the time limit, or lift it with 0. It needs neither the interpreter, which may be stuck, nor the parent."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF's default action ends the process
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # a library's stray print must not pass for a reply
    sympy_parser.parse_expr = read_numeral
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        die_after(CPU_SECONDS)
        verdict = reply(json.loads(line))
        die_after(0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
