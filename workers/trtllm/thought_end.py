"""Finds where a turn's final text begins, so that a grammar can start there. The library applies one from the start."""

from scaffolding.reasoning.parser import ReasoningParser
from scaffolding.workers.common.text.detokenizer import TurnStart, Utf8Decoder


class ThoughtEnd:
    """Watches tokens that are sampled without the grammar. The one that begins the final text must be drawn again."""

    def __init__(self, start: TurnStart) -> None:
        self._parser = ReasoningParser(start.opener, thinks=True)
        self._parser.push(start.prefix)
        self._decoder = Utf8Decoder("replace")

    @property
    def passed(self) -> bool:
        return self._parser.in_final

    @property
    def in_thought(self) -> bool:
        return self._parser.unclosed is not None

    @property
    def undecided(self) -> bool:
        """Whether the last tokens may yet turn out to be final text, as "[" may begin "[THINK]" or a JSON array."""
        return not self.in_thought and bool(self._parser.held or self._decoder.getstate()[0])

    def push(self, piece: bytes) -> None:
        self._parser.push(self._decoder.decode(piece))
