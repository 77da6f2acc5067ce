"""The "choice" kind: one letter from A to J."""

import re

from scaffolding.answers import free_text as phrases
from scaffolding.answers import markup
from scaffolding.answers.canonical_form import Form
from scaffolding.answers.statements import LONGEST_VALUE, Statement

_LEADING = re.compile(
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
_ANOTHER = re.compile(r"\)?(?:, ?| ?/ ?|,? (?:or|and) )\(?[A-J]\)?(?:$|[.,]| or\b| and\b)")
_ENDORSED = re.compile(
    r"""(?i:(?:correct|right|best)\ (?:option|choice|one)(?:\ is:?|:)|choose|pick|select|go\ with)
        \ (?i:option\ |choice\ )?\(?([A-J])\b
      | \b([A-J])\)?\ is\ (?:the\ )?(?:correct|right|best|answer)\b""",
    re.VERBOSE,
)
_MENTIONED = re.compile(r"\(([A-J])\)|(?i:option|choice) ([A-J])\b|^([A-J])[).:]|\bis ([A-J])\.?$", re.MULTILINE)


def from_box(content: str) -> str | None:
    return _leading_letter(markup.plain(content[:LONGEST_VALUE]))


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    if cut_off and not statement.ended and re.search(r"\b[A-Ja-j](?: or| and|,)?$", statement.sentence):
        return None  # the letter may begin a word or a list
    sentence = markup.plain(statement.sentence)
    return _leading_letter(sentence) or _only_mention(sentence)


def from_unmarked(text: str) -> str | None:
    ending = markup.plain(text[-LONGEST_VALUE:])
    if endorsed := _ENDORSED.findall(ending):
        return "".join(endorsed[-1])
    last_line = ending.rpartition("\n")[2].strip("()[]. ")
    if len(last_line) == 1:
        return _leading_letter(last_line)
    return _only_mention(ending)


def form(answer: str) -> Form:
    return phrases.form(from_box(answer) or answer)


def _leading_letter(text: str) -> str | None:
    letter = _LEADING.match(text)
    if not letter or _ANOTHER.match(text, letter.end()):
        return None
    return (letter["bracketed"] or letter["bare"]).upper()


def _only_mention(text: str) -> str | None:
    """The option that `text` names, unless it names several or denies something."""
    letters = {"".join(groups) for groups in _MENTIONED.findall(text)}
    return letters.pop() if len(letters) == 1 and not re.search(r"\b(?:not|either|wrong|incorrect)\b", text) else None
