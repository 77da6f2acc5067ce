"""`Lark`: collects the rules of one grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterator, Mapping

_MAX_CHARACTERS = 5_000_000  # A schema's references can make its grammar far longer than itself.


class SpecialTokens:
    """The tokens that llguidance matches only by id, and never as text. `ids` maps their texts to those ids."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        tokens = map(re.escape, sorted(ids, key=len, reverse=True))
        self._tag = re.compile(f"({'|'.join([*tokens, '<[^<>]+>'])})")

    def split(self, markup: str) -> Iterator[str | int]:
        """The ids and the texts that spell `markup`.

        Every tag is a part of its own. llguidance's lexer never backtracks, so two spellings that begin alike must
        begin with the same parts.
        """
        return (self.ids.get(part, part) for part in self._tag.split(markup) if part)


class Lark:
    def __init__(self, special_tokens: SpecialTokens) -> None:
        self.special_tokens = special_tokens
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by their definitions
        self._count = self._characters = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def markup(self, text: str) -> str:
        """An expression for a format's own text, whose tags may be special tokens."""
        parts = self.special_tokens.split(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in parts)

    def rule(self, *alternatives: str) -> str:
        """The name of a rule. An empty alternative matches no text."""
        return self._named("rule", " | ".join(each.strip() or '""' for each in alternatives))

    def terminal(self, definition: str) -> str:
        return self._named("TERMINAL", definition)

    def reserve(self, kind: str = "rule") -> str:
        """A name to `define` later, which lets a rule refer to itself."""
        self._count += 1
        return f"{kind}{self._count}"

    def define(self, name: str, definition: str) -> None:
        self._characters += len(definition)
        if self._characters > _MAX_CHARACTERS:
            raise ValueError(f"its grammar would have more than {_MAX_CHARACTERS:,} characters.")
        self._lines.append(f"{name}: {definition}")

    def _named(self, kind: str, definition: str) -> str:
        if (key := f"{kind} {definition}") not in self._names:
            self._names[key] = self.reserve(kind)
            self.define(self._names[key], definition)
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str, ascii_classes: str = "d") -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def escape(text: str) -> str:
    """A regex for `text`. Python's `re.escape` also escapes characters that Rust's syntax does not let one escape."""
    return re.sub(r"[\\^$.|?*+()[\]{}]", r"\\\g<0>", text)


def without(*texts: str) -> str:
    """A terminal's expression for any text that contains none of `texts`."""
    return f"~{regex('(?s:.*(' + '|'.join(map(escape, texts)) + ').*)')}"
