"""Which generation a candidate came from, so that a trace shows a search with no help from its controller."""

from typing import TypeAlias

from scaffolding.tracing.span import Span
from scaffolding.types.candidate import ORIGIN, Candidate
from scaffolding.types.prompt import Prompt

# The generation, the turn's text as it left that generation, and the length of the part that was there before it.
Origin: TypeAlias = tuple[Span, str, int]

# Characters. A controller may build each prompt from its whole path, and the trace must not grow with the square.
_HEAD, _TAIL = 500, 1500
_TWINS = 256  # how many generations with the same text are searched for the nearest


class Lineage:
    """A candidate carries its origin through `append`, `reply` and copies. One built by hand is known by its text."""

    def __init__(self, spans: list[Span]) -> None:
        self._spans = spans
        self._by_text: dict[int, list[Span]] = {}  # by hash: keeping each step's whole path would be quadratic

    def wrote(self, span: Span, text: str) -> None:
        self._by_text.setdefault(hash(text.strip()), []).append(span)

    def source_of(self, candidate: Candidate, user: Span) -> int | None:
        """The generation of this run behind a candidate that `user` got."""
        origin = _origin(candidate, self._spans)
        return origin[0].id if origin else self._writer(candidate.text, user)

    def record_choice(self, span: Span, winner: Candidate) -> None:
        """Note in `span` what its controller returned."""
        span.source = self.source_of(winner, span)
        if winner.candidates:
            sources = [self.source_of(candidate, span) for candidate in winner.candidates]
            span.among = tuple([source for source in sources if source is not None])

    def record_start(self, span: Span, start: Candidate, asked: Prompt | None) -> None:
        """Note in `span` what its generation starts from. `asked` is the run's own prompt."""
        prompt, kept = start.prompt, 0
        if origin := _origin(start, self._spans):
            source, written, before = origin
            kept = _shared(written, start.text)
            span.source, span.offset = source.id, kept - before
        elif (writer := self._writer(start.text, span)) is not None:
            span.source, span.offset, kept = writer, len(self._spans[writer].text), len(start.text)
        elif prompt is not asked and prompt != asked:
            messages = prompt.messages or ()
            span.prompt = clipped(messages[-1].content if messages else prompt.question)
            if origin := _origin(prompt, self._spans):
                span.source = origin[0].id
            else:
                said = next((turn.content for turn in reversed(messages) if turn.role == "assistant"), "")
                span.source = self._writer(said, span)
        span.inserted = clipped(start.text[kept:])

    def _writer(self, text: str, user: Span) -> int | None:
        """Of the generations that ended with this text, the nearest to `user` in the call tree, and then the latest."""
        twins = self._by_text.get(hash(text.strip()), []) if text.strip() else []
        earlier = [span for span in twins[-_TWINS:] if span.id < user.id or user.kind == "controller"]
        return max(earlier, key=lambda span: (_shared(span.path, user.path), span.id)).id if earlier else None


def source_of(candidate: Candidate, spans: list[Span]) -> int | None:
    """The generation among `spans` that a candidate carries as its origin."""
    origin = _origin(candidate, spans)
    return origin[0].id if origin else None


def _origin(value: Candidate | Prompt, spans: list[Span]) -> Origin | None:
    origin: Origin | None = value.__dict__.get(ORIGIN)
    if origin and origin[0].id < len(spans) and spans[origin[0].id] is origin[0]:  # or else it is another run's
        return origin
    return None


def _shared(one: str | tuple[int, ...], other: str | tuple[int, ...]) -> int:
    """The length of the common prefix."""
    if other[: len(one)] == one:
        return len(one)
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def clipped(text: str) -> str:
    return text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]} […] {text[-_TAIL:]}"
