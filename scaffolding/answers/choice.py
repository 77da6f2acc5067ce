"""The "choice" kind: the answer to a multiple-choice question, as one letter from A to J."""

import re

from scaffolding.answers import free_text, markup
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.statements import MAX_ANSWER_LENGTH, Statement

# An option letter at the start of a statement, as in "B", "(b)" or "most likely option B".
_LEADING_LETTER = re.compile(
    r"""(?i:(?:therefore|thus|clearly|most\ likely|likely|probably|I\ think|I\ believe),?\ )?
    (?i:(?:option|choice|letter):?\ +)? ["']?
    (?: [(\[]\ *(?P<bracketed>[A-Ja-j])\ *[)\]]
      | (?P<bare> [A-Ja-j](?=[):"']|\.(?!\w)|$)
                | [B-HJ](?![\w'’-])
                | [AI](?![\w'’-])(?!\ (?!because|since|as\b|which|is\b)[a-z])    # not the article or the pronoun
        )
    )""",
    re.VERBOSE,
)
# A second letter straight after the first, as in "A or B", which makes the answer ambiguous.
_SECOND_LETTER = re.compile(r"\)?(?:, ?| ?/ ?|,? (?:or|and) )\(?[A-J]\)?(?:$|[.,]| or\b| and\b)")
# A phrase that picks an option without the word "answer", as in "I choose C" or "C is correct".
_ENDORSED = re.compile(
    r"""(?i:(?:correct|right|best)\ (?:option|choice|one)(?:\ is:?|:)|choose|pick|select|go\ with)
        \ (?i:option\ |choice\ )?\(?([A-J])\b
      | \b([A-J])\)?\ is\ (?:the\ )?(?:correct|right|best|answer)\b""",
    re.VERBOSE,
)
_MENTIONED = re.compile(r"\(([A-J])\)|(?i:option|choice) ([A-J])\b|^([A-J])[).:]|\bis ([A-J])\.?$", re.MULTILINE)


def from_box(content: str) -> str | None:
    return _leading_letter(markup.plain(content[:MAX_ANSWER_LENGTH]))


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    if cut_off and not statement.ended and re.search(r"\b[A-Ja-j](?: or| and|,)?$", statement.sentence):
        return None  # The text was cut off here, so the letter may be the start of a word or of a list.
    sentence = markup.plain(statement.sentence)
    return _leading_letter(sentence) or _only_mention(sentence)


def from_unmarked(text: str) -> str | None:
    ending = markup.plain(text[-MAX_ANSWER_LENGTH:])
    if endorsed := _ENDORSED.findall(ending):
        return "".join(endorsed[-1])
    last_line = ending.rpartition("\n")[2].strip("()[]. ")
    if len(last_line) == 1:
        return _leading_letter(last_line)
    return _only_mention(ending)


def canonical_form(answer: str) -> CanonicalForm:
    return free_text.canonical_form(from_box(answer) or answer)


def _leading_letter(text: str) -> str | None:
    letter = _LEADING_LETTER.match(text)
    if not letter or _SECOND_LETTER.match(text, letter.end()):
        return None
    return (letter["bracketed"] or letter["bare"]).upper()


def _only_mention(text: str) -> str | None:
    """The one option that `text` mentions, or None if it mentions several or contains a negation."""
    letters = {"".join(groups) for groups in _MENTIONED.findall(text)}
    return letters.pop() if len(letters) == 1 and not re.search(r"\b(?:not|either|wrong|incorrect)\b", text) else None
