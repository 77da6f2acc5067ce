"""The "text" kind: a word or a phrase, compared without regard to case, spacing or surrounding punctuation."""

import re
import unicodedata

from scaffolding.answers import markup
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.statements import MAX_ANSWER_LENGTH, Statement, has_marker

_QUOTED = re.compile(r"""["“]([^"”]+)["”]|['‘](.+?)['’](?!\w)""")
# The start of an explanation after the answer, as in "Paris, because..." or "No, it is not".
_REASON = re.compile(
    r",? (?:because|since)\b|, (?:as|which)\b|(?i:(?<=^yes)|(?<=^no)|(?<=^true)|(?<=^false)), (?=\w+ \w)"
)
_SPACING = re.compile(r"(?: |\\[ ,;])+")
_AM_PM = re.compile(r"(?<=\d) ?([ap])\.?m$")


def from_box(content: str) -> str | None:
    return _without_markup(content) or None


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    sentence = markup.without_emphasis(statement.sentence)
    if quoted := _QUOTED.match(sentence):
        return quoted[1] or quoted[2]
    phrase, *reason = _REASON.split(sentence, maxsplit=1)
    if cut_off and not (statement.ended or reason):
        return None
    return _without_markup(phrase).rstrip("!") or None


def from_unmarked(text: str) -> str | None:
    """The whole text is the answer, unless it ends with a marker such as "the answer is" that led to nothing."""
    return None if has_marker(text[-MAX_ANSWER_LENGTH:]) else text or None


def canonical_form(answer: str) -> CanonicalForm:
    words = unicodedata.normalize("NFKC", _without_markup(answer)).casefold().replace("’", "'").split()
    phrase = " ".join(words)
    return CanonicalForm(_AM_PM.sub(r"\1m", phrase.strip("\"'“”‘’ ").rstrip(".!。\"'”’")) or phrase)


def _without_markup(phrase: str) -> str:
    if len(phrase) > MAX_ANSWER_LENGTH:
        return phrase.strip()
    return _SPACING.sub(" ", markup.plain(phrase)).strip()
