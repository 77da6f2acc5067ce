"""Grouping a vote's answers by equivalence without blocking the event loop."""

import asyncio
import threading
from collections.abc import Hashable, Sequence

from scaffolding.answers import tool_calls
from scaffolding.answers.canonical_form import Form
from scaffolding.answers.json_values import Json
from scaffolding.answers.kinds import BuiltinKind, Calls, Kind
from scaffolding.answers.math import symbolic
from scaffolding.concurrency import in_thread


async def group(kind: Kind, answers: Sequence[str | None]) -> list[list[int]]:
    """Indices of equivalent answers, in order of first appearance. None belongs to no group.

    Equivalence is not transitive, so an answer joins the first group whose first member it is equivalent to.
    """
    distinct = list(dict.fromkeys(answer for answer in answers if answer is not None))
    place_of = dict(zip(distinct, await _places(kind, distinct), strict=True))
    groups: dict[Hashable, list[int]] = {}
    for index, answer in enumerate(answers):
        if answer is not None:
            groups.setdefault(place_of[answer], []).append(index)
    return list(groups.values())


async def _places(kind: Kind, distinct: list[str]) -> Sequence[Hashable]:
    """For each answer, a label that its group shares."""
    if len(distinct) < 2:
        return distinct
    if isinstance(kind, BuiltinKind):
        leaders = _Leaders()
        return [await leaders.place(kind.form(answer)) for answer in distinct]
    if isinstance(kind, Json):
        return [kind.key(answer) for answer in distinct]
    if isinstance(kind, Calls):
        worded = [answer for answer in distinct if not tool_calls.is_literal(answer)]
        place_of = dict(zip(worded, await _places(kind.text, worded), strict=True))
        return [(place_of[answer],) if answer in place_of else answer for answer in distinct]
    return await _place_in_thread(kind, distinct)


class _Leaders:
    """The first member of each group, indexed so that only formulas are compared pair by pair."""

    def __init__(self) -> None:
        self._count = 0
        self._by_key: dict[Hashable, int] = {}
        self._by_alias: dict[Hashable, int] = {}
        self._algebraic: list[tuple[int, Form]] = []  # rationals and formulas
        self._formulas: list[tuple[int, Form]] = []

    async def place(self, form: Form) -> int:
        """The number of the group that `form` joins or founds."""
        matches = [self._by_alias.get(form.key), *map(self._by_key.get, (form.key, *form.aliases))]
        place = min((match for match in matches if match is not None), default=self._count)
        if form.latex:
            for earlier, leader in self._formulas if form.rational else self._algebraic:
                if earlier >= place:
                    break
                if await asyncio.wrap_future(symbolic.submit(leader.latex, form.latex)):
                    return earlier
        if place == self._count:
            self._found(form)
        return place

    def _found(self, form: Form) -> None:
        place = self._by_key[form.key] = self._count
        self._count += 1
        for alias in form.aliases:
            self._by_alias.setdefault(alias, place)
        if form.latex:
            self._algebraic.append((place, form))
            if not form.rational:
                self._formulas.append((place, form))


async def _place_in_thread(kind: Kind, answers: list[str]) -> list[int]:
    """A user's comparisons may be slow. Once nobody waits for them, they stop at the next pair."""
    abandoned = threading.Event()
    try:
        return await in_thread(lambda: _place_pairwise(kind, answers, abandoned))
    finally:
        abandoned.set()


def _place_pairwise(kind: Kind, answers: list[str], abandoned: threading.Event) -> list[int]:
    leaders: list[str] = []
    places: list[int] = []
    for answer in answers:
        for place, leader in enumerate(leaders):
            if abandoned.is_set():
                return []
            if kind.equivalent(leader, answer):
                places.append(place)
                break
        else:
            places.append(len(leaders))
            leaders.append(answer)
    return places
