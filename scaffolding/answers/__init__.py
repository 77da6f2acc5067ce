"""Extracts the final answer from a sample, and decides whether two answers are equivalent."""

from scaffolding.answers.json_values import Json
from scaffolding.answers.kinds import Calls, Kind, KindLike, extract_answer, resolve_kind
from scaffolding.answers.undecided import Undecided, track_undecided
from scaffolding.errors import ConfigError

__all__ = ["Calls", "Json", "Kind", "Undecided", "equivalent", "extract", "track_undecided"]


def extract(text: str, kind: KindLike = "math") -> str | None:
    """The final answer that `text` gives, or None if it gives none."""
    _require_string("text", text)
    return extract_answer(resolve_kind(kind), text, cut_off=False)


def equivalent(a: str | None, b: str | None, kind: KindLike = "math") -> bool:
    """Whether two answers are the same. None means no answer, and equals nothing.

    With a built-in kind this is symmetric and thread-safe, and load delays the verdict but never changes it. Formulas
    that take over a second of CPU time count as different; `track_undecided` shows when that happened.
    """
    rules = resolve_kind(kind)
    if a is None or b is None:
        return False
    _require_string("a", a)
    _require_string("b", b)
    return bool(rules.equivalent(a, b))


def _require_string(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise ConfigError(f"`{name}` must be a string, not {type(value).__name__}.")
