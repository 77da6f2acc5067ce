"""An answer reduced to what comparison needs."""

from collections.abc import Hashable
from typing import NamedTuple


class Form(NamedTuple):
    """Keys and aliases are hashable so that a vote can be counted without comparing every pair."""

    key: Hashable
    aliases: tuple[Hashable, ...] = ()  # keys of other answers that this one may stand for: 35% for 35 and for 0.35
    latex: str = ""  # what Math-Verify would be shown; empty if algebra has nothing to say about this answer
    rational: bool = False

    def matches(self, other: "Form") -> bool:
        """Whether the two are equivalent on sight."""
        return self.key == other.key or self.key in other.aliases or other.key in self.aliases

    def needs_algebra(self, other: "Form") -> bool:
        """Whether two forms that do not match may still be equivalent."""
        return bool(self.latex and other.latex) and not (self.rational and other.rational)
