"""CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from scaffolding.apps.evaluation.datasets.columns import Wanted
from scaffolding.apps.evaluation.datasets.table import BadFile, Table
from scaffolding.workers.common.files import MAX_BYTES

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # a file of one column need not quote its commas
_HEADER_WITHIN = 50  # rows
_STATED = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)  # Excel's hint


def read_delimited(text: str, wanted: Wanted) -> Table:
    # The limit is the whole process's, and 128 KiB by default.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    delimiter, start, header = _header(text, wanted)
    body = text.split("\n", start - 1)[-1]
    if len(header) == 1:
        delimiter = _NO_DELIMITER
    try:
        records = list(_records(body, delimiter, start))
    except BadFile:
        # TSV is often written with no quoting at all, and a question may then begin with a quotation mark.
        records = list(_records(body, delimiter, start, quoted=False))
        if delimiter not in ("\t", _NO_DELIMITER) or any(len(cells) != len(header) for _, cells in records):
            raise
    names = [name.strip() for name in header]
    if twice := [name for name in names if name and names.count(name) > 1 and wanted.fills_a_role(name)]:
        raise BadFile(f"two columns are named {twice[0]!r}. Rename one.", start)
    # A spreadsheet pads the header to its widest row, so cells past the last name count as too many as well.
    width = max(index for index, name in enumerate(names) if name) + 1
    table = Table(header_line=start, decimal_commas=delimiter == ";")
    for line, cells in records[1:]:
        if [cell.strip() for cell in cells] == names:
            continue  # files that were joined repeat their header
        if any(cell.strip() for cell in cells[width:]):
            raise BadFile(f"it has more cells than the header's {width}. Quote text that holds {delimiter!r}.", line)
        table.rows.append((line, dict(zip(names, [*cells, *[""] * len(names)], strict=False))))
    return table


def _header(text: str, wanted: Wanted) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the row that names the most roles. Any rows above it are titles."""
    stated = _STATED.match(text)
    lines = text[: 2**20].split("\n")
    rows: list[tuple[str, int, list[str]]] = []
    for number, line in islice(((n, line) for n, line in enumerate(lines, 1) if line.strip()), _HEADER_WITHIN):
        if stated and number == 1:
            continue
        for delimiter in stated[1] if stated else _DELIMITERS:
            with suppress(BadFile, ValueError):  # a title may have stray quotes, and the stated delimiter may be one
                rows += [(delimiter, number, cells) for _, cells in _records(line, delimiter, number)]
    if not rows:
        raise BadFile("it holds no questions.")
    best = max(rows, key=lambda row: (wanted.roles_in(row[2]), -row[1], len(row[2])))
    if not wanted.roles_in(best[2]):
        _, line_number, cells = max(rows, key=lambda row: (sum(map(bool, row[2])) > 1, -row[1], len(row[2])))
        raise BadFile(wanted.missing("question", cells), line_number)
    return best


def _records(text: str, delimiter: str, first_line: int, *, quoted: bool = True) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line where it begins."""
    quote = '"' if quoted else None
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error:
        raise BadFile('a quoted cell is not closed where it ends. Write a " inside one as "".', line) from None
