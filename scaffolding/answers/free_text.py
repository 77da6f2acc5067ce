"""The "text" kind: a word or a phrase, compared without regard to case, spacing or surrounding punctuation."""

import re
import unicodedata

from scaffolding.answers import markup
from scaffolding.answers.canonical_form import Form
from scaffolding.answers.statements import LONGEST_VALUE, Statement, has_marker

_QUOTED = re.compile(r"""["“]([^"”]+)["”]|['‘](.+?)['’](?!\w)""")
_REASON = re.compile(
    r",? (?:because|since)\b|, (?:as|which)\b|(?i:(?<=^yes)|(?<=^no)|(?<=^true)|(?<=^false)), (?=\w+ \w)"
)
_SPACING = re.compile(r"(?: |\\[ ,;])+")
_CLOCK = re.compile(r"(?<=\d) ?([ap])\.?m$")


def from_box(content: str) -> str | None:
    return _undecorated(content) or None


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    sentence = markup.without_emphasis(statement.sentence)
    if quoted := _QUOTED.match(sentence):
        return quoted[1] or quoted[2]
    phrase, *reason = _REASON.split(sentence, maxsplit=1)
    if cut_off and not (statement.ended or reason):
        return None
    return _undecorated(phrase).rstrip("!") or None


def from_unmarked(text: str) -> str | None:
    """The whole text, unless it announces an answer that it never gives."""
    return None if has_marker(text[-LONGEST_VALUE:]) else text or None


def form(answer: str) -> Form:
    words = unicodedata.normalize("NFKC", _undecorated(answer)).casefold().replace("’", "'").split()
    phrase = " ".join(words)
    return Form(_CLOCK.sub(r"\1m", phrase.strip("\"'“”‘’ ").rstrip(".!。\"'”’")) or phrase)


def _undecorated(phrase: str) -> str:
    if len(phrase) > LONGEST_VALUE:
        return phrase.strip()
    return _SPACING.sub(" ", markup.plain(phrase)).strip()
