"""Picks the reader for a file's format, and turns the table's rows into questions."""

import codecs
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import TypeVar

from scaffolding.apps.evaluation.datasets import cells
from scaffolding.apps.evaluation.datasets.columns import ColumnOverrides, Columns
from scaffolding.apps.evaluation.datasets.decoding import decode, non_ascii_words
from scaffolding.apps.evaluation.datasets.delimited import read_delimited
from scaffolding.apps.evaluation.datasets.json_rows import read_json
from scaffolding.apps.evaluation.datasets.parquet import read_parquet
from scaffolding.apps.evaluation.datasets.recorded import without_samples
from scaffolding.apps.evaluation.datasets.table import QuestionFileError, Table
from scaffolding.apps.terminal import say
from scaffolding.errors import ConfigError
from scaffolding.workers.common.files import read_bytes

T = TypeVar("T")

_JSON = re.compile(r'\s*(\{\s*"|\[\s*[]{"])')
_DECIMAL_COMMA_NUMBER = re.compile(r"[-+−]?(\d+|[1-9]\d{0,2}([.\s]\d{3})+)(,\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NUMBER_LIST = re.compile(r"\d, ?-?\d")
_DECIMAL_POINT_OR_LATEX = re.compile(r"\d\.\d|\\")


@dataclass(frozen=True)
class Question:
    id: str  # It is unique in the file. Without an id column, it is the question's number from 1.
    text: str
    gold: str | None
    line: int  # This is the line where the row begins, or the row's number in a columnar format.
    gold_with_unit: str | None = None  # It is set if a worked solution gives a unit to a gold answer that has none.


def read_questions(
    path: str | os.PathLike[str],
    *,
    question_column: str | None = None,
    answer_column: str | None = None,
    id_column: str | None = None,
    encoding: str | None = None,
) -> list[Question]:
    """Read every question of a JSONL, JSON, CSV, TSV or Parquet file, or raise `ConfigError` at the first problem.

    Without `encoding`, a text file's encoding is detected. One that is not Unicode is reported on stderr.
    """
    file, overrides = Path(path), ColumnOverrides(question_column, answer_column, id_column)
    try:
        return _questions(_table(file, overrides, encoding), overrides)
    except QuestionFileError as error:
        raise ConfigError(f"{file}{error}") from None


def _table(file: Path, overrides: ColumnOverrides, encoding: str | None) -> Table:
    data = without_samples(file) or read_bytes(file)
    if data.startswith(b"PAR1"):
        if encoding is not None:
            raise QuestionFileError("it is Parquet, whose text is always UTF-8. Drop --encoding.")
        return read_parquet(data, overrides)
    text, encoding = decode(data, encoding)
    if not codecs.lookup(encoding).name.startswith("utf") and (words := non_ascii_words(text)):
        say(f"Read {file} as {encoding}, with text such as {', '.join(words)}. If that is garbled, give --encoding.")
    named_json = file.name.lower().removesuffix(".gz").endswith((".json", ".jsonl", ".ndjson"))
    return read_json(text, overrides) if named_json or _JSON.match(text) else read_delimited(text, overrides)


def _questions(table: Table, overrides: ColumnOverrides) -> list[Question]:
    rows = [(line, row) for line, row in table.rows if any(value not in (None, "") for value in row.values())]
    if not rows:
        raise QuestionFileError("it holds no questions.")
    try:
        columns = overrides.resolve(list(dict.fromkeys(name for _, row in rows for name in row)))
    except QuestionFileError as error:
        raise QuestionFileError(error.reason, table.header_line) from None
    questions: dict[str, Question] = {}
    for number, (line, row) in enumerate(rows, 1):
        try:
            question = _question(row, columns, number, line)
        except ValueError as error:
            raise QuestionFileError(f"{error}.", line, table.unit) from None
        first = questions.setdefault(question.id, question)
        # A recording has a row for each run, and a question may have been run several times.
        again = isinstance(row.get("samples"), list) and first == replace(question, line=first.line)
        if first is not question and not again:
            reason = f"the id {question.id!r:.60} is also on {table.unit} {first.line}."
            raise QuestionFileError(f"{reason} Make ids unique, or choose another --id-column.", line, table.unit)
    listed = list(questions.values())
    if table.delimiter not in (";", "\t"):
        return listed
    written = [_cell(row, columns.answer, "answer", cells.text_of) for _, row in rows]
    return _with_decimal_points(listed, written, semicolons=table.delimiter == ";")


def _question(row: dict[str, object], columns: Columns, number: int, line: int) -> Question:
    if not (text := _cell(row, columns.question, "question", cells.text_of)):
        raise ValueError(f"there is no question in {columns.question[0]!r}. Fill it in, or remove the row")
    with_unit = None
    if columns.choices:
        choices = _cell(row, columns.choices, "choices", cells.choices_of)
    else:
        choices = cells.choices_of([row.get(name) for name in columns.lettered])
    if shown := [choice for choice in choices.values() if choice]:
        gold = _cell(row, columns.answer, "answer", lambda value: cells.letter_of(value, choices))
        text += "\n\n" + "\n".join(map("{}. {}".format, ascii_uppercase, shown))
    else:
        gold = _cell(row, columns.answer, "answer", cells.gold_of)
        with_unit = _cell(row, columns.answer, "answer", lambda value: cells.gold_with_unit(value, gold))
    name = _cell(row, columns.id, "id", cells.text_of) or (f"#{number}" if columns.id else str(number))
    return Question(name, text, gold or None, line, with_unit)


def _cell(row: dict[str, object], spellings: list[str], role: str, read: Callable[[object], T]) -> T:
    present = [name for name in spellings if name in row]
    if len(present) > 1:
        raise ValueError(f"the {role} could be in {' or '.join(map(repr, present))}. Choose with --{role}-column")
    try:
        return read(row[present[0]] if present else None)
    except ValueError as error:
        raise ValueError(f"the {role} {error}") from None


def _with_decimal_points(questions: list[Question], written: list[str], *, semicolons: bool) -> list[Question]:
    """Convert gold answers with decimal commas, such as 1234,5 or 1.234,5, to 1234.5.

    A spreadsheet in a locale with decimal commas separates its cells with semicolons or tabs. Other programs use those
    delimiters with decimal points, so the whole answer column decides which convention the file follows.
    """
    numbers = {q.id: q for q, cell in zip(questions, written, strict=True) if _DECIMAL_COMMA_NUMBER.fullmatch(cell)}
    with_comma = [question for question in numbers.values() if "," in (question.gold or "")]
    others = [cell for cell in written if not _DECIMAL_COMMA_NUMBER.fullmatch(cell)]
    if not with_comma or any(map(_DECIMAL_POINT_OR_LATEX.search, others)):
        return questions
    decimals = [question.gold for question in with_comma if not _THOUSANDS.fullmatch(question.gold or "")]
    if not semicolons:
        # Tabs say nothing of the locale, so 1,250 stays a thousand, and 1,2 stays a list if the column has other lists.
        if not decimals or any(map(_NUMBER_LIST.search, others)):
            return questions
        say(f"Read answers such as {decimals[0]} as decimal numbers. In a list, put a space after each comma.")
    if not decimals:
        first = with_comma[0]
        readings = " or ".join((first.gold or "").replace(",", mark) for mark in ("", "."))
        raise QuestionFileError(f"the answer {first.gold} could be {readings}. Write it as one of these.", first.line)
    return [
        replace(q, gold=re.sub(r"[.\s]", "", q.gold or "").replace(",", ".")) if q.id in numbers else q
        for q in questions
    ]
