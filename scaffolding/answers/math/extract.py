"""The "math" kind: telling a number or a formula from the prose around it."""

import re

from scaffolding.answers import markup
from scaffolding.answers.math import normalize, rationals
from scaffolding.answers.statements import LONGEST_VALUE, Statement, breaks_off, has_marker, without_marker

_PLAIN_NUMBER = re.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+)")
_HEDGE = re.compile(r"(?i:(?:approximately|about|around|exactly|equal to|therefore|thus|≈|USD|EUR|Rs\.?),? )*")
_NEGATIVE = re.compile(r"^(?i:negative|minus) (?=\$?\d)")

# Braces are tracked so that the words of \text{...} stay in their formula.
_TOKEN = re.compile(
    rf"""(?P<open>\{{) | (?P<close>\}}) | \\[A-Za-z]++ | \\.
  | (?:{normalize.MATH_WORDS}|[ap]\.?m\b\.?|[AP]\.?M\b\.?)(?![A-Za-z])
  | (?:and|or)(?=\ (?:-?\d|\\|\(|[a-z]\ ?[=<>]))
  | (?<=[\d}}])[a-z]{{2,3}}\b | [a-z]{{2}}(?=\^|\ ?[-+=]\ ?\w\b)        # products of variables
  | (?P<prose> [A-Za-z]{{2,}}+ | \b[aAI]\ (?!and\b|or\b)[a-z]{{2}}
      | [\u2600-\u27bf\U0001f300-\U0001faff\u3000-\u9fff，—]                       # emoji and Chinese
      | ;\ | (?<=\d)\ \((?![a-z]\ ?[-+^]) )                                        # an aside, but not a factor
    """,
    re.VERBOSE,
)
_SPAN = re.compile(r"\$\$[^$]++\$\$|\$(?:\\.|[^$\\\n])++\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]", re.DOTALL)
_EQUALS = re.compile(r"(?<![<>!])=|\\approx|≈")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])(?!(?<=\d x) \d)")
_WORKING = re.compile(r"(?:(?!because|since)[^,;(=])*[-+*/×÷][^,;(=]*=[^,;(]*")
_NUMERIC_ASIDE = re.compile(r"([^\s=]*\d)(?:, \d+|,? and .*=.*)")
_CLOSING_WORDS = re.compile(r"(?:because|since|which) |(?!and |or )[A-Za-z]++(?:,| [A-Za-z ]*+(?:,|$))")
_LONE_WORD = re.compile(r"[A-Za-z]{2,20}")
_UNFINISHED = re.compile(r"(?:[-+/=^({×÷]|\s\*|\\times|\\cdot)$")

_LAST_DIGIT = re.compile(r".*[0-9]", re.DOTALL)
_NUMBER = re.compile(
    rf"""(?P<label> (?i:step)\ \d+ | ^[\ \#*]{{0,8}}\d\d?[.)](?=\**\ \S) | [\^_]\{{?-?\d+ )
  | (?:(?<![\w)}}])[-−](?:\\?\$)?)?
    (?: \d{{0,9}}+\\[dt]?frac\{{\d++\}}\{{\d++\}}
      | (?<![A-Za-z\d]) (?: \d\d?:\d\d\b | (?:\d++\ )?\d++/\d++
          | (?:\d{{1,3}}(?:(?:,|\{{,\}})\d{{3}})++(?!\d)|\d++)(?:\.\d++)?(?:[e^]-?\d++)? | (?<!\.)\.\d++ )
    )
    (?:\\?%|\ (?:{"|".join(rationals.SCALES)})\b)?""",
    re.VERBOSE | re.MULTILINE,
)
_REACH = 200  # characters searched on each side of a digit for the rest of its number or formula
_LINES_SEARCHED = 16


def from_box(content: str) -> str | None:
    content = content.strip()
    if len(content) > LONGEST_VALUE or _PLAIN_NUMBER.fullmatch(content):
        return content
    return _tidy(without_marker(markup.without_fonts(content)) if has_marker(content) else content)


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    if _PLAIN_NUMBER.fullmatch(statement.sentence):  # most are, and this runs on the event loop for every sample
        return statement.sentence if statement.ended or not cut_off else None
    sentence = _HEDGE.sub("", markup.without_emphasis(statement.sentence), count=1)
    formula, prose = _split(_NEGATIVE.sub("-", sentence))
    if cut_off and not (statement.ended or (formula and _visibly_ends(statement.sentence, prose))):
        return None
    if working := _WORKING.match(prose) if formula else None:  # "5 apples + 3 apples = 8 apples"
        return _last_number(working[0]) if statement.ended or not cut_off else None
    if formula:
        aside = _NUMERIC_ASIDE.fullmatch(formula) if prose else None  # "20, 5 more than before"
        return _value(aside[1] if aside else formula)
    if (spelled := rationals.spelled(sentence)) is not None:
        return str(spelled)
    # "Answer: Tom has 13 apples" states one, but "Answer: Tom had 10 apples. Then he..." only begins the working.
    return _last_number(sentence) if statement.alone and not cut_off and not sentence.startswith("not ") else None


