"""The canonical form of an answer, which the built-in kinds compare instead of its text."""

from collections.abc import Hashable
from typing import NamedTuple


class CanonicalForm(NamedTuple):
    """Answers with equal keys have one value. Keys are hashable, so a vote need not compare every pair."""

    key: Hashable
    # The keys of other answers that this one also matches. For example, 35% matches both 35 and 0.35.
    aliases: tuple[Hashable, ...] = ()
    latex: str = ""  # The input for Math-Verify. It is empty if the answer is not a formula or a number.
    rational: bool = False  # Two rationals are fully decided by their keys and aliases.
    unit: str = ""  # The key leaves it out, since an answer without a unit equals the same value with any unit.

    def matches(self, other: "CanonicalForm") -> bool:
        """Whether the keys and aliases show the two values to be equal, without symbolic comparison."""
        return self.key == other.key or self.key in other.aliases or other.key in self.aliases

    def needs_algebra(self, other: "CanonicalForm") -> bool:
        """Whether two forms that do not match could still be equivalent, so that Math-Verify has to decide."""
        return bool(self.latex and other.latex) and not (self.rational and other.rational)
