r"""Finds where a sample states its answer: in a `\boxed{}`, or after a marker such as "the answer is".

This code runs on the event loop for every sample, so it must take linear time. That is why the patterns use possessive
quantifiers and bounded repeats.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from scaffolding.answers import translated_markers
from scaffolding.reasoning.parser import parse_turn

# An answer of more characters than this is not parsed, which bounds the cost of every pattern that reads one.
MAX_ANSWER_LENGTH = 1000
# A sample that is stuck in a loop may hold any number of boxes or markers, so only the last few are examined.
_MAX_MATCHES = 32

_BOX_TOKENS = {"<|begin_of_box|>": "\\boxed{", "<|end_of_box|>": "}"}
_SPECIAL_TOKEN = re.compile(r"<(?:\|\w{1,30}\||｜[\w▁]{1,30}｜|/s|eos|end_of_turn)>")
# The backslash may be missing: a string literal that is not raw turns "\b" into a backspace character.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*+|boxed(?=\{)|\x08oxed(?=\{)")
_BRACE = re.compile(r"\\[\\{}]|[{}]")
_UNBRACED = re.compile(r"[^\s$]*")

# What may follow the word "answer" in a marker. Every alternative of `_MARKER` starts with a literal, which lets the
# regex engine skip ahead to it.
_ANSWER = r"""(?i:
    (?<=<answer)> | (?<=<final_answer)> | (?:(?<="answer)|(?<="final[_ ]answer))"\ ?: | ['’]s(?=\ [-$]?\d)
  | (?:\ (?:to|for)\ (?:the|this|that|your)\ \w{1,12})? [*_]{0,3}
    (?: \ {1,3}(?:is|(?:would|will|should|must)\ be)\b | \ ?[:=：] | \ [-–—]\  )
  | (?<=final\ answer)[*_}]{0,3}\ {0,3}(?=\r?\n)
  | (?<=[*\#\ ]{2}answer)[*_]{0,3}\ {0,3}(?=\r?\n)
)"""
_MARKER = re.compile(
    rf"""answer(?<!wrong\ answer)(?<!incorrect\ answer)(?<!tempting\ answer){_ANSWER}
  | Answer(?<![Ww]rong\ Answer)(?<![Ii]ncorrect\ Answer){_ANSWER} | ANSWER{_ANSWER} | 答案[是为:：]
  | Ans\.?: | ANS: | Final\ [Rr]esult[*_]{{0,3}}(?::|\ is\b)
  | A:(?<![^\n]A:) (?![^\n]{{0,300}}+\n{{1,2}}B:)      # at the start of a line, and not heading a list of options
  | \#\#\#\#(?<!\#{{5}})(?!\#)                         # GSM8K's marker, but not a Markdown heading:
    (?!\ ?\**\d{{1,2}}[.)]\ \S) (?!\ ?\**[A-Za-z][^\n]{{0,300}}+\s{{1,9}}+\S)
    """,
    re.VERBOSE,
)
# A supposition before "the answer would be", which makes that statement an aside.
_SUPPOSITION = re.compile(r"(?i:\b(?:were|had|otherwise|instead|asked|said|meant)\b)[^.\n]*+\Z")
# Punctuation, markup and filler between a marker and the answer itself. A colon or a quotation's ">" belongs to an
# answer that is made of symbols.
_LEAD_IN = re.compile(
    r"""(?: \s | (?<!\s)[:：] | [:：](?![-:()]) | (?<!\s)[*_]{1,3}(?=[\s:]) | [*_]{1,3}(?=\s++[^\s*_]|:)
      | >(?<=\n>)(?![][(){}<>\ .]*+(?:\n|$)) | -(?<=\n-)\  | ```\w*+\n
      | ,\ (?:therefore|thus|then|hence), | ~~[^~\n]++~~
    )*+""",
    re.VERBOSE,
)
_OPEN_COMMAND = re.compile(r"(?:\\[A-Za-z]++\{|\{\\[a-z]++)[^{}\n]*+\Z")
# What stands between the boxes of one answer in several parts, once math delimiters and spacing are gone.
_BETWEEN_PARTS = re.compile(
    r"""(?: (?:[A-Za-z]++\ ?)?(?:[,;，、]\ ?(?:and\ )?|\band\ |[和与]\ ?) | (?:,\ ?)?(?P<either>or\ |oder\ |ou\ |或\ ?)
          | (?:und|et|y|e|и)\ | (?:[,;]\ ?|and\ )?•\ )
    (?:[A-Za-z](?:_\ ?\w++)?\ ?=\ ?)?""",
    re.VERBOSE,
)
_FILLER = re.compile(r"(?:\\(?:text|mathrm|q?quad|[][(),;!\\ ])|[\s${}*&~])++")
_MAX_GAP = 80  # characters between two such boxes
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*+)"|(\[[^]]*+\]|(?!null)[^,}\n"]++(?=[,}\n]))')
# The group `within` consumes formulas and abbreviations, whose full stops and line breaks do not end a sentence.
_SENTENCE_END = re.compile(
    r"""(?P<within>
        \$\$[^$]*+\$\$ | \\\[(?:[^\\]|\\[^][])*+\\\]                        # displayed formulas span lines
      | \\begin\{(?P<environment>[a-z]++\*?)\}(?s:.*?)\\end\{(?P=environment)\}
      | \\right\. | \b(?i:[ap]\.m\.) | \b(?:Mrs?|Ms|Dr|St|Mt|Rs)\.
    )
  | \n | 。 | (?i:</(?:(?:final_)?answer|output|response|result|solution)>) | \.(?=[*_"'”]*+(?:\s|$))""",
    re.VERBOSE,
)
_NUMBERED_LIST = re.compile(r"\**1\.\**\ [^\n]++\n(?s:.*?)^\**2\.", re.MULTILINE)


class Box(NamedTuple):
    start: int
    content: str | None  # None if the box is never closed.
    end: int


class Statement(NamedTuple):
    """The sentence that follows a marker."""

    sentence: str
    ended: bool  # The sentence is complete, so further tokens could not have extended it.
    alone: bool  # Nothing else follows it in its paragraph.
    following: str = ""  # The text after it, from its full stop on.


def searchable(text: str) -> str:
    """A turn's final text, with a line break for each special token, such as `<|im_end|>`, that a server left in."""
    text = parse_turn(text).final
    return _SPECIAL_TOKEN.sub(lambda token: _BOX_TOKENS.get(token[0], "\n"), text) if "<" in text else text


def may_have_box(text: str) -> bool:
    """A test that is many times faster than looking for the boxes."""
    return "oxed" in text or "\\f" in text


def boxes(text: str, cut_off: bool) -> Iterator[Box]:
    r"""Each `\boxed` and `\fbox`, last first."""
    if not may_have_box(text):
        return
    limit = len(text)
    for box in reversed(deque(_BOX.finditer(text), maxlen=_MAX_MATCHES)):
        if text.startswith("{", box.end()):
            # The search stops at the following box, which keeps the total time linear. The caller has already rejected
            # that box.
            close = closing_brace(text, box.end(), limit)
            if close is None:
                yield Box(box.start(), None, limit)
            else:
                yield Box(box.start(), text[box.end() + 1 : close], close + 1)
        elif (word := _UNBRACED.match(text, box.end(), limit)) and not (cut_off and word.end() == len(text)):
            yield Box(box.start(), word[0].rstrip(".,"), word.end())
        limit = box.start()


def box_lists(text: str, cut_off: bool) -> Iterator[tuple[list[Box], bool]]:
    r"""The boxes that each answer consists of, as in "\boxed{2} and \boxed{9}", and whether an "or" joins any.

    The last answer comes first, and its boxes are in the text's order.
    """
    listed: list[Box] = []
    either = False
    for box in boxes(text, cut_off):
        if listed and (joint := _joint(text, box.end, listed[0].start)):
            either |= bool(joint["either"])
        elif listed:
            yield listed, either
            listed, either = [], False
        listed.insert(0, box)
    if listed:
        yield listed, either


def _joint(text: str, start: int, end: int) -> re.Match[str] | None:
    if end - start > _MAX_GAP:
        return None
    gap = _FILLER.sub(" ", re.sub(r"\n *[-*] ", " • ", text[start:end])).strip()
    # One word after a box is taken for its unit, unless it announces a correction.
    return None if re.match("(?i:no|wait|sorry|oops)", gap) else _BETWEEN_PARTS.fullmatch(f"{gap} ")


def closing_brace(text: str, opening: int, limit: int) -> int | None:
    """The index, below `limit`, of the brace that closes the one at `opening`. Escaped braces do not count."""
    depth = 0
    for brace in _BRACE.finditer(text, opening, limit):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return brace.start()
    return None


def marked_statements(text: str) -> Iterator[Statement]:
    """The sentence after each marker such as "the answer is", last first."""
    for marker in _markers(text):
        window = _after_marker(text, marker.end())
        statement = _json_value(window) if '"' in marker[0] else first_sentence(window)
        overflows = not statement.ended and marker.end() + MAX_ANSWER_LENGTH < len(text)
        if statement.sentence and not overflows and not _NUMBERED_LIST.match(window):
            yield statement


def _markers(text: str) -> Iterator[re.Match[str]]:
    """English markers, then those of them that only say what the answer would be in another case, then the others."""
    asides = []
    for marker in reversed(deque(_MARKER.finditer(text), maxlen=_MAX_MATCHES)):
        if "would" in marker[0] and _SUPPOSITION.search(text, max(marker.start() - 200, 0), marker.start()):
            asides.append(marker)
        else:
            yield marker
    yield from asides
    yield from reversed(deque(translated_markers.find(text), maxlen=_MAX_MATCHES))


def _after_marker(text: str, end: int) -> str:
    r"""The text after the marker that ends at `end`. A brace is skipped only if it closes, say, `\textbf{Answer:`."""
    window = text[end : end + MAX_ANSWER_LENGTH]
    # A space and then a letter or a digit is by far the most common case, and needs no pattern.
    window = window[1:] if window[:1] == " " and window[1:2].isalnum() else _LEAD_IN.sub("", window, count=1)
    if window.startswith("}") and _OPEN_COMMAND.search(text, max(end - 100, 0), end):
        return _LEAD_IN.sub("", window.lstrip("}"), count=1)
    return window


def has_marker(text: str) -> bool:
    return _first_marker(text) is not None


def _first_marker(text: str) -> re.Match[str] | None:
    return _MARKER.search(text) or next(iter(translated_markers.find(text)), None)


def ends_before_answer(text: str) -> bool:
    """Whether `text` ends with a marker or an empty box, so that the announced answer never came."""
    ending = text[-100:]
    end = len(ending.rstrip(" \n:：*_$"))
    found = (*_MARKER.finditer(ending), *translated_markers.find(ending), *_BOX.finditer(ending))
    return any(each.end() >= end for each in found)


def without_marker(text: str) -> str:
    """Remove everything up to the end of the first marker, so that "The answer is 5" becomes "5"."""
    marker = _first_marker(text)
    return _after_marker(text, marker.end()) if marker else text


def _json_value(text: str) -> Statement:
    value = _JSON_VALUE.match(text)
    return Statement(re.sub(r'\\(["\\])', r"\1", value[1] or value[2] or "").strip() if value else "", True, True)


def first_sentence(text: str) -> Statement:
    for end in _SENTENCE_END.finditer(text):
        if not end["within"]:
            sentence, rest = text[: end.start()], text[end.start() :]
            decimal_point = rest == "." and sentence[-1:].isdigit()  # A final "12." may be the start of "12.5".
            alone = end[0].startswith("<") or not any(map(str.isalnum, rest.partition("\n\n")[0]))
            return Statement(sentence.strip(), not decimal_point, alone, rest)
    return Statement(text.strip(), False, True)
