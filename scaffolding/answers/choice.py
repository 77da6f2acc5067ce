"""The "choice" kind: the answer to a multiple-choice question, as one letter from A to J."""

import re

from scaffolding.answers import free_text, markup
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.statements import MAX_ANSWER_LENGTH, Statement

# An option letter at the start of a statement, as in "B", "(b)" or "most likely option B".
_LEADING_LETTER = re.compile(
    r"""(?i:(?:therefore|thus|clearly|most\ likely|likely|probably|I\ think|I\ believe),?\ )?
    (?i:(?:la|die|a(?=\ (?:letra|opção|alternativa)))\ )?
    (?i:(?:option|choice|letter|opción|opção|opzione|alternativa|letra|вариант):?\ +|选项\ *)? ["'「]?
    (?: [(\[（]\ *(?P<bracketed>[A-Ja-j])\ *[)\]）]
      | (?P<bare> [A-Ja-j](?=[):"']|\.(?!\w)|$)
                | [A-J](?=[\u3000-\u9fff\uac00-\ud7a3])                           # in a script without spaces
                | [B-HJ](?![\w'’-])
                | [AI](?![\w'’-])                                                 # not the article or the pronoun
                  (?!\ (?!because|since|as\b|which|is\b|porque|perché|parce|car\b|weil)[a-z])
        )
    )""",
    re.VERBOSE,
)
# A second letter straight after the first, as in "A or B", which makes the answer ambiguous.
_SECOND_LETTER = re.compile(
    r"\)?(?:, ?| ?[/、或和] ?|,? (?:or|and|oder|und|ou|et|o|y|e|или|и) )\(?[A-J]\)?(?:$|[.,、]| or\b| and\b)"
)
# A letter that abbreviates a genus, and so is no option.
_GENUS = r"""[A-J]\.\ (?:coli|elegans|thaliana|difficile|pylori|subtilis|albicans|melanogaster|sapiens
    |erectus|habilis|influenzae|botulinum|tetani|anthracis|cereus|faecalis|jejuni|perfringens|histolytica)\b"""
_NO_OPTION = re.compile(_GENUS, re.VERBOSE)
# An option's text that begins with a capital, and then its real letter: "E. coli (option B)" or "B cells (D)". After
# a label such as "B.", a bare letter in brackets is a symbol, as in "B. Carbon (C)".
_TEXT_THEN_LETTER = re.compile(
    rf"""(?: (?P<unlabelled>(?={_GENUS}|[A-J]\.\ (?:[A-Z]\.|[a-z]+(?:ia|ae|i|is|us|ans|ens)\ \())|(?=[A-J][-\ ,]\ ?\w))
      | (?=[A-J]\.\ ) ) [A-J]
    (?: (?!\b(?:not|both|because|since|than|unlike|except|but|while|is|are)\b|[a-z]{{2}}\.\ ) [^\n()] ){{1,60}}?
    (?: \ \((?i:option|choice)\ ([A-J])\) | (?:,|\ [-–—])\ (?:which\ is\ |i\.e\.,?\ )?(?i:option|choice)\ \(?([A-J])\)?
      | (?(unlabelled)(?<!\ and)(?<!\ or)\ \(([A-J])\)|(?!)) )
    (?=$|[.,\n]|\ because)""",
    re.VERBOSE,
)
# A phrase that picks an option without the word "answer", as in "I choose C" or "C is correct".
_ENDORSED = re.compile(
    r"""(?i:(?:correct|right|best)\ (?:option|choice|one)(?:\ is:?|:)|choose|pick|select|go\ with)
        \ (?i:option\ |choice\ )?\(?([A-J])\b
      | \b([A-J])\)?\ is\ (?:the\ )?(?:correct|right|best|answer)\b(?!\ (?:distract|wrong|trap))""",
    re.VERBOSE,
)
# What makes such a phrase an aside, when it stands earlier in the same clause: a denial, a supposition, other people.
_CLAUSE_START = re.compile(r"[.,;:!?\n—]|\b(?:so|but|therefore|thus|hence|and)\b", re.IGNORECASE)
_ASIDE = re.compile(
    r"""\b(?:not|never|cannot|neither|nor|avoid|if|unless|whether|might|may|could|tempt\w+|mistake\w*|wrong\w*
          |incorrect\w*|error|trap|easy|common)\b | n['’]t\b
      | \b(?:students?|people|some(?:one)?|many|others|those|anyone|beginners)\ (?:(?!I\ |we\ )\w++\ ){0,3}\(?\Z""",
    re.VERBOSE | re.IGNORECASE,
)
# A reply that opens with its letter, as in "C. Copper" or "B, because".
_OPENING = re.compile(
    r"(?:#+ )?(?:(?:Option|Choice) )?(?:\(?([A-Ja-j])\)(?!\w)|([A-J])(?=[.:]\s| *\n|,? because| [-–—] ))"
)
_REJECTED = re.compile(
    r"[.):]? (?:is|does|can|would)(?:n['’]t| ?not)\b"
    r"|(?:(?!because|since)[^.\n])*?\b(?:wrong|incorrect|fails|ruled out)\b"
)
# A list of options starts at A, and one of sections at I.
_SECOND_ITEM = {"A": re.compile(r"(?<!\(option)\s\(?[Bb][.):]"), "I": re.compile(r"\sII\.")}
_EXPLANATION = re.compile(r"(?i:explanation|reason|why|other (?:options|choices))")
_NEGATION = re.compile(r"\b(?:not|never|either|wrong|incorrect)\b|n['’]t\b")
_MENTIONED = re.compile(r"\(([A-J])\)|(?i:option|choice) ([A-J])\b|^([A-J])[).:]|\bis ([A-J])\.?$", re.MULTILINE)


