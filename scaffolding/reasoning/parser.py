"""The reasoning parser, which splits a turn into its thought and its final text, whole or as it is streamed.

A tag that the turn only mentions, as in "Models write <think> first", in a code block or in a JSON string, is text.
Parsing takes linear time, because it runs on the event loop for every sample.
"""

import re
from typing import Literal, NamedTuple, TypeAlias

from scaffolding.reasoning.formats import FORMATS, HARMONY, TAGS, ThoughtFormat

# "markup" is a tag, or the whitespace between a tag and the final text. "late closer" is a closing tag without an
# opening one, which shows that the text before it was a thought after all.
PartKind: TypeAlias = Literal["thought", "final", "markup", "late closer"]

_OPENED_BY = {tag.lower(): each for each in FORMATS for tag in (each.opener, *each.other_openers)}
_FRAMING = {tag.lower() for each in FORMATS for tag in each.framing} | {tag.lower() for tag in HARMONY.other_closers}
_PROMPTED = {tag.lower() for each in FORMATS if each.prompted for tag in each.tags}
_PARTIAL_TAGS = {tag[:length].lower() for tag in TAGS for length in range(1, len(tag))}
_LONGEST_TAG = max(map(len, TAGS))
_QUOTES = "`'\"“”‘’()"
_PUNCTUATION = _QUOTES + ".,;:"
_AROUND_A_MENTION = {"``", "''", '""', "“”", "‘’", "()", " .", " ,", " ;", " :", " )"}
_SENTENCE_ENDS = ".!?。！？>]}$*"
# A server that drops special tokens leaves only the names of gpt-oss's channels.
_BARE_ANALYSIS, _BARE_FINAL = re.compile(r"analysis(?=[A-Z])"), "assistantfinal"


