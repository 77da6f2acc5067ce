"""Rebuilds the turn that the model wrote from a server's thought and content, and ends it at a stop string."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic_core import from_json

from scaffolding.reasoning.formats import FORMATS, THINK, ThoughtFormat
from scaffolding.reasoning.parser import ReasoningParser, parse_turn
from scaffolding.types.sampling import is_constrained
from scaffolding.types.stop_strings import StopMatcher
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.remote.openai.protocol.schema import ChatMessage, ContentPart

_END_TOKEN = re.compile(r"(?:</s>|<[^<>/\s]{1,30}>)$")
_CLOSERS = {each.closer.lower() for each in FORMATS}


class ThoughtSkipped(Exception):
    """The server's grammar began at the first token, and so kept the model from thinking."""


@dataclass(frozen=True, kw_only=True)
class TurnStart:
    """What is known of a turn before the server's response."""

    opener: str = ""  # The tag with which the prompt ends, if it has opened the thought.
    format: ThoughtFormat = THINK  # The tags in which a thought that was parsed out is put back.
    after_opener: str = ""
    thinks: bool = False  # The model is expected to open a thought.
    # Whether the server parses thoughts out of this response. None if no response has shown that yet.
    parsed: bool | None = None
    opener_unknown: bool = False  # The prompt cannot be seen, and may have opened a thought.
    must_think: bool = False  # Raise `ThoughtSkipped` if the turn begins with its final text.
    erased: re.Pattern[str] | None = None  # Special tokens that the server leaves in the text.
    has_end_token: bool = False  # The server leaves the token that ends the turn in the text.


UNKNOWN_START = TurnStart()


def late_opener(text: str) -> str:
    """The opener that the prompt must have written, if `text` closes a thought that it never opened."""
    if not any(map(text.lower().__contains__, _CLOSERS)):  # Every reply comes here, and parsing costs more.
        return ""
    parser = ReasoningParser()
    tag = next((part for part in (*parser.push(text), *parser.flush()) if part.kind != "final"), None)
    if tag is None or tag.kind != "late closer":
        return ""
    return next((each.opener for each in FORMATS if each.closer.lower() == tag.text.lower()), "")


def parts_of(message: ChatMessage) -> Iterator[tuple[bool, str]]:
    """A message's texts in order, each with whether it is thought."""
    if thought := message.reasoning_content or message.reasoning:
        yield True, thought
    if isinstance(message.content, list):
        yield from _parts(message.content, in_thought=False)
    elif content := message.content or message.refusal:
        yield False, content


def _parts(parts: list[ContentPart], *, in_thought: bool) -> Iterator[tuple[bool, str]]:
    for part in parts:
        if isinstance(part.thinking, list):
            yield from _parts(part.thinking, in_thought=True)
        elif text := part.thinking or part.text:
            yield in_thought or bool(part.thinking) or part.type.startswith(("thinking", "reasoning")), text


