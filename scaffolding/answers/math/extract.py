"""Answer extraction for the "math" kind, which separates a number or a formula from the prose around it."""

import re

from scaffolding.answers import markup
from scaffolding.answers.math import decimal_comma, normalize, rationals
from scaffolding.answers.statements import MAX_ANSWER_LENGTH, Statement, ends_before_answer, has_marker, without_marker

_PLAIN_NUMBER = re.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+)")
_HEDGE = re.compile(r"(?i:(?:approximately|about|around|exactly|equal to|therefore|thus|≈|USD|EUR|Rs\.?),? )*")
_NEGATIVE = re.compile(r"^(?i:negative|minus) (?=\$?\d)")

# Splits a sentence into formula tokens and prose. Braces are tracked, so that \text{...} stays in its formula.
_TOKEN = re.compile(
    rf"""(?P<open>\{{) | (?P<close>\}}) | \\[A-Za-z]++ | \\.
  | (?:{normalize.MATH_WORDS}|[ap]\.?m\b\.?|[AP]\.?M\b\.?)(?![A-Za-z])
  | (?:and|or)(?=\ (?:-?\d|\\|\(|[a-z]\ ?[=<>]))
  | (?<=[\d}}])[a-z]{{2,3}}\b | [a-z]{{2}}(?=\^|\ ?[-+=]\ ?\w\b)        # products of variables
  | (?P<prose> [A-Za-zÀ-ÖØ-öø-ɏ]{{2,}}+ | \b[aAI]\ (?!and\b|or\b)[a-z]{{2}}
      | [\u2600-\u27bf\U0001f300-\U0001faff\u3000-\u9fff，—]                       # emoji and Chinese
      | [\u0400-\u065f\u0904-\u0939\u0985-\u09b9\u0e01-\u0e2e\uac00-\ud7a3]        # the letters of other scripts
      | ;\ | (?<=\d)\ \((?![a-z]\ ?[-+^]) )                                        # an aside, but not a factor
    """,
    re.VERBOSE,
)
_MATH_SPAN = re.compile(r"\$\$[^$]++\$\$|\$(?:\\.|[^$\\\n])++\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]", re.DOTALL)
_EQUALS = re.compile(r"(?<![<>!])=|\\approx|≈")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z](?![A-Za-z])(?!(?<=\d x) \d)")
_CALCULATION = re.compile(r"(?:(?!because|since)[^,;(=])*[-+*/×÷](?:[^,;(=]|,(?=\d))*+=(?:[^,;(]|,(?=\d))*")
_NUMBER_THEN_REMARK = re.compile(r"([^\s=]*\d)(?:, \d+|,? and .*=.*)")
_CLOSING_WORDS = re.compile(r"(?:because|since|which) |(?!and |or )[A-Za-z]++(?:,| [A-Za-z ]*+(?:,|$))")
_LONE_WORD = re.compile(r"[A-Za-z]{2,20}")
_UNFINISHED = re.compile(r"(?:[-+/=^({×÷]|\s\*|\\times|\\cdot)$")

_LAST_DIGIT = re.compile(r".*[0-9]", re.DOTALL)
# A number in prose. The group `label` consumes step labels, list numbers, exponents and subscripts, which are skipped.
_NUMBER = re.compile(
    rf"""(?P<label> (?i:step)\ \d+ | ^[\ \#*]{{0,8}}\d\d?[.)](?=\**\ \S) | [\^_]\{{?-?\d+ )
  | (?:(?<![\w)}}])[-−](?:\\?\$)?)?
    (?: \d{{0,9}}+\\[dt]?frac\{{\d++\}}\{{\d++\}}
      | (?<![A-Za-z\d]) (?: (?P<comma>{decimal_comma.IN_PROSE}) | \d\d?:\d\d\b | (?:\d++\ )?\d++/\d++
          | (?:\d{{1,3}}(?:(?:[,'’]|\{{,\}})\d{{3}})++(?!\d)|\d++)(?:\.\d++)?(?:[e^]-?\d++)? | (?<!\.)\.\d++ )
    )
    (?:(?(comma)\s?)\\?%|\ (?:{"|".join(rationals.SCALES)})\b)?""",
    re.VERBOSE | re.MULTILINE,
)
_SEARCH_RADIUS = 200  # The characters searched on each side of a digit for the rest of its number or formula.
_LINES_SEARCHED = 16


