"""Which columns hold the question, the gold answer, the id and the choices."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase
from unicodedata import normalize

from scaffolding.apps.evaluation.datasets.table import BadFile

# For each role, groups of names. An earlier group wins over a later one; two names of one group are ambiguous.
_USUAL = {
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
def plain(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKC", name).casefold()) or name.strip()


@dataclass(frozen=True)
class Columns:
    """Each role has the spellings of one name, since the rows of a JSON file may differ in them."""

    question: list[str]
    answer: list[str]
    id: list[str]
    choices: list[str]  # a column of lists
    lettered: list[str]  # or a column for each choice


@dataclass(frozen=True)
class Wanted:
    """The columns that the user named."""

    question: str | None = None
    answer: str | None = None
    id: str | None = None

    def roles_in(self, cells: Iterable[str]) -> int:
        """How many roles a row would fill if it were the header: none unless one is the question."""
        names = {plain(cell) for cell in cells if len(cell) < 200}
        filled = [any(names & group for group in self._groups(role)) for role in _USUAL]
        return sum(filled) if filled[0] else 0

    def fills_a_role(self, name: str) -> bool:
        return any(plain(name) in group for role in _USUAL for group in self._groups(role))

    def among(self, names: Sequence[str]) -> Columns:
        free = [name for name in names if plain(name) not in map(plain, filter(None, vars(self).values()))]
        lettered = _lettered(free)
        free = [name for name in free if name not in lettered]
        found = {role: self._find(role, names if getattr(self, role, None) else free, names) for role in _USUAL}
        return Columns(**found, lettered=lettered)

    def missing(self, role: str, names: Iterable[str]) -> str:
        listed = f"{', '.join(f'{name!r:.40}' for name in names if name):.400}"
        if given := getattr(self, role):
            return f"--{role}-column is {given!r}, and the columns are {listed}."
        return f"no column has a usual name for the {role}. Name one with --{role}-column; the columns are {listed}."

    def _groups(self, role: str) -> list[set[str]]:
        given = getattr(self, role, None)
        return [{plain(given)}] if given else [set(group.split()) for group in _USUAL[role]]

    def _find(self, role: str, free: Sequence[str], names: Sequence[str]) -> list[str]:
        given: str | None = getattr(self, role, None)
        if given and given in names:
            return [given]
        for group in self._groups(role):
            found = [name for name in free if plain(name) in group]
            if len(set(map(plain, found))) > 1:
                advice = "Remove one." if role == "choices" else f"Choose with --{role}-column."
                raise BadFile(f"the {role} could be in {' or '.join(map(repr, found))}. {advice}")
            if found:
                return found
        if given or role == "question":
            raise BadFile(self.missing(role, names))
        return []


def _lettered(names: Sequence[str]) -> list[str]:
    """Columns A, B, C and so on, or "option A" or "choice A"."""
    by_letter = {re.sub("^(option|choice)", "", plain(name)): name for name in names}
    count = next((index for index, letter in enumerate(ascii_lowercase) if letter not in by_letter), 26)
    return [by_letter[letter] for letter in ascii_lowercase[:count]] if count > 2 else []
