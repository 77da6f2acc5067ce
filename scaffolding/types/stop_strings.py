"""Stop-string matching. The stop string that ends first wins, and it stays in the text."""

from collections.abc import Iterable
from typing import TypeVar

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