def from_box(content: str) -> str | None:
    content = content.strip()
    if len(content) > MAX_ANSWER_LENGTH or _PLAIN_NUMBER.fullmatch(content):
        return content
    return _clean_answer(without_marker(markup.without_fonts(content)) if has_marker(content) else content)


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    if _PLAIN_NUMBER.fullmatch(statement.sentence):  # This fast path covers most samples, and runs on the event loop.
        return statement.sentence if statement.ended or not cut_off else None
    sentence = _HEDGE.sub("", markup.without_emphasis(statement.sentence), count=1)
    formula, prose = _split_formula(decimal_comma.rewrite(_NEGATIVE.sub("-", sentence)))
    if cut_off and not (statement.ended or (formula and _visibly_ends(statement.sentence, prose))):
        return None
    # A calculation with units, such as "5 apples + 3 apples = 8 apples", gives its result.
    if working := _CALCULATION.match(prose) if formula else None:
        return _last_number(working[0]) if statement.ended or not cut_off else None
    if formula:
        # In "20, 5 more than before", the answer is only the 20.
        aside = _NUMBER_THEN_REMARK.fullmatch(formula) if prose else None
        return _formula_answer(aside[1] if aside else formula)
    if (spelled := rationals.from_words(sentence)) is not None:
        return str(spelled)
    # "Answer: Tom has 13 apples" states an answer, but "Answer: Tom had 10 apples. Then he..." only begins a solution.
    return _last_number(sentence) if statement.alone and not cut_off and not sentence.startswith("not ") else None


def from_unmarked(text: str) -> str | None:
    if _UNFINISHED.search(text[-8:]) or ends_before_answer(text):
        return None
    if _LONE_WORD.fullmatch(text):  # Some questions are answered by one word, such as "even" or a name.
        return text
    if len(text) <= MAX_ANSWER_LENGTH and not re.search(r"\n|\. ", _MATH_SPAN.sub("", text)):
        formula, prose = _split_formula(markup.without_emphasis(text))
        if formula and not prose:
            return _formula_answer(formula)
    return _last_number(text)


def _split_formula(sentence: str) -> tuple[str, str]:
    """Split `sentence` into its leading formula, which may be empty, and the prose after it."""
    span = _MATH_SPAN.match(sentence)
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
    """Whether the formula of a cut-off sample is complete, because a whole word or its closing markup follows it."""
    if prose:
        return _CLOSING_WORDS.match(prose) is not None
    return bool(_MATH_SPAN.fullmatch(sentence) or re.search(r"\w\*\*$", sentence))


def _formula_answer(formula: str) -> str | None:
    """The answer that a formula in running text gives, or None if the formula is unfinished.

    An exclamation mark after a plain number is read as punctuation, not as a factorial.
    """
    if _UNFINISHED.search(formula) or formula.count("{") - formula.count(r"\{") > formula.count("}"):
        return None
    return _clean_answer(re.sub(r"^([\d.,-]+)!+$|(?<!\.[mM])(?<!right)\.+$", r"\1", formula))


def _clean_answer(formula: str) -> str | None:
    """Reduce a calculation to its result, and a number to its digits without units. Other formulas are kept."""
    if _PLAIN_NUMBER.fullmatch(formula):
        return formula
    *working, result = _EQUALS.split(formula)
    # "3 + 4 = 7" and "x = 3 + 4 = 7" are calculations; "y = 2x" and "x = 1, y = 2" are answers.
    is_calculation = bool(working) and not _VARIABLE.search(working[0] if len(working) == 1 else result)
    if is_calculation and "," not in re.sub(r",\d{3}", "", "".join(working)):
        formula = result.strip()
    normal = normalize.normalize_latex(formula)
    if _PLAIN_NUMBER.fullmatch(normal):
        return normal
    return formula if normal.strip(".?_ ") and normal.upper() != "N/A" else None


def _last_number(text: str) -> str | None:
    """The last number in `text`, or its whole formula if it is between math delimiters.

    Exponents, subscripts and step labels do not count.
    """
    end = len(text)
    for _ in range(_LINES_SEARCHED):
        if not (last := _LAST_DIGIT.match(text, 0, end)):
            break
        digit = last.end()
        start = max(len(text[:digit].rstrip("0123456789")) - _SEARCH_RADIUS, 0)
        if formula := _enclosing_formula(text, digit):
            return formula
        end = max(text.rfind("\n", start, digit), start)
        numbers = [found for found in _NUMBER.finditer(text, end, digit + 12) if not found["label"]]
        if numbers:
            number, with_comma = numbers[-1].group(0, "comma")
            if with_comma:
                number = number.replace(with_comma, decimal_comma.with_point(with_comma))
            return from_box(markup.without_delimiters(number))
    return None


def _enclosing_formula(text: str, position: int) -> str | None:
    for span in _MATH_SPAN.finditer(text, max(position - _SEARCH_RADIUS, 0), position + _SEARCH_RADIUS):
        if span.start() < position < span.end():
            formula, prose = _split_formula(markup.without_delimiters(span[0]))
            if formula and not prose and not formula.startswith("^"):
                return _formula_answer(_EQUALS.split(formula)[-1].strip())
    return None
