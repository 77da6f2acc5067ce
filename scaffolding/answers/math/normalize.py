"""One spelling for each way of writing mathematics, so that most comparisons need no algebra."""

import re
import unicodedata
from collections.abc import Callable, Hashable
from fractions import Fraction

from scaffolding.answers import free_text, markup
from scaffolding.answers.canonical_form import Form
from scaffolding.answers.math import rationals
from scaffolding.answers.statements import LONGEST_VALUE

# Words that belong to a formula even without a backslash.
MATH_WORDS = r"sqrt|pi|sin|cos|tan|cot|sec(?=\()|csc|log|ln|exp|percent|squared|cubed|" + "|".join(rationals.SCALES)

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "±": r"\pm ", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi "}
    | {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "√": r"\sqrt"}
    | {"∅": r"\emptyset ", "∈": r"\in ", "⟨": "(", "⟩": ")"}
    | dict.fromkeys("€£¥₹₩₽¢", "")
)
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_SUBSCRIPT = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")

_SHORT_UNIT = r"[kcm]m|[km]g|m[lL]|ms|ft|in|yd|mi|lbs?|oz|hrs?|min|mph|sq|st|nd|rd|th"  # and the endings of ordinals
_SHORT_UNIT += r"|[kMG]?Hz|[kM]?Pa|[kM][JWNV]|m[AV]|[dnμ]m|dB|cc|[KMGT]B|\\Omega|Ω"
_UNIT = rf"""(?<=[\d}})]|(?<=\\p)i)
    (?: \ ?(?:{_SHORT_UNIT}) | \ [mgshCFJKLNVW] | \ (?!(?:{MATH_WORDS}|and)\b)[A-Za-z]{{3,}}+ | \ of(?=\ [a-z]{{2}})
      | \ ?[\u4e00-\u9fff]++ )
    (?: \.? (?:\ ?\^\{{?-?\d\}}?)? (?:[\ /-][A-Za-z]++)? ){{0,4}}+ $"""


def _digits(grouped: re.Match[str]) -> str:
    return re.sub("[,_]", "", grouped[0])


# Applied in order.
_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"(?<=\d)(?:\{,\}|,\\!\ ?|\\,)(?=\d{3}(?!\d))", ""),  # LaTeX's thousands separators
    (r"^-?\d{1,3}(?:_\d{3}){2,}$ | ^-?\d\d?(?:,\d\d)+,\d{3}$", _digits),  # as in Python, and in India
    (r"(?:(?<=frac\{)|(?<=\}\{))\d{1,3}(?:,\d{3})+(?=\})", _digits),
    (r"\\(?:left|right|[bB]igg?[lr]?)(?![A-Za-z])\.? | \\(?:displaystyle|!)", ""),
    (r"(?:(?<!\\)\\[,;:\ ] | \\q?quad | [~\s])+", " "),
    (r"(?<=[{(])\ |\ (?=[})])", ""),
    (r"^\ ?(?:\\approx|≈|\\pounds|\\euro|(?:USD|EUR|GBP|INR|Rs\.?)(?=\ ?\d))?\ ? | \ ?\.?\ ?$", ""),
    (r"\\langle\ ?(.*?)\ ?\\rangle", r"(\1)"),
    (r"\\varnothing | \\\{\\\}", r"\\emptyset"),
    (r"\\(?:nice|s)frac", r"\\frac"),
    (r"(?<=[\d)])\ squared$", "^2"),
    (r"(?<=[\d)])\ cubed$", "^3"),
    (r"^0(?=\d:\d\d\b)", ""),
    (r"^\{([^{}]*)\}$ | ^\(([A-Z])\)$", r"\1\2"),
    (r"\ ?(?:\^\ ?\\circ | \^\{\\circ\} | \\degree | °)(?:\ ?[CF]\b)?", ""),
    (r"\ ?(?:\\?%|per\ ?cent\b)", r"\\%"),
    (r"(?<=\\%)(?:\ [A-Za-z]++)++$", ""),
    (_UNIT, ""),
    (r"(?<![\\A-Za-z])(sqrt|pi|sin|cos|tan|log|ln)(?![A-Za-z])", r"\\\1"),
    (r"(?<![\\A-Za-z])(?:infinity|inf)\b", r"\\infty"),
    (r"\\sqrt\ ?(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
    (r"\\[dtc]?frac\ ?(?:(\d)|\{([^{}]*)\})\ ?(?:(\d)|\{([^{}]*)\})", r"\\frac{\1\2}{\3\4}"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\*\*", "^"),
    (r"([_^])\{(\d)\}(?!\d)", r"\1\2"),
    (r"^(\d+)_\{(\d+)\}$", r"\1_\2"),
    (r",?\ (?:and|or)\ (?=[^<>]*$)(?!.*\\[lg]e)", ", "),  # a list, unless it joins inequalities
]
_REWRITES = [(re.compile(pattern, re.VERBOSE), replacement) for pattern, replacement in _RULES]
# Elsewhere, as in (1,200), a comma separates items.
_GROUPED = re.compile(r"(?:[A-Za-z] ?= ?)?[+-]?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?(?:\\%| [a-z]+)?")
_SEPARATOR = re.compile(r"(?<=\d)[, ](?=\d)")
# Algebra would read a word as a product, a time as a quotient, and drop the base from a numeral.
_NOT_ALGEBRA = re.compile(r"[^\W\d_]{3}[^\d\\^+*/=<>(-]*|\d\d?:\d\d(?::\d\d)?|[\d:]+ ?(?i:[ap]\.?m)|\d\w*_\d+|\W*")
_INTEGER = re.compile(r"-?[0-9]{1,100}")
_ALREADY_NORMAL = re.compile(r"-?[0-9]+[./][0-9]+")


def normalise(answer: str) -> str:
    """`answer` as plain LaTeX, without fonts, spacing, currency, units or thousands separators."""
    if not answer.isascii():
        answer = _SUPERSCRIPT.sub(r"^{\g<0>}", _VULGAR_FRACTION.sub(r" \g<0>", answer))
        answer = _SUBSCRIPT.sub(r"_{\g<0>}", answer)
        answer = unicodedata.normalize("NFKC", answer).translate(_SYMBOLS)
    answer = markup.plain(answer)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    return _SEPARATOR.sub("", answer) if _GROUPED.fullmatch(answer) else answer


def form(answer: str) -> Form:
    if _INTEGER.fullmatch(answer):  # most answers; an int hashes and compares like the equal Fraction
        return Form(int(answer), latex=answer, rational=True)
    if len(answer) > LONGEST_VALUE:
        return Form(re.sub(r"^(-?\d++)\.0*+$", r"\1", "".join(answer.split())))
    latex = answer if _ALREADY_NORMAL.fullmatch(answer) else normalise(answer)
    numeral = latex.removesuffix(r"\%")
    if (number := rationals.value(numeral)) is not None:
        return _rational_form(numeral, number, percent=numeral != latex)
    if _NOT_ALGEBRA.fullmatch(latex):
        return free_text.form(latex or answer)
    return Form(latex.replace(" ", ""), latex=latex)


def _rational_form(numeral: str, number: Fraction, *, percent: bool) -> Form:
    exact = rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    if percent:
        return Form((number, "%"), (number, number / 100), exact + r"\cdot\frac{1}{100}", rational=True)
    aliases: tuple[Hashable, ...] = ()
    if (simple := rationals.unrounded(numeral, number)) is not None:
        aliases = (simple,)
    # A decimal is passed on as written, since its places say how closely it has to match an irrational.
    return Form(number, aliases, numeral if numeral.lstrip("-").replace(".", "").isdigit() else exact, rational=True)
