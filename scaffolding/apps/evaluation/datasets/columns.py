"""Finds the columns that hold the question, the gold answer, the id and the choices. Each of these is a role."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase
from unicodedata import normalize

from scaffolding.apps.evaluation.datasets.table import QuestionFileError

# Each role has groups of normalized names. An earlier group wins over a later one, and two matches within one group are
# an error.
_KNOWN_NAMES = {
    "question": (
        "question problem questiontext problemtext problemstatement",
        "questions problems prompt query input instruction q",
        "text",
    ),
    "answer": (
        "answer gold goldanswer finalanswer correctanswer expectedanswer referenceanswer groundtruth answerkey",
        "answers expected target reference",
        "label",
        "solution output a",
    ),
    "id": ("id", "uniqueid uid uuid questionid problemid taskid qid"),
    "choices": ("choices options",),
}


@lru_cache(maxsize=1024)
def normalized_name(name: str) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKC", name).casefold()) or name.strip()


@dataclass(frozen=True)
class Columns:
    """The columns found for each role. A list holds every spelling of one name, since JSON rows may differ in them."""

    question: list[str]
    answer: list[str]
    id: list[str]
    choices: list[str]  # Each cell of this column holds all of a question's choices.
    lettered: list[str]  # Alternatively, each choice has its own column: A, B, C and so on.


@dataclass(frozen=True)
class ColumnOverrides:
    """The columns that the user named with flags. Other roles are found by their known names."""

    question: str | None = None
    answer: str | None = None
    id: str | None = None

    def roles_in(self, cells: Iterable[str]) -> int:
        """Count the roles that a row would fill if it were the header. It is 0 unless one of them is the question."""
        names = {normalized_name(cell) for cell in cells if len(cell) < 200}
        filled = [any(names & group for group in self._groups(role)) for role in _KNOWN_NAMES]
        return sum(filled) if filled[0] else 0

    def fills_a_role(self, name: str) -> bool:
        return any(normalized_name(name) in group for role in _KNOWN_NAMES for group in self._groups(role))

    def resolve(self, names: Sequence[str]) -> Columns:
        """Assign the file's column `names` to roles. A column that the user named cannot also fill another role."""
        free = [
            name
            for name in names
            if normalized_name(name) not in map(normalized_name, filter(None, vars(self).values()))
        ]
        lettered = _lettered(free)
        free = [name for name in free if name not in lettered]
        found = {role: self._find(role, names if getattr(self, role, None) else free, names) for role in _KNOWN_NAMES}
        return Columns(**found, lettered=lettered)

    def missing(self, role: str, names: Iterable[str]) -> str:
        """Return the error message for a role that has no column."""
        listed = f"{', '.join(f'{name!r:.40}' for name in names if name):.400}"
        if given := getattr(self, role):
            return f"--{role}-column is {given!r}, and the columns are {listed}."
        return f"no column has a usual name for the {role}. Name one with --{role}-column; the columns are {listed}."

    def _groups(self, role: str) -> list[set[str]]:
        given = getattr(self, role, None)
        return [{normalized_name(given)}] if given else [set(group.split()) for group in _KNOWN_NAMES[role]]

    def _find(self, role: str, free: Sequence[str], names: Sequence[str]) -> list[str]:
        given: str | None = getattr(self, role, None)
        if given and given in names:
            return [given]
        for group in self._groups(role):
            found = [name for name in free if normalized_name(name) in group]
            if len(set(map(normalized_name, found))) > 1:
                advice = "Remove one." if role == "choices" else f"Choose with --{role}-column."
                raise QuestionFileError(f"the {role} could be in {' or '.join(map(repr, found))}. {advice}")
            if found:
                return found
        if given or role == "question":
            raise QuestionFileError(self.missing(role, names))
        return []


def _lettered(names: Sequence[str]) -> list[str]:
    """Return the columns A, B, C and so on, or "option A" or "choice A", if there are at least three."""
    by_letter = {re.sub("^(option|choice)", "", normalized_name(name)): name for name in names}
    count = next((index for index, letter in enumerate(ascii_lowercase) if letter not in by_letter), 26)
    return [by_letter[letter] for letter in ascii_lowercase[:count]] if count > 2 else []
