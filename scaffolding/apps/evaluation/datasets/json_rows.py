"""Reads JSON Lines, and the common layouts of a table in JSON, keeping each row's line number for errors."""

import json
import re
from collections.abc import Iterator
from typing import Any

from scaffolding.apps.evaluation.datasets.columns import ColumnOverrides
from scaffolding.apps.evaluation.datasets.table import JsonNumber, QuestionFileError, Table

_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=JsonNumber, strict=False)
_GAP = re.compile(r"[\s,:]*")  # This matches the separators between two values.


def read_json(text: str, overrides: ColumnOverrides) -> Table:
    values = list(_values(text, 0))
    if len(values) == 1:
        at, document = values[0]
        if isinstance(document, list):
            values = list(_values(text, at + 1))
        elif isinstance(document, dict):
            if (rows := _by_column(document, overrides)) is not None:
                return Table(list(enumerate(rows, 1)), unit="row")
            if not overrides.roles_in(key for key, value in document.items() if not isinstance(value, list | dict)):
                values = _inside(text, at) or values
    table, line, counted = Table(), 1, 0
    for at, value in values:
        line, counted = line + text.count("\n", counted, at), at
        if type(value) is not str and not isinstance(value, dict):
            raise QuestionFileError('a row must be an object, such as {"question": "..."}, or a string.', line)
        table.rows.append((line, value if isinstance(value, dict) else {"question": value}))
    return table


def _values(text: str, at: int) -> Iterator[tuple[int, Any]]:
    """Yield each value with its offset, from `at` to the end of the file or of the enclosing array or object."""
    inner = at > 0
    while (at := _skip(text, at)) < len(text) and not (inner and text[at] in "]}"):
        try:
            value, end = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # The parser notices a truncated row only on the next line, so the error names the row's first line.
            whole_file = text[at] == "[" or text.startswith("{\n", at)
            line = error.lineno if whole_file else text.count("\n", 0, at) + 1
            place = f", at column {error.colno}" if line == error.lineno else ""
            raise QuestionFileError(f"it is not valid JSON: {error.msg.removesuffix(' at')}{place}.", line) from None
        except RecursionError:
            raise QuestionFileError("its JSON is nested too deeply.", text.count("\n", 0, at) + 1) from None
        yield at, value
        at = end


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _inside(text: str, at: int) -> list[tuple[int, Any]]:
    """Return the rows of `{"data": [row, ...]}` or of `{"an id": row, ...}`, with their offsets."""
    parts = list(_values(text, at + 1))
    members = [(key, start, value) for (_, key), (start, value) in zip(parts[::2], parts[1::2], strict=True)]
    lists = [(key, start) for key, start, value in members if isinstance(value, list) and value and _is_row(value[0])]
    if len(lists) > 1:
        raise QuestionFileError(
            f"the questions could be in {' or '.join(repr(key) for key, _ in lists)}. Save one by itself."
        )
    if lists:
        return list(_values(text, lists[0][1] + 1))
    if all(_is_row(value) for _, _, value in members):
        return [(start, {"id": key} | value) for key, start, value in members]
    return []


def _by_column(document: dict[str, Any], overrides: ColumnOverrides) -> list[dict[str, object]] | None:
    """Return the rows of `{"question": [...], "answer": [...]}`, or None for another layout.

    Pandas writes each column as an object keyed by row index, which is accepted too.
    """
    columns = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells
        for name, cells in document.items()
        if isinstance(cells, list | dict)
    }
    questions = next((cells for name, cells in columns.items() if overrides.roles_in([name])), None)
    if not questions or any(map(_is_row, questions.values())):
        return None
    for name, cells in columns.items():
        if cells.keys() != questions.keys() and overrides.fills_a_role(name):
            raise QuestionFileError(
                f"it has {len(questions)} questions and {len(cells)} values of {name!r}, which do not pair."
            )
    return [{name: cells.get(index) for name, cells in columns.items()} for index in questions]


def _is_row(value: object) -> bool:
    return isinstance(value, dict)