def from_unmarked(text: str) -> str | None:
    if _UNFINISHED.search(text[-8:]) or breaks_off(text):
        return None
    if _LONE_WORD.fullmatch(text):  # some questions are answered by "even" or by a name
        return text
    if len(text) <= LONGEST_VALUE and not re.search(r"\n|\. ", _SPAN.sub("", text)):
        formula, prose = _split(markup.without_emphasis(text))
        if formula and not prose:
            return _value(formula)
    return _last_number(text)


def _split(sentence: str) -> tuple[str, str]:
    """The formula that opens `sentence`, which may be empty, and the prose after it."""
    span = _SPAN.match(sentence)
    # Letters between delimiters are variables, unless the delimiters are two prices with words between them.
    delimited = span is not None and not re.search(r"\d,? [A-Za-z]{2}", span[0])
    protected = len(markup.without_delimiters(span[0])) if span and delimited else 0
    sentence = markup.without_delimiters(sentence)
    depth, end = 0, len(sentence)
    for token in _TOKEN.finditer(sentence, protected):
        depth += bool(token["open"]) - bool(token["close"])
        if token["prose"] and depth <= 0:
            end = token.start()
            break
    formula = sentence[:end].strip(" \n\"'").rstrip(" ,;:(/-" if end < len(sentence) else ",;")
    return formula if any(map(str.isalnum, formula)) or "∞" in formula else "", sentence[end:]


def _visibly_ends(sentence: str, prose: str) -> bool:
    """Whether a whole word, or the end of its own markup, follows the formula."""
    if prose:
        return _CLOSING_WORDS.match(prose) is not None
    return bool(_SPAN.fullmatch(sentence) or re.search(r"\w\*\*$", sentence))


def _value(formula: str) -> str | None:
    """What a formula in running text amounts to. An exclamation mark after a plain number is punctuation."""
    if _UNFINISHED.search(formula) or formula.count("{") - formula.count(r"\{") > formula.count("}"):
        return None
    return _tidy(re.sub(r"^([\d.,-]+)!+$|(?<!\.[mM])(?<!right)\.+$", r"\1", formula))


def _tidy(formula: str) -> str | None:
    """A number without its dressing, the result of a calculation without its working, or else `formula` itself."""
    if _PLAIN_NUMBER.fullmatch(formula):
        return formula
    *working, result = _EQUALS.split(formula)
    # "3 + 4 = 7" and "x = 3 + 4 = 7" are calculations; "y = 2x" and "x = 1, y = 2" are answers.
    is_calculation = bool(working) and not _VARIABLE.search(working[0] if len(working) == 1 else result)
    if is_calculation and "," not in re.sub(r",\d{3}", "", "".join(working)):
        formula = result.strip()
    normal = normalize.normalise(formula)
    if _PLAIN_NUMBER.fullmatch(normal):
        return normal
    return formula if normal.strip(".?_ ") and normal.upper() != "N/A" else None


def _last_number(text: str) -> str | None:
    """The last number that is no exponent, index or step label; or the whole formula, if it lies between delimiters."""
    end = len(text)
    for _ in range(_LINES_SEARCHED):
        if not (last := _LAST_DIGIT.match(text, 0, end)):
            break
        digit = last.end()
        start = max(len(text[:digit].rstrip("0123456789")) - _REACH, 0)
        if formula := _enclosing_formula(text, digit):
            return formula
        end = max(text.rfind("\n", start, digit), start)
        numbers = [found[0] for found in _NUMBER.finditer(text, end, digit + 12) if not found["label"]]
        if numbers:
            return from_box(markup.without_delimiters(numbers[-1]))
    return None


def _enclosing_formula(text: str, position: int) -> str | None:
    for span in _SPAN.finditer(text, max(position - _REACH, 0), position + _REACH):
        if span.start() < position < span.end():
            formula, prose = _split(markup.without_delimiters(span[0]))
            if formula and not prose and not formula.startswith("^"):
                return _value(_EQUALS.split(formula)[-1].strip())
    return None
