"""Reads CSV and TSV: finds the delimiter and the header row, and then the records."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from scaffolding.apps.evaluation.datasets.columns import ColumnOverrides
from scaffolding.apps.evaluation.datasets.table import QuestionFileError, Table
from scaffolding.workers.common.files import MAX_BYTES

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # A one-column file need not quote its commas, so it is split on a character it lacks.
_HEADER_WITHIN = 50  # The header must be among this many non-empty rows.
# Excel reads the delimiter from a first line such as "sep=;".
_SEP_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)


def read_delimited(text: str, overrides: ColumnOverrides) -> Table:
    # The csv module's field limit is global to the process, and only 128 KiB by default.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    delimiter, start, header = _header(text, overrides)
    body = text.split("\n", start - 1)[-1]
    if len(header) == 1:
        delimiter = _NO_DELIMITER
    try:
        records = list(_records(body, delimiter, start))
    except QuestionFileError:
        # TSV is often written with no quoting at all, and a question may then begin with a quotation mark.
        records = list(_records(body, delimiter, start, quoted=False))
        if delimiter not in ("\t", _NO_DELIMITER) or any(len(cells) != len(header) for _, cells in records):
            raise
    names = [name.strip() for name in header]
    if twice := [name for name in names if name and names.count(name) > 1 and overrides.fills_a_role(name)]:
        raise QuestionFileError(f"two columns are named {twice[0]!r}. Rename one.", start)
    # A spreadsheet pads the header to its widest row, so cells past the last name count as too many as well.
    width = max(index for index, name in enumerate(names) if name) + 1
    table = Table(header_line=start, delimiter=delimiter)
    for line, cells in records[1:]:
        if [cell.strip() for cell in cells] == names:
            continue  # Concatenated files repeat their header.
        if any(cell.strip() for cell in cells[width:]):
            raise QuestionFileError(
                f"it has more cells than the header's {width}. Quote text that holds {delimiter!r}.", line
            )
        table.rows.append((line, dict(zip(names, [*cells, *[""] * len(names)], strict=False))))
    return table


def _header(text: str, overrides: ColumnOverrides) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the row that names the most roles. Rows above it are titles."""
    hint = _SEP_HINT.match(text)
    lines = text[: 2**20].split("\n")
    rows: list[tuple[str, int, list[str]]] = []
    for number, line in islice(((n, line) for n, line in enumerate(lines, 1) if line.strip()), _HEADER_WITHIN):
        if hint and number == 1:
            continue
        for delimiter in hint[1] if hint else _DELIMITERS:
            # A title may have stray quotes, and csv raises ValueError if the hinted delimiter is a quote.
            with suppress(QuestionFileError, ValueError):
                rows += [(delimiter, number, cells) for _, cells in _records(line, delimiter, number)]
    if not rows:
        raise QuestionFileError("it holds no questions.")
    best = max(rows, key=lambda row: (overrides.roles_in(row[2]), -row[1], len(row[2])))
    if not overrides.roles_in(best[2]):
        _, line_number, cells = max(rows, key=lambda row: (sum(map(bool, row[2])) > 1, -row[1], len(row[2])))
        raise QuestionFileError(overrides.missing("question", cells), line_number)
    return best


def _records(text: str, delimiter: str, first_line: int, *, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Yield each non-empty row with the number of the line where it begins."""
    quote = '"' if quoted else None
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        raise QuestionFileError(
            'a quoted cell is not closed where it ends. Write a " inside one as "".', line
        ) from None
