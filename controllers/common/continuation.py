"""An answer that is generated in several pieces, such as the steps of a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from scaffolding.reasoning.parser import parse_turn
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.stop_strings import find_stop

_IN_PIECE = ContextVar("in_piece", default=False)


@contextmanager
def piece(continued: bool = True) -> Iterator[None]:
    """Tell the controllers that run in this block whether a text that reaches `max_tokens` will be continued."""
    token = _IN_PIECE.set(continued or _IN_PIECE.get())
    try:
        yield
    finally:
        _IN_PIECE.reset(token)


def in_piece() -> bool:
    """Whether `max_tokens` is only the size of a piece here, so that reaching it is no failure."""
    return _IN_PIECE.get()


def cut_at_stop(ctx: Context, parent: Candidate, longer: Candidate, stops: tuple[str, ...]) -> Candidate | None:
    """Finish `longer` at the first of `stops` that ends in the text it added to `parent`. Return None if none does.

    A worker matches stop strings against the new text only, so it misses one that straddles two generations.
    """
    end = find_stop(longer.text, stops, seen=len(parent.text))
    return None if end is None else ctx.finish(longer.model_copy(update={"text": longer.text[:end]}), "stop")


def missing_tag(turn: Candidate) -> str | None:
    """The text that would close the thought in which `turn` ends and begin its final text, or None outside one."""
    unclosed = parse_turn(turn.text, turn.thought_opener).unclosed
    return unclosed.ending if unclosed else None