class TurnText:
    """The new text of one response. With `trusts_stops`, the server alone decides where a stop string matches."""

    def __init__(self, task: GenerateTask, start: TurnStart, *, trusts_stops: bool = False) -> None:
        self.opener = start.opener
        self.stopped = False  # A stop string has matched.
        self.was_parsed = False  # The server has sent a thought apart from the content.
        self.closer_added = False  # We have put back a closer that the server had removed.
        self._task, self._start, self._trusts_stops = task, start, trusts_stops
        self._pieces: list[str] = []
        self._taken = 0  # How many of the pieces have been handed on.
        self._matcher: StopMatcher | None = None
        self._begun = False
        self._held = ""  # Whitespace at the start of the content, which does not yet show whether the model thinks.
        # The format of the thought that the prompt or the prefix leaves open, or that the server is parsing out.
        self._open = parse_turn(task.prefix, start.opener).unclosed if task.prefix or start.opener else None
        self._in_parsed_thought = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def text_has_begun(self) -> bool:
        """Until it has, `opener` may still change."""
        return bool(self._pieces)

    @property
    def has_news(self) -> bool:
        return self._taken < len(self._pieces)

    def take(self) -> str:
        """The text that has not been handed on yet."""
        text, self._taken = "".join(self._pieces[self._taken :]), len(self._pieces)
        return text

    def add_thought(self, text: str) -> None:
        self.was_parsed = True
        if self._open is None and self._task.prefix and not self._begun:
            self._append(text)  # The server's parser has not seen the prefix, in which the thought is over.
            return
        if self._open is None:
            self._open = self._start.format
            if not text.lstrip().startswith(self._open.opener):
                text = self._open.opener + ("" if text[0].isspace() else self._start.after_opener) + text
        self._begun = self._in_parsed_thought = True
        self._append(text)

    def add_content(self, text: str, *, whole: bool = False, ends_turn: bool = False) -> None:
        """Add content, which with `whole` is all of the response's. "" stands for a tool call."""
        if ends_turn and self._start.has_end_token and not text.endswith(self._task.sampling.stop):
            text = _END_TOKEN.sub("", text)
        if self._start.erased:
            text = self._start.erased.sub("", text)
        if not self._begun:
            if text.isspace() and self._start.must_think:
                self._held += text
                return
            text, self._held = self._held + text, ""
            self._begin_with_content(text, whole)
        if self._in_parsed_thought:
            self._close_thought()
        self._append(text)

    def server_stopped(self, stop: str) -> None:
        """Put back the stop string that the server has matched and trimmed, unless it is there already."""
        if not self.stopped and not (self._task.prefix + self.text).endswith(stop):
            self._pieces.append(stop)
        self.stopped = True

    def end(self) -> None:
        """The model has ended its turn by itself."""
        if self._in_parsed_thought:
            thought = self.text.removeprefix(self._open.opener if self._open else "")
            # Under a grammar that starts at the first token, a parser takes the final text for a thought.
            if not self._task.prefix and self._satisfies_grammar(thought):
                if not self._taken:
                    self.opener, self._pieces = "", [thought]
                    return
                self._close_thought()
                self._append(thought)
            else:
                self._close_thought()
        elif self._open and self._start.parsed is None and not self._taken and self.text.strip():
            if not parse_turn(self._task.prefix + self.text, self.opener).unclosed:
                return
            if self._start.opener_unknown:  # The opener was only a guess.
                self.opener = ""
            else:  # A parser has removed the closer with which the model began.
                self._pieces.insert(0, self._open.ending)
                self.closer_added = True

    def _begin_with_content(self, text: str, whole: bool) -> None:
        self._begun = True
        start, first = self._start, text.lstrip()
        opener = (self._open or start.format).opener
        if first and (first.startswith(opener) or opener.startswith(first)):
            return
        if whole and (self._open or start.opener_unknown) and (found := late_opener(text)):
            self.opener = self.opener if self._open else found
        elif start.must_think:
            raise ThoughtSkipped
        elif not self._task.prefix and (not text or is_constrained(self._task.sampling)):
            self.opener, self._open = "", None  # The grammar, or the call, has taken the place of the thought.
        elif self._open and start.parsed:
            self._close_thought()

    def _close_thought(self) -> None:
        ending = self._open.ending if self._open else ""
        self._open, self._in_parsed_thought, self.closer_added = None, False, True
        self._append(ending)

    def _append(self, text: str) -> None:
        if self.stopped or not text:
            return
        task = self._task
        if task.sampling.stop and not self._trusts_stops:
            self._matcher = self._matcher or StopMatcher(
                task.sampling, task.prefix, self.opener, thinks=self._start.thinks
            )
            if (end := self._matcher.push(text)) is not None:
                text, self.stopped = text[:end], True
        self._pieces.append(text)

    def _satisfies_grammar(self, text: str) -> bool:
        sampling = self._task.sampling
        if sampling.json_schema is None:
            # A grammar that waits for the closer cannot end the turn before it has text. Python's `re` is not run on
            # the pattern, since it could take exponential time.
            return sampling.regex is not None
        try:
            from_json(text)
        except ValueError:
            return False
        return True