def _any_of(tags: list[str]) -> re.Pattern[str]:
    """A pattern for the longest of `tags`. Each branch starts with a literal, so that the search can skip ahead."""
    rests: dict[str, list[str]] = {}
    for tag in sorted(tags, key=lambda tag: (-len(tag), tag)):
        rests.setdefault(tag[0], []).append(re.escape(tag[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?ai:{'|'.join(rest)})" for first, rest in rests.items()))


_TAG = _any_of(list(TAGS))
_CLOSER_OF = {each: _any_of([each.closer, *each.other_closers]) for each in FORMATS}
# The end of a thought that is about to quote its closer, or to repeat a prompt's "<think> </think>". What follows the
# closer cannot help, because a grammar must know at once whether the thought is over.
_BEFORE_A_MENTION = {
    each: re.compile(rf"""(?:[\s(][`"“]|{re.escape(each.opener)} ?(?:\.\.\.|…|and|[\w ]{{1,30}} here)? ?)\Z""")
    for each in FORMATS
}
_THOUGHT_TAIL = 80  # characters, which is enough for those patterns
_TAG_START = re.compile("[<[◁]|to?(?:=|$)")


class Part(NamedTuple):
    kind: PartKind
    text: str


class Turn(NamedTuple):
    """A turn without its markup."""

    thought: str | None  # None if the turn has none. Several thoughts are joined by a blank line.
    final: str
    unclosed: ThoughtFormat | None = None  # the format of the thought in which the turn ends, if it does


def parse_turn(text: str, opener: str = "") -> Turn:
    """Split a whole turn. `opener` is the tag with which the prompt has already opened a thought."""
    if _BARE_FINAL in text or (text[:1] == "a" and _BARE_ANALYSIS.match(text)):
        text = _with_harmony_tokens(text)
    # Every tag holds one of these characters, and looking for them is many times faster than the pattern.
    if not opener and not (("<" in text or "[" in text or "◁" in text) and _TAG.search(text)):
        return Turn(None, text)
    parser = ReasoningParser(opener)
    thoughts: list[str] = []
    finals: list[str] = []
    marked, previous = bool(opener), None
    for kind, part in (*parser.push(text), *parser.flush()):
        if kind == "thought":
            thoughts += [part] if previous == kind else ["\n\n", part]
        elif kind == "final":
            finals += [part] if previous == kind or not finals else ["\n", part]
        else:
            marked = True
            if kind == "late closer":
                thoughts, finals = [*thoughts, "\n\n", *finals], []
        previous = kind
    final = "".join(finals)
    thought = "".join(thoughts).strip() if parser.has_thought else None
    return Turn(thought, final.lstrip() if marked else final, parser.unclosed)


def _with_harmony_tokens(text: str) -> str:
    if not text.startswith("analysis"):
        return text
    return HARMONY.opener + text.removeprefix("analysis").replace(_BARE_FINAL, HARMONY.ending, 1)


class ReasoningParser:
    """Splits one turn as it arrives. The parts that `push` and `flush` return join up to the text that was pushed.

    `opener` is the tag with which the prompt has already opened a thought. With `thinks`, the model is expected to open
    one, so whitespace at the start of the turn is markup.
    """

    def __init__(self, opener: str = "", *, thinks: bool = False) -> None:
        self.unclosed = _OPENED_BY.get(opener.lower())  # the format of the thought that is open now
        self.has_thought = self.unclosed is not None
        self.held = ""  # the end of the text, which more text may turn into a tag
        self._after_markup = thinks
        self._thought_is_blank = True
        self._thought_tail = ""
        # A model that has thought in its own format writes a prompt's tags, such as <reasoning>, as part of its reply.
        self._has_own_thought = bool(self.unclosed and not self.unclosed.prompted)
        self._context = _FinalText()

    @property
    def in_final(self) -> bool:
        """Whether the final text has begun, and no tag has interrupted it."""
        return self.unclosed is None and not self._after_markup and self._context.has_begun

    def push(self, text: str) -> list[Part]:
        return self._parse(self.held + text, more=True)

    def flush(self) -> list[Part]:
        """End the turn, and return what was held."""
        return self._parse(self.held, more=False)

    def _parse(self, text: str, *, more: bool) -> list[Part]:
        parts: list[Part] = []
        at, limit = 0, _start_of_partial_tag(text) if more else len(text)
        while tag := self._next_tag(text, at):
            if tag.start() >= limit:
                break
            self._add_text(parts, text[at : tag.start()])
            at, following = tag.start(), text[tag.end() : tag.end() + 1]
            if more and not following and self.unclosed is None and self._context.has_begun:
                limit = at  # The next character decides whether this is a mention.
                break
            self._add_tag(parts, tag[0], following)
            at = tag.end()
        self._add_text(parts, text[at:limit])
        self.held = text[max(at, limit) :]
        return parts

    def _next_tag(self, text: str, at: int) -> re.Match[str] | None:
        if self.unclosed is None:
            return _TAG.search(text, at)
        # A model may repeat the opener that the prompt wrote.
        tag = _TAG.search(text, at) if self._thought_is_blank else None
        if tag and _OPENED_BY.get(tag[0].lower()) is self.unclosed and not text[at : tag.start()].strip():
            return tag
        return _CLOSER_OF[self.unclosed].search(text, at)

    def _add_text(self, parts: list[Part], text: str) -> None:
        if self.unclosed is None and self._after_markup:
            rest = text.lstrip()
            parts += [Part("markup", text[: len(text) - len(rest)])] if len(rest) < len(text) else []
            text, self._after_markup = rest, not rest
        if not text:
            return
        if self.unclosed is None:
            self._context.add(text)
        else:
            self._thought_is_blank = self._thought_is_blank and text.isspace()
            self._thought_tail = (self._thought_tail + text)[-_THOUGHT_TAIL:]
        parts.append(Part("final" if self.unclosed is None else "thought", text))

    def _add_tag(self, parts: list[Part], tag: str, following: str) -> None:
        opened = _OPENED_BY.get(tag.lower())
        if self._is_text(tag, following):
            self._add_text(parts, tag)
            return
        is_late = self.unclosed is None and opened is None and tag.lower() not in _FRAMING
        if self.has_thought and self._context.has_begun and not following:
            is_late = False  # A second closer that ends the turn is a slip, since no other final text comes after it.
        if opened or is_late:
            self.has_thought = True
            self._has_own_thought |= tag.lower() not in _PROMPTED
        self.unclosed, self._after_markup, self._thought_is_blank, self._thought_tail = opened, True, True, ""
        self._context = _FinalText()
        parts.append(Part("late closer" if is_late else "markup", tag))

    def _is_text(self, tag: str, following: str) -> bool:
        if self.unclosed is not None:
            return bool(_BEFORE_A_MENTION[self.unclosed].search(self._thought_tail))
        if self._has_own_thought and tag.lower() in _PROMPTED:
            return True
        return self._context.mentions(tag, following, after_thought=self.has_thought)


def _start_of_partial_tag(text: str) -> int:
    """Where the longest end of `text` that more text could complete to a tag begins, or `len(text)` if none does."""
    for start in _TAG_START.finditer(text, max(0, len(text) - _LONGEST_TAG)):
        if text[start.start() :].lower() in _PARTIAL_TAGS:
            return start.start()
    return len(text)


class _FinalText:
    """What the final text since the last tag says about whether the next tag is only mentioned."""

    def __init__(self) -> None:
        self.has_begun = False  # It has more than whitespace.
        self._is_json = self._in_code_block = self._mentioned_opener = False
        self._unread: list[str] = []  # Most turns have no further tag, so the text is examined only when one comes.
        self._line = ""  # the last characters of the current line

    def add(self, text: str) -> None:
        if not self.has_begun and not text.isspace():
            self.has_begun, self._is_json = True, text.lstrip()[0] in '{["'
        self._unread.append(text)

    def mentions(self, tag: str, following: str, *, after_thought: bool) -> bool:
        """Whether a tag here is text. `following` is the character after it, or "" at the end of the turn."""
        text, self._unread = "".join(self._unread), []
        self._in_code_block ^= bool(text.count("```") % 2)
        self._line = (self._line + text).rpartition("\n")[2][-_LONGEST_TAG:]
        before, last_mark = self._line[-1:], self._line.rstrip()[-1:]
        if tag.lower() in _OPENED_BY:
            ends_a_word = following.isspace() or following in _PUNCTUATION
            in_sentence = before == " " and last_mark not in _SENTENCE_ENDS and ends_a_word
            # Code such as List<Thought> or scores[think] spells no model's own tag exactly.
            in_name = before.isalnum() and (tag not in TAGS or tag in _PROMPTED)
            in_text = self._is_json or before in _QUOTES or in_sentence or in_name
            mention = self._in_code_block or (bool(last_mark) and in_text)
            self._mentioned_opener |= mention
            return mention
        if self._mentioned_opener or (after_thought and self._in_code_block):
            return True
        quoted = before + following in _AROUND_A_MENTION
        return bool(last_mark) and (self._is_json or quoted or (after_thought and before == " "))
