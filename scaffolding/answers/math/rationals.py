"""Exact values of numerals: integers, decimals, fractions, mixed numbers and scientific notation."""

import re
from fractions import Fraction

SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A decimal with at least this many places is taken to be a rounded exact value, rather than a rough estimate.
PRECISE_PLACES = 6
_LARGEST_DENOMINATOR = 1000
_FLOAT_ERROR = Fraction(1, 10**15)  # The relative error of a float.

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_WORDS = {word: number for number, word in enumerate(f"{_ONES} seventeen eighteen nineteen".split())}
_WORDS |= {
    f"{tens} {ones}".removesuffix(" zero"): 10 * count + _WORDS[ones]
    for count, tens in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
    for ones in _ONES.split()[:10]
}

_REPEATING = re.compile(r"([+-]?)(\d*+)\.(\d*+) ?\\(?:overline|bar) ?(?:\{(\d++)\}|(\d))", re.ASCII)
_DECIMAL = r"(?:\d++(?:\.\d*+)?|\.\d++)"
_NUMERAL = re.compile(
    rf"""(?P<sign>[+-]?)\ ?
    (?: (?P<decimal>{_DECIMAL})
        (?: [eE](?P<e>[+-]?\d{{1,3}}) | \ ?(?:\\times|\\cdot|[x*])\ ?10\^\{{?(?P<power>[+-]?\d{{1,3}})\}}? )?
      | (?: (?P<whole>\d++)(?:\ |(?=\\)) )?
        (?: \\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}}
          | (?P<left>{_DECIMAL})\ ?/\ ?(?P<right>-?{_DECIMAL}) )
    )
    (?:\ (?P<scale>{"|".join(SCALES)}))?""",
    re.VERBOSE | re.ASCII,
)
_PRECISE = re.compile(rf"[+-]?\d*\.(\d{{{PRECISE_PLACES},}})")


def parse(text: str) -> Fraction | None:
    """The exact value of a normalized numeral, or None if `text` is not one or divides by zero."""
    if repeating := _REPEATING.fullmatch(text):
        sign, whole, fixed, period = repeating[1], repeating[2], repeating[3], repeating[4] or repeating[5]
        number = Fraction(int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1), 10 ** len(fixed))
        return -number if sign == "-" else number
    numeral = _NUMERAL.fullmatch(text)
    if not numeral:
        return None
    if numeral["decimal"]:
        number = Fraction(f"{numeral['decimal']}e{numeral['e'] or numeral['power'] or 0}")
    elif bottom := Fraction(numeral["bottom"] or numeral["right"]):
        number = int(numeral["whole"] or 0) + Fraction(numeral["top"] or numeral["left"]) / bottom
    else:
        return None
    if numeral["scale"]:
        number *= SCALES[numeral["scale"]]
    return -number if numeral["sign"] == "-" else number


def from_words(text: str) -> int | None:
    """The value of a number in English words, such as "forty-two" or "three million". The count must be below 100."""
    words = text.lower().replace("-", " ")
    count, _, scale = words.rpartition(" ")
    return _WORDS[count] * SCALES[scale] if count in _WORDS and scale in SCALES else _WORDS.get(words)


def simple_fraction(text: str, number: Fraction) -> Fraction | None:
    """The simple fraction that a long decimal approximates: 1/3 for 0.333333, and 3/10 for 0.30000000000000004."""
    if not (precise := _PRECISE.fullmatch(text)):
        return None
    simple = number.limit_denominator(_LARGEST_DENOMINATOR)
    tolerance = max(Fraction(1, 10 ** len(precise[1])), abs(number) * _FLOAT_ERROR)
    return simple if abs(simple - number) < tolerance else None
