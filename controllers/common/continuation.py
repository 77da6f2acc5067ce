"""An answer that is generated in several pieces, such as the steps of a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from scaffolding.reasoning.parser import parse_turn
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.sampling import split_stops
from scaffolding.types.stop_strings import StopMatcher, trailing_stop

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


def cut_at_stop(ctx: Context, parent: Candidate, longer: Candidate) -> Candidate | None:
    """Finish `longer` at the first stop string of `ctx` that ends in the text it added to `parent`, if one does.

    A worker matches stop strings against the new text only, so it misses one that straddles two generations.
    """
    if not ctx.sampling.stop:
        return None
    seen = len(parent.text)
    start = max(0, seen - max(map(len, ctx.sampling.stop)) + 1)
    matcher = StopMatcher(ctx.sampling, longer.text[:start], longer.thought_opener)
    matcher.push(longer.text[start:seen])  # A stop string that ends here has been passed already.
    end = matcher.push(longer.text[seen:])
    return None if end is None else ctx.finish(longer.model_copy(update={"text": longer.text[: seen + end]}), "stop")


def ends_at_stop(ctx: Context, turn: Candidate) -> bool:
    """Whether `turn` ends with a stop string of `ctx`, in a place where that string counts."""
    if not trailing_stop(turn.text, ctx.sampling.stop):
        return False
    anywhere, in_final = split_stops(ctx.sampling)
    if trailing_stop(turn.text, anywhere):
        return True
    parsed = parse_turn(turn.text, turn.thought_opener)
    return not parsed.unclosed and bool(trailing_stop(parsed.final, in_final))


def own_stop(ctx: Context, *stops: str) -> dict[str, Any]:
    """The sampling options that add a controller's own stop strings, which see the thought, to those of `ctx`."""
    return {"stop": (*ctx.sampling.stop, *stops), "stop_in_thought": (*ctx.sampling.stop_in_thought, *stops)}


def missing_tag(turn: Candidate) -> str | None:
    """The text that would close the thought in which `turn` ends and begin its final text, or None outside one."""
    unclosed = parse_turn(turn.text, turn.thought_opener).unclosed
    return unclosed.ending if unclosed else None
