"""The table that every format's reader returns, and the error that they raise."""

from dataclasses import dataclass, field


class QuestionFileError(Exception):
    """A problem in a question file. `read_questions` puts the file's name before the message."""

    def __init__(self, reason: str, line: int | None = None, unit: str = "line") -> None:
        super().__init__(f": {reason}" if line is None else f", {unit} {line}: {reason}")
        self.reason = reason


class JsonNumber(str):
    """A JSON number kept as its source text, so that no digit is lost."""


@dataclass(frozen=True)
class Table:
    # Each row comes with the number of the line where it begins.
    rows: list[tuple[int, dict[str, object]]] = field(default_factory=list)
    unit: str = "line"  # Errors say "row" for a columnar format, whose rows have no line.
    header_line: int | None = None
    delimiter: str | None = None  # Only CSV and TSV have one.
