"""Stop-string matching. The stop string that ends first wins, and it stays in the text."""

from collections.abc import Iterable
from typing import TypeVar

from scaffolding.reasoning.parser import ReasoningParser
from scaffolding.types.sampling import Sampling, split_stops

Text = TypeVar("Text", str, bytes)


def find_stop(text: Text, stops: Iterable[Text], *, seen: int = 0) -> int | None:
    """The index just past the first of `stops` to end in `text`, or None.

    `seen` is the length of the text that was searched before. A match may begin in that part, but must end after it.
    """
    ends = [at + len(stop) for stop in stops if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0]
    return min(ends, default=None)


def trailing_stop(text: str, stops: Iterable[str]) -> str | None:
    """The longest of `stops` that `text` ends with, or None."""
    return max(filter(text.endswith, stops), key=len, default=None)


class StopMatcher:
    """Finds where a generation stops, as its text arrives. Only `Sampling.stop_in_thought` can stop it in a thought.

    `prefix` is the turn so far, which is not searched. `opener` and `thinks` are as for `ReasoningParser`.
    """

    def __init__(self, sampling: Sampling, prefix: str = "", opener: str = "", *, thinks: bool = False) -> None:
        self._anywhere, self._in_final = split_stops(sampling)
        self._longest = max(map(len, sampling.stop), default=0)
        self._tail = ""  # the end of the new text, in which a match may have begun
        self._final_tail = ""  # likewise, of the final text that the parser has released
        self._parser = ReasoningParser(opener, thinks=thinks)
        if self._in_final:
            self._parser.push(prefix)

    def push(self, text: str) -> int | None:
        """Add text. If it completes a stop string, return how many of its characters come before the stop's end."""
        ends = [self._match_in_final(text)] if self._in_final else []
        if self._anywhere:
            window, seen = self._tail + text, len(self._tail)
            self._tail = window[-self._longest :]
            ends += [end - seen] if (end := find_stop(window, self._anywhere, seen=seen)) is not None else []
        return min((end for end in ends if end is not None), default=None)

    def _match_in_final(self, text: str) -> int | None:
        parser = self._parser
        at, ends = -len(parser.held), []  # `at` is where the next part starts, relative to `text`.
        for kind, part in parser.push(text):
            if kind == "final" and (end := self._match(part)) is not None:
                ends.append(at + end)
            self._final_tail = (self._final_tail + part)[-self._longest :] if kind == "final" else ""
            at += len(part)
        # Held text is nearly always text after all, and waiting to be sure would let the model write past the stop.
        if parser.in_final and (end := self._match(parser.held)) is not None:
            ends.append(at + end)
        return max(0, ends[0]) if ends else None

    def _match(self, text: str) -> int | None:
        seen = len(self._final_tail)
        end = find_stop(self._final_tail + text, self._in_final, seen=seen)
        return None if end is None else end - seen
