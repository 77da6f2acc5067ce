"""Splits arguments that stand between tags. Their values are not escaped, so a value may quote the tags."""

import re


class TaggedValues:
    """`key` is a pattern that captures a key and ends where its value begins. `last` may follow the last value."""

    def __init__(self, opener: str, key: str, closer: str, last: str = r"\Z") -> None:
        self._key = re.compile(rf"\s*+{re.escape(opener)}{key}")
        following = rf"(?={re.escape(opener)}|{last}|\Z)"
        self._closed = re.compile(rf"{re.escape(closer)}\s*+{following}")
        self._unclosed = re.compile(following)
        self._closer = closer

    def split(self, body: str, at: int) -> tuple[dict[str, str], int]:
        """The text of each argument from `at` on, and where the last one ends."""
        texts = {}
        while key := self._key.match(body, at):
            if end := self._closed.search(body, key.end()):
                texts[key[1].strip()], at = body[key.end() : end.start()], end.end()
            else:
                return texts | self._split_unclosed(body, at), len(body)
        return texts, at

    def _split_unclosed(self, body: str, at: int) -> dict[str, str]:
        """Where the model has left out closing tags, a value ends at the next tag."""
        texts = {}
        while (key := self._key.match(body, at)) and (end := self._unclosed.search(body, key.end())):
            texts[key[1].strip()], at = body[key.end() : end.start()].partition(self._closer)[0], end.end()
        return texts
