"""Which generation a candidate came from, so that a trace shows a search with no help from its controller."""

from scaffolding.tracing.span import Span
from scaffolding.types.candidate import Candidate
from scaffolding.types.origin import Origin
from scaffolding.types.prompt import Prompt

# The characters that a long text keeps at each end. A controller may build each prompt from its whole path, and the
# trace must not grow quadratically.
_HEAD, _TAIL = 500, 1500
_MAX_DUPLICATES = 256  # generations with the same text that are searched for the nearest one


class Lineage:
    """Links the spans of one run into a search tree.

    A candidate carries its `Origin` through `append`, `reply` and copies. One that a controller built by hand has none,
    and is matched to a generation by its text.
    """

    def __init__(self, spans: list[Span]) -> None:
        self._spans = spans
        # The key is a hash, because keeping the whole text of every step would take quadratic memory.
        self._by_text: dict[int, list[Span]] = {}

    def wrote(self, span: Span, text: str) -> None:
        self._by_text.setdefault(hash(text.strip()), []).append(span)

    def source_of(self, candidate: Candidate, user: Span) -> int | None:
        """The id of the generation that wrote `candidate`. `user` is the span that received it."""
        origin = _origin(candidate, self._spans)
        return origin.span_id if origin else self._writer(candidate.text, user)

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
            kept = _common_length(origin.text, start.text)
            span.source, span.offset = origin.span_id, kept - origin.start
        elif (writer := self._writer(start.text, span)) is not None:
            span.source, span.offset, kept = writer, len(self._spans[writer].text), len(start.text)
        elif prompt is not asked and prompt != asked:
            messages = prompt.messages or ()
            span.prompt = clipped(messages[-1].content if messages else prompt.question)
            if origin := _origin(prompt, self._spans):
                span.source = origin.span_id
            else:
                said = next((turn.content for turn in reversed(messages) if turn.role == "assistant"), "")
                span.source = self._writer(said, span)
        span.inserted = clipped(start.text[kept:])

    def _writer(self, text: str, user: Span) -> int | None:
        """Of the generations that ended with this text, the nearest to `user` in the call tree, and then the latest."""
        duplicates = self._by_text.get(hash(text.strip()), []) if text.strip() else []
        earlier = [span for span in duplicates[-_MAX_DUPLICATES:] if span.id < user.id or user.kind == "controller"]
        return max(earlier, key=lambda span: (_common_length(span.path, user.path), span.id)).id if earlier else None


def source_of(candidate: Candidate, spans: list[Span]) -> int | None:
    """The generation among `spans` that a candidate carries as its origin."""
    origin = _origin(candidate, spans)
    return origin.span_id if origin else None


def _origin(value: Candidate | Prompt, spans: list[Span]) -> Origin | None:
    """None if the value has no origin, or if another run wrote it."""
    origin = value._origin
    return origin if origin and origin.span_id < len(spans) and spans[origin.span_id] is origin.span else None


def _common_length(one: str | tuple[int, ...], other: str | tuple[int, ...]) -> int:
    """The length of the common prefix."""
    if other[: len(one)] == one:
        return len(one)
    return next((index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(other))


def clipped(text: str) -> str:
    return text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]} […] {text[-_TAIL:]}"
