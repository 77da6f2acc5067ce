"""What every format is read into."""

from dataclasses import dataclass, field


class BadFile(Exception):
    """A fault in a question file. The reader adds the file's name."""

    def __init__(self, reason: str, line: int | None = None, unit: str = "line") -> None:
        super().__init__(f": {reason}" if line is None else f", {unit} {line}: {reason}")
        self.reason = reason


class Number(str):
    """A JSON number as it was written, so that no digit is lost."""


@dataclass(frozen=True)
class Table:
    rows: list[tuple[int, dict[str, object]]] = field(default_factory=list)  # each with the line where it begins
    unit: str = "line"  # "row" where a format stores columns, and a row has no line
    header_line: int | None = None
    decimal_commas: bool = False  # whether its numbers may have them
