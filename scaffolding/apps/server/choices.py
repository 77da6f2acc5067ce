"""A choice as it is sent: in pieces for a stream, and as their sum otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt, ToolCall
from scaffolding.types.tasks import Delta


class Token(NamedTuple):
    spelling: str
    logprob: float
    alternatives: Sequence[tuple[str, float]]


@dataclass(slots=True)
class Piece:
    index: int  # of its choice
    text: str = ""
    tokens: list[Token] = field(default_factory=list)  # with log-probabilities only
    token_ids: list[int] | None = None
    prefix_ids: Sequence[int] | None = None
    # On the last piece of a choice:
    finish_reason: str | None = None
    stop_reason: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tally: dict[str, Any] | None = None

    @property
    def empty(self) -> bool:
        return not (self.text or self.tokens or self.token_ids or self.finish_reason) and self.prefix_ids is None


class StopTrimmer:
    """Passes a text through piece by piece, holding back whatever may yet prove to be its final stop string."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._keep = keep  # only find out which string matched
        self._held = ""

    def push(self, text: str) -> str:
        pending = self._held + text
        at = max(0, len(pending) - self._longest)
        while at < len(pending) and not any(stop.startswith(pending[at:]) for stop in self._stops):
            at += 1
        self._held = pending[at:]
        return text if self._keep else pending[:at]

    def end(self, *, stopped: bool) -> tuple[str, str | None]:
        """The rest of the text, and the stop string that ended it: the longest, if several end together."""
        matched = max(filter(self._held.endswith, self._stops), key=len, default=None) if stopped else None
        return "" if self._keep else self._held.removesuffix(matched or ""), matched


def piece_of(index: int, delta: Delta, trimmer: StopTrimmer, *, ids: bool, most_calls: int | None) -> Piece:
    logprobs = delta.logprobs or ()
    spellings, alternatives = delta.token_texts or [""] * len(logprobs), delta.top_logprobs or [()] * len(logprobs)
    piece = Piece(index, trimmer.push(delta.text), list(map(Token, spellings, logprobs, alternatives)))
    if ids:
        piece.token_ids = None if delta.token_ids is None else list(delta.token_ids)
        piece.prefix_ids = delta.prefix_ids
    if delta.finish_reason:
        rest, piece.stop_reason = trimmer.end(stopped=delta.finish_reason == "stop")
        piece.text += rest
        piece.tool_calls = delta.tool_calls[:most_calls]
        ended = "tool_calls" if piece.tool_calls else "stop"
        piece.finish_reason = "length" if delta.finish_reason in ("length", "pruned") else ended
    return piece


def added(start: Prompt | Candidate, end: Candidate) -> Delta:
    """What `end` adds to the turn that it started from."""
    start = start if isinstance(start, Candidate) else Candidate(prompt=start)
    new = prefix = None
    if end.token_ids is not None:
        at = max(0, len(end.token_ids) - (end.tokens - start.tokens)) if start.text or start.tokens else 0
        prefix, new = end.token_ids[:at], end.token_ids[at:]
    return Delta(
        text=end.text.removeprefix(start.text),
        token_ids=new,
        prefix_ids=None if prefix == (start.token_ids or ()) else prefix,
        finish_reason=end.finish_reason or "end",
        tool_calls=end.tool_calls,
    )


def joined(pieces: Sequence[Piece]) -> Piece:
    """All the pieces of one choice as one."""
    last = pieces[-1]
    ids = [piece.token_ids for piece in pieces if piece.token_ids is not None]
    return Piece(
        last.index,
        "".join(piece.text for piece in pieces),
        [token for piece in pieces for token in piece.tokens],
        [token for some in ids for token in some] if ids else None,
        next((piece.prefix_ids for piece in pieces if piece.prefix_ids is not None), None),
        last.finish_reason,
        last.stop_reason,
        last.tool_calls,
        last.tally,
    )
