"""The child process that `symbolic.py` runs as a script. It is never imported, and imports nothing of ours.

The protocol is one JSON value a line. The child first prints `true`, or the reason why it cannot work. After that, the
request `[formula]` asks whether a formula can be parsed, and `[a, b]` whether two are equal. Each reply is a boolean.
The child exits when its stdin closes.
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
    import sympy.physics.units  # Import it now: it needs the string parser that `main` disables.
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify import verify
    from math_verify.grader import should_treat_as_complex
    from sympy.parsing import sympy_parser
except ImportError as error:
    print(json.dumps(str(error)))
    sys.exit(1)

# The limit for each request. It counts CPU time, so that a busy machine reaches the same verdicts as an idle one.
CPU_SECONDS = 1.0
LARGEST_OPERAND = 10**5  # The largest exponent or factorial operand that is evaluated.
DIGITS = 30  # The precision of numerical estimates.
NUMERAL = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?")
PRECISE_DECIMAL = re.compile(r"-?\d*\.(\d{6,})")  # The 6 is `rationals.PRECISE_PLACES`.
LISTED_SET = re.compile(r"\\\{(?!.*(?:[|:]|\\mid|\\cup)).*\\\}")
# The ways to write a set of numbers that Math-Verify does not read.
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
# The parent has already removed units. The library's own rule for them would drop the variable from "2h".
NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")


def read_numeral(text: str, *args: object, **kwargs: object) -> Any:
    """Replaces SymPy's string parser, which would `eval` a model's text. Decimals become exact rationals."""
    if not NUMERAL.fullmatch(text):
        raise ValueError("only numerals may be converted from strings")
    return sympy.Rational(text)


@lru_cache(maxsize=1024)
def parse(latex: str) -> Any:
    return latex2sympy(
        latex,
        is_real=not should_treat_as_complex(latex),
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
    # The parser treats i as a variable, and we want the imaginary unit.
    expression = expression.subs({s: sympy.I for s in expression.free_symbols if str(s) == "i"})
    return expression, False, estimate(expression)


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


def reply(formulas: list[str]) -> bool:
    try:
        if len(formulas) == 2:
            return equal(*formulas)
        return bool((SET_NOTATION.search(formulas[0]) and number_set(formulas[0])) or examine(formulas[0]))
    except Exception:  # The parser raises a bare Exception for anything that it cannot read.
        return False


def set_cpu_limit(seconds: float) -> None:
    """End this process after `seconds`, or lift the limit with 0. It works even if the interpreter is stuck."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)  # SIGPROF's default action ends the process.
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's stray print must not be taken for a reply.
    sympy_parser.parse_expr = read_numeral
    print("true", file=replies, flush=True)
    for line in sys.stdin:
        set_cpu_limit(CPU_SECONDS)
        verdict = reply(json.loads(line))
        set_cpu_limit(0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
