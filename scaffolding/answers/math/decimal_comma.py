"""Numbers as much of the world writes them, with a decimal comma and with points or spaces between the thousands.

`2,5` may also be a list, so the text around it decides. `1,200` and `1.200` keep their English meaning.
"""

import re

_SPACE = r"[\ \u00a0\u202f\u2009]"
_COMMA = r"(?:,|\{,\})"
# These can be nothing but one number.
_CERTAIN = rf"""[1-9]\d{{0,2}}+
    (?: (?:(?:\.|{_SPACE}|\\,)\d{{3}})++{_COMMA}\d++ | (?:\.\d{{3}}){{2,}}+
      | \.\d{{3}}(?={_SPACE}?(?:€|Euro\b|Dollar\b))
      | (?:{_SPACE}\d{{3}})++(?:(?<=000)|(?={_SPACE}?(?:€|[Ee]uro))) | (?:[\u00a0\u202f\u2009]\d{{3}})++(?!\.\d) )"""
_AMBIGUOUS = r"(?:0,\d++|\d++,(?:\d{4,}+|\d\d?+))"
_END = r"(?!\d|[.,]\d)"

# A number in prose. One before a closing bracket is taken for the end of a pair.
IN_PROSE = rf"(?<![\d,.])(?:{_CERTAIN}|{_AMBIGUOUS}(?![])}}])){_END}"

_AMBIGUOUS_NUMBER = re.compile(rf"[+-]?{_AMBIGUOUS}")
_OPENING = re.compile(
    rf"""(?P<lead> (?:\$|\\\()? (?:[A-Za-z]\ ?=\ ?)? [-−]? (?P<currency>(?:[€£]|R?\\\$|R\$)\ ?)? )
    (?P<number> {_CERTAIN} | {_AMBIGUOUS}
        (?(currency) | (?= (?:\\[,;\ ]|{_SPACE}|~|\$|\\\)|\\(?:text|mathrm)\{{)*+
            (?!(?:and|or|because|since|which|respectively|pi|sqrt)\b) (?:\\?%|[€£°]|[^\W\d_]{{2}}|(?<!\d)[mglsh]\b) ))
    ){_END}""",
    re.VERBOSE,
)
# Arithmetic on numbers alone, such as "3 * 2,50 = 7,50", holds no list.
_CALCULATION = re.compile(r"[\d,. ]++(?:(?:[-+*/×·÷:]|\\times|\\cdot)[\d,. ]++)++=[\d,. -]++")
_NUMBERS = re.compile(IN_PROSE, re.VERBOSE)
# LaTeX's braces remove the space after a comma, so they never separate the items of a list.
_BRACED = re.compile(r"(?:(?<![\d.])0\{,\}|(?<=\d)\{,\}(?!\d{3}(?!\d)|\d\d\{,\}))(?=\d)")


def with_point(number: str) -> str:
    """A match of `IN_PROSE`, with a decimal point and nothing between its thousands."""
    return re.sub(r"\\,|[^\d,]", "", number).replace(",", ".")


def rewrite(answer: str) -> str:
    """Give a decimal point to the number that opens `answer`, if its form, currency or unit shows that it is one."""
    if calculation := _CALCULATION.match(answer):
        return _NUMBERS.sub(lambda number: with_point(number[0]), calculation[0]) + answer[calculation.end() :]
    if opening := _OPENING.match(answer):
        answer = opening["lead"] + with_point(opening["number"]) + answer[opening.end() :]
    return _BRACED.sub(lambda comma: comma[0].replace("{,}", "."), answer) if "{,}" in answer else answer


def as_decimal(answer: str) -> str | None:
    """`2.5` for `2,5`, and None for an answer that is not two runs of digits with only a comma between them."""
    return answer.replace(",", ".") if _AMBIGUOUS_NUMBER.fullmatch(answer) else None
