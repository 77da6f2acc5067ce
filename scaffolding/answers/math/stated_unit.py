"""The unit of a plain number. Extraction leaves it out of the answer, so a vote reads it from the sample's text."""

import re

from scaffolding.answers import markup, statements
from scaffolding.answers.math import normalize

_NUMBER = re.compile(r"-?\d++(?:\.\d++)?")
_WINDOW = 200  # characters
# A number with its currency, and up to four words after it in the same clause.
_QUANTITY = re.compile(
    r"""(?:\\?\$|[€£¥₹])? -?\d++(?:(?:[.,]|\{,\})\d++)*+ \}?
    (?P<unit> (?: (?:[\ ~/]|\\[,;\ ])*+
        (?:\\(?:text|mathrm)\{[^{}]*+\}|[^\W\d_]++|[°€¢]|\^\{?(?:-?\d|\\circ)\}?) ){0,4}+ )""",
    re.VERBOSE,
)


def with_unit(answer: str, text: str) -> str:
    """`answer` as `text` states it, if it is a plain number to which the text gives a unit. Otherwise `answer`."""
    if not _NUMBER.fullmatch(answer) or text.rstrip(" \n.$}").endswith((f" {answer}", f"{{{answer}")):
        return answer
    text = statements.searchable(text)
    if (box := next(statements.boxes(text, cut_off=False), None)) and box.content:
        source = (
            box.content[:_WINDOW]
            + " "
            + markup.without_delimiters(text[box.end : box.end + _WINDOW].partition("\n")[0])
        )
    else:
        statement = next(statements.marked_statements(text), None)
        source = statement.sentence if statement else text[-_WINDOW:]
    value = normalize.canonical_form(answer).key
    for quantity in reversed(list(_QUANTITY.finditer(markup.without_emphasis(source)))):
        if (form := normalize.canonical_form(quantity[0])).key == value:
            return quantity[0] if form.unit else answer
    return answer
