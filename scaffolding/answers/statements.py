r"""Finds where a sample states its answer: in a `\boxed{}`, or after a marker such as "the answer is".

It also finds the reasoning blocks, which never hold the answer. This code runs on the event loop for every sample, so
it must take linear time. That is why the patterns use possessive quantifiers and bounded repeats.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

# An answer of more characters than this is not parsed, which bounds the cost of every pattern that reads one.
MAX_ANSWER_LENGTH = 1000
# A sample that is stuck in a loop may hold any number of boxes or markers, so only the last few are examined.
_MAX_MATCHES = 32

# Each tag that opens a reasoning block, in lower case, and the tag that closes it.
_REASONING_TAGS = {
    f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "scratchpad")
} | {
    "<seed:think>": "</seed:think>",
    "[think]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis": "<|channel|>final",
}
_CLOSING_TAGS = {closer.lower() for closer in _REASONING_TAGS.values()}
_BOX_TOKENS = {"<|begin_of_box|>": "\\boxed{", "<|end_of_box|>": "}"}
# A reasoning tag, or a special token such as <|im_end|>.
_TAG = re.compile(
    "|".join(f"{re.escape(tag[0])}(?ai:{re.escape(tag[1:])})" for tag in sorted([*_REASONING_TAGS, *_CLOSING_TAGS]))
    + r"|<(?:\|\w{1,30}\||｜[\w▁]{1,30}｜|/s|eos|end_of_turn)>"
)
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
    rf"""answer{_ANSWER} | Answer{_ANSWER} | ANSWER{_ANSWER} | 答案[是为:：]
  | Ans\.?: | ANS: | Final\ [Rr]esult[*_]{{0,3}}(?::|\ is\b)
  | A:(?<![^\n]A:) (?![^\n]{{0,300}}+\n{{1,2}}B:)      # at the start of a line, and not heading a list of options
  | \#\#\#\#(?<!\#{{5}})(?!\#)                         # GSM8K's marker, but not a Markdown heading:
    (?!\ ?\**\d{{1,2}}[.)]\ \S) (?!\ ?\**[A-Za-z][^\n]{{0,300}}+\s{{1,9}}+\S)
    """,
    re.VERBOSE,
)
# Punctuation, markup and filler between a marker and the answer itself.
_LEAD_IN = re.compile(
    r"(?:[\s:：]|[*_}]{1,3}(?=[\s:])|>(?<=\n>)|-(?<=\n-) |```\w*+\n|, (?:therefore|thus|then|hence),|~~[^~\n]++~~)*+"
)
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*+)"|(\[[^]]*+\]|(?!null)[^,}\n"]++(?=[,}\n]))')
# The group `within` consumes formulas and abbreviations, whose full stops and line breaks do not end a sentence.
_SENTENCE_END = re.compile(
    r"""(?P<within>
        \$\$[^$]*+\$\$ | \\\[(?:[^\\]|\\[^][])*+\\\]                        # displayed formulas span lines
      | \\begin\{(?P<environment>[a-z]++\*?)\}(?s:.*?)\\end\{(?P=environment)\}
      | \\right\. | \b(?i:[ap]\.m\.) | \b(?:Mrs?|Ms|Dr|St|Mt|Rs)\. | \b[A-Z][a-z]++\ [A-Z]\.(?=\ [A-Z])
    )
  | \n | 。 | (?i:</(?:final_)?answer>) | \.(?=[*_"'”]*+(?:\s|$))""",
    re.VERBOSE,
)
_NUMBERED_LIST = re.compile(r"\**1\.\**\ [^\n]++\n(?s:.*?)^\**2\.", re.MULTILINE)


class Box(NamedTuple):
    start: int
    content: str | None  # None if the box is never closed.


class Statement(NamedTuple):
    """The sentence that follows a marker."""

    sentence: str
    ended: bool  # The sentence is complete, so further tokens could not have extended it.
    alone: bool  # Nothing else follows it in its paragraph.


def without_reasoning(text: str) -> str:
    """Remove the reasoning blocks, closed or not, and special tokens such as `<|im_end|>`."""
    if "<" not in text and "[" not in text:
        return text
    kept: list[str] = []
    position, reasoning = 0, False
    for tag in _TAG.finditer(text):
        if not reasoning:
            kept.append(text[position : tag.start()])
        name = tag[0].lower()
        # A closing tag with no opening one means that the chat template opened the block in the prompt.
        if name in _CLOSING_TAGS and not reasoning:
            kept.clear()
        if name in _REASONING_TAGS or name in _CLOSING_TAGS:
            reasoning = name in _REASONING_TAGS
        elif name in _BOX_TOKENS and not reasoning:
            kept.append(_BOX_TOKENS[name])
        position = tag.end()
    if not reasoning:
        kept.append(text[position:])
    return "\n".join(kept)


def missing_tag(text: str) -> str | None:
    """The closing tag that `text` lacks, if it opened a reasoning block and ends inside it."""
    last = _last_block_tag(text)
    return _REASONING_TAGS.get(last[0].lower()) if last else None


def reasoning_end(text: str) -> int:
    """The index just past the last reasoning block. It is 0 without one, and `len(text)` if the block is open."""
    last = _last_block_tag(text)
    return 0 if not last else last.end() if last[0].lower() in _CLOSING_TAGS else len(text)


def _last_block_tag(text: str) -> re.Match[str] | None:
    tags = [tag for tag in _TAG.finditer(text) if tag[0].lower() in _REASONING_TAGS or tag[0].lower() in _CLOSING_TAGS]
    return tags[-1] if tags else None


def boxes(text: str, cut_off: bool) -> Iterator[Box]:
    r"""Each `\boxed` and `\fbox`, last first."""
    if "oxed" not in text and "\\f" not in text:  # This test is many times faster than the regex.
        return
    limit = len(text)
    for box in reversed(deque(_BOX.finditer(text), maxlen=_MAX_MATCHES)):
        if text.startswith("{", box.end()):
            # The search stops at the following box, which keeps the total time linear. The caller has already rejected
            # that box.
            close = closing_brace(text, box.end(), limit)
            yield Box(box.start(), None if close is None else text[box.end() + 1 : close])
        elif (word := _UNBRACED.match(text, box.end(), limit)) and not (cut_off and word.end() == len(text)):
            yield Box(box.start(), word[0].rstrip(".,"))
        limit = box.start()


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
    for marker in reversed(deque(_MARKER.finditer(text), maxlen=_MAX_MATCHES)):
        window = _LEAD_IN.sub("", text[marker.end() : marker.end() + MAX_ANSWER_LENGTH], count=1)
        statement = _json_value(window) if '"' in marker[0] else _first_sentence(window)
        overflows = not statement.ended and marker.end() + MAX_ANSWER_LENGTH < len(text)
        if statement.sentence and not overflows and not _NUMBERED_LIST.match(window):
            yield statement


def has_marker(text: str) -> bool:
    return _MARKER.search(text) is not None


def ends_before_answer(text: str) -> bool:
    """Whether `text` ends with a marker or an empty box, so that the announced answer never came."""
    ending = text[-100:].rstrip(" \n:：*_$")
    return any(found.end() >= len(ending) for each in (_MARKER, _BOX) for found in each.finditer(text[-100:]))


def without_marker(text: str) -> str:
    """Remove everything up to the end of the first marker, so that "The answer is 5" becomes "5"."""
    marker = _MARKER.search(text)
    return _LEAD_IN.sub("", text[marker.end() :], count=1) if marker else text


def _json_value(text: str) -> Statement:
    value = _JSON_VALUE.match(text)
    return Statement(re.sub(r'\\(["\\])', r"\1", value[1] or value[2] or "").strip() if value else "", True, True)


def _first_sentence(text: str) -> Statement:
    for end in _SENTENCE_END.finditer(text):
        if not end["within"]:
            sentence, rest = text[: end.start()], text[end.start() :]
            decimal_point = rest == "." and sentence[-1:].isdigit()  # A final "12." may be the start of "12.5".
            alone = end[0].startswith("<") or not any(map(str.isalnum, rest.partition("\n\n")[0]))
            return Statement(sentence.strip(), not decimal_point, alone)
    return Statement(text.strip(), False, True)
