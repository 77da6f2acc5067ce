"""The "text" kind: a word or a phrase, compared without regard to case, spacing or surrounding punctuation."""

import re
import unicodedata

from scaffolding.answers import markup
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.statements import MAX_ANSWER_LENGTH, Statement, first_sentence, has_marker

_QUOTED = re.compile(r"""["“]([^"”]+)["”]|['‘](.+?)['’](?!\w)""")
# The start of an explanation after the answer, as in "Paris, because..." or "No, it is not".
_REASON = re.compile(
    r",? (?:because|since)\b|, (?:as|which)\b|(?i:(?<=^yes)|(?<=^no)|(?<=^true)|(?<=^false)), (?=\w+ \w)"
)
# A full stop after these does not end a phrase: "Prof. Ito", "Hale v. Norton" and "Symphony No. 9".
_ABBREVIATION = re.compile(
    r"\b(?:Prof|Gen|Col|Capt|Lt|Sgt|Sen|Rep|Gov|Pres|Rev|Fr|Ft|Ste|Mme|vs?|e\.g|i\.e)\.\ \S|(?<=\ )(?:No|Op|Vol)\.\ \d"
)
_INITIAL = re.compile(r"(?<![^\s.(*_\"'“-])[^\W\d_]\Z")
# A capital after one of these words is a label, which may end a sentence.
_LABEL = re.compile(r"(?i:vitamin|hepatitis|type|plan|option|choice|group|class|grade|point|war|[\d°]) ?.\Z")
_SENTENCE_START = re.compile(
    r"(?:The|This|That|These|Those|There|It|Its|He|His|She|Her|They|Their|We|You|I|An?|In|On|As|So|If|But|And|However"
    r"|Because|Since|Thus|Therefore|Hence|Note|Here|Let|Both|All|No|Option|Explanation)\b(?!\.)"
)
_PARTICLES = ("de", "del", "da", "di", "du", "la", "le", "van", "von", "der", "of", "and", "&")
_SPACING = re.compile(r"(?: |\\[ ,;])+")
# Markup needs something to mark up, so these are the answer itself.
_ONLY_SYMBOLS = re.compile(r" *(?:\$|[*_]{1,3}) *")
_AM_PM = re.compile(r"(?<=\d) ?([ap])\.?m$")


def from_box(content: str) -> str | None:
    return _without_markup(content) or None


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    while _continues(statement):
        rest = first_sentence(statement.following[2:])
        statement = rest._replace(sentence=f"{statement.sentence}. {rest.sentence}")
    if cut_off and statement.following.strip() == "." and _ends_in_initial(statement.sentence):
        return None
    sentence = markup.without_emphasis(statement.sentence) or statement.sentence
    if quoted := _QUOTED.match(sentence):
        return quoted[1] or quoted[2]
    phrase, *reason = _REASON.split(sentence, maxsplit=1)
    if cut_off and not (statement.ended or reason):
        return None
    return _without_markup(phrase).rstrip("!") or None


def _ends_in_initial(sentence: str) -> bool:
    if sentence.endswith((" Jr", " Sr", " Inc", " Ltd", " Co", " Corp", " Bros")):  # These too may end a sentence.
        return True
    return sentence[-1:].isupper() and bool(_INITIAL.search(sentence[-2:])) and not _LABEL.search(sentence[-12:])


def _continues(statement: Statement) -> bool:
    """Whether the full stop that ended the sentence belongs to an initial or an abbreviation."""
    sentence, following = statement.sentence, statement.following
    if not following.startswith(". ") or not following[2:3].isalnum():
        return False
    ending = sentence[-6:]
    if any(found.end() == len(ending) + 3 for found in _ABBREVIATION.finditer(ending + following[:3])):
        return True
    if not _ends_in_initial(sentence) or _SENTENCE_START.match(following, 2):
        return False
    if len(sentence.lstrip("*_\"'“")) > 1 or following[2].islower():
        return True
    # A lone letter may be the whole answer, so only a name continues it.
    name = _REASON.split(first_sentence(following[2:]).sentence)[0].partition(",")[0].partition("(")[0]
    return all(word[0].isupper() or word in _PARTICLES for word in name.split())


def from_unmarked(text: str) -> str | None:
    """The whole text is the answer, unless it ends with a marker such as "the answer is" that led to nothing."""
    return None if has_marker(text[-MAX_ANSWER_LENGTH:]) else text or None


def canonical_form(answer: str) -> CanonicalForm:
    words = unicodedata.normalize("NFKC", _without_markup(answer)).casefold().replace("’", "'").split()
    phrase = " ".join(words)
    return CanonicalForm(_AM_PM.sub(r"\1m", phrase.strip("\"'“”‘’ ").rstrip(".!。\"'”’")) or phrase)


def _without_markup(phrase: str) -> str:
    if len(phrase) > MAX_ANSWER_LENGTH or _ONLY_SYMBOLS.fullmatch(phrase):
        return phrase.strip()
    return _SPACING.sub(" ", markup.plain(phrase)).strip()