def from_box(content: str) -> str | None:
    text = markup.plain(content[:MAX_ANSWER_LENGTH])
    return _letter_after_text(text) or (None if _NO_OPTION.match(text) else _leading_letter(text))


def from_statement(statement: Statement, cut_off: bool) -> str | None:
    if cut_off and not statement.ended and re.search(r"\b[A-Ja-j](?: or| and|,)?$", statement.sentence):
        return None  # The text was cut off here, so the letter may be the start of a word or of a list.
    sentence = markup.plain(statement.sentence)
    # The sentence may have ended at the full stop of "E. coli".
    line = markup.plain(statement.sentence + statement.following[:100].partition("\n")[0])
    if letter := _letter_after_text(line):
        return letter
    if _NO_OPTION.match(line):
        return _only_mention(line)
    return _leading_letter(sentence) or _only_mention(sentence)


def from_unmarked(text: str) -> str | None:
    ending = markup.plain(text[-MAX_ANSWER_LENGTH:])
    for endorsed in reversed(list(_ENDORSED.finditer(ending))):
        clause = _CLAUSE_START.split(ending[max(endorsed.start() - 100, 0) : endorsed.start()])[-1]
        if not _ASIDE.search(clause) and not re.match(
            r"\)?(?:\?|,? only (?:if|when|for|in|at)\b)", ending[endorsed.end() :]
        ):
            return endorsed[1] or endorsed[2]
    last_line = ending.rpartition("\n")[2].strip("()[]. ")
    if len(last_line) == 1:
        return _leading_letter(last_line)
    return _opening_letter(markup.plain(text[:MAX_ANSWER_LENGTH])) or _only_mention(ending)


def canonical_form(answer: str) -> CanonicalForm:
    return free_text.canonical_form(from_box(answer) or answer)


def _leading_letter(text: str) -> str | None:
    letter = _LEADING_LETTER.match(text)
    if not letter or _SECOND_LETTER.match(text, letter.end()):
        return None
    return (letter["bracketed"] or letter["bare"]).upper()


def _letter_after_text(text: str) -> str | None:
    found = _TEXT_THEN_LETTER.match(text)
    return found[2] or found[3] or found[4] if found else None


def _opening_letter(text: str) -> str | None:
    """The letter that a reply opens with, unless the reply rejects it or is going through the options in turn."""
    if letter := _letter_after_text(text):
        return letter
    opening = _OPENING.match(text)
    if not opening or _REJECTED.match(text, opening.end()) or _SECOND_LETTER.match(text, opening.end()):
        return None
    if _NO_OPTION.match(text):
        return None
    letter = (opening[1] or opening[2]).upper()
    following = _SECOND_ITEM[letter].search(text) if letter in _SECOND_ITEM else None
    return None if following and not _EXPLANATION.search(text, 0, following.start()) else letter


def _only_mention(text: str) -> str | None:
    """The one option that `text` mentions, or None if it mentions several or contains a negation."""
    mentions = (found for found in _MENTIONED.finditer(text) if not _NO_OPTION.match(text, found.start()))
    letters = {"".join(found.groups("")) for found in mentions}
    return letters.pop() if len(letters) == 1 and not _NEGATION.search(text) else None
