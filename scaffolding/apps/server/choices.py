"""Turns a worker's deltas into the chunks of a response's choices, and trims stop strings from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt, ToolCall
from scaffolding.types.stop_strings import trailing_stop
from scaffolding.types.tasks import Delta


class TokenLogprob(NamedTuple):
    token_text: str
    logprob: float
    alternatives: Sequence[tuple[str, float]]


@dataclass(slots=True)
class ChoiceChunk:
    """New output of one choice. A stream sends each chunk, and a whole response sends them merged."""

    index: int  # This is the choice's index in the response.
    text: str = ""
    tokens: list[TokenLogprob] = field(default_factory=list)  # It is empty unless the request asked for logprobs.
    token_ids: list[int] | None = None
    prefix_ids: Sequence[int] | None = None
    # Only the last chunk of a choice sets the remaining fields.
    finish_reason: str | None = None
    stop_reason: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tally: dict[str, Any] | None = None

    @property
    def empty(self) -> bool:
        return not (self.text or self.tokens or self.token_ids or self.finish_reason) and self.prefix_ids is None


class StopTrimmer:
    """Removes the final stop string from streamed text. Workers keep it, but OpenAI's clients expect it gone.

    Any suffix that could be the start of a stop string is held back until later text decides.
    """

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._keep = keep  # With `keep`, the text passes unchanged and only the matched string is reported.
        self._held = ""

    def push(self, text: str) -> str:
        """Take the next part of the text, and return what is now safe to send."""
        pending = self._held + text
        at = max(0, len(pending) - self._longest)
        while at < len(pending) and not any(stop.startswith(pending[at:]) for stop in self._stops):
            at += 1
        self._held = pending[at:]
        return text if self._keep else pending[:at]

    def end(self, *, stopped: bool) -> tuple[str, str | None]:
        """Return the remaining text, and the stop string that ended it. If several end together, the longest wins."""
        matched = trailing_stop(self._held, self._stops) if stopped else None
        return "" if self._keep else self._held.removesuffix(matched or ""), matched


def chunk_of(index: int, delta: Delta, trimmer: StopTrimmer, *, ids: bool, max_tool_calls: int | None) -> ChoiceChunk:
    logprobs = delta.logprobs or ()
    token_texts, alternatives = delta.token_texts or [""] * len(logprobs), delta.top_logprobs or [()] * len(logprobs)
    chunk = ChoiceChunk(index, trimmer.push(delta.text), list(map(TokenLogprob, token_texts, logprobs, alternatives)))
    if ids:
        chunk.token_ids = None if delta.token_ids is None else list(delta.token_ids)
        chunk.prefix_ids = delta.prefix_ids
    if delta.finish_reason:
        rest, chunk.stop_reason = trimmer.end(stopped=delta.finish_reason == "stop")
        chunk.text += rest
        chunk.tool_calls = delta.tool_calls[:max_tool_calls]
        ended = "tool_calls" if chunk.tool_calls else "stop"
        chunk.finish_reason = "length" if delta.finish_reason in ("length", "pruned") else ended
    return chunk


def continuation_delta(start: Prompt | Candidate, end: Candidate) -> Delta:
    """Return what `end` generated beyond `start`, as one delta."""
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


def merge_chunks(chunks: Sequence[ChoiceChunk]) -> ChoiceChunk:
    """Merge all the chunks of one choice, for a response that is not streamed."""
    last = chunks[-1]
    ids = [chunk.token_ids for chunk in chunks if chunk.token_ids is not None]
    return ChoiceChunk(
        last.index,
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.tokens],
        [token for some in ids for token in some] if ids else None,
        next((chunk.prefix_ids for chunk in chunks if chunk.prefix_ids is not None), None),
        last.finish_reason,
        last.stop_reason,
        last.tool_calls,
        last.tally,
    )
