"""Grouping a vote's answers by equivalence without blocking the event loop."""

import asyncio
import threading
from collections.abc import Hashable, Sequence

from scaffolding.answers import tool_calls
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.json_values import Json
from scaffolding.answers.kinds import BuiltinKind, Calls, Kind
from scaffolding.answers.math import symbolic
from scaffolding.concurrency import in_thread


async def group(kind: Kind, answers: Sequence[str | None]) -> list[list[int]]:
    """Group the indices of equivalent answers, in order of first appearance. None belongs to no group.

    Equivalence is not transitive (35% matches both 35 and 0.35), so an answer joins the first group whose first member
    it is equivalent to.
    """
    distinct = list(dict.fromkeys(answer for answer in answers if answer is not None))
    label_of = dict(zip(distinct, await _group_labels(kind, distinct), strict=True))
    groups: dict[Hashable, list[int]] = {}
    for index, answer in enumerate(answers):
        if answer is not None:
            groups.setdefault(label_of[answer], []).append(index)
    return list(groups.values())


async def _group_labels(kind: Kind, distinct: list[str]) -> Sequence[Hashable]:
    """One label for each answer. Answers in the same group get the same label."""
    if len(distinct) < 2:
        return distinct
    if isinstance(kind, BuiltinKind):
        index = _GroupIndex()
        return [await index.assign(kind.canonical_form(answer)) for answer in distinct]
    if isinstance(kind, Json):
        return [kind.key(answer) for answer in distinct]
    if isinstance(kind, Calls):
        in_words = [answer for answer in distinct if not tool_calls.is_literal(answer)]
        label_of = dict(zip(in_words, await _group_labels(kind.text, in_words), strict=True))
        return [(label_of[answer],) if answer in label_of else answer for answer in distinct]
    return await _label_in_thread(kind, distinct)


class _GroupIndex:
    """The first member, or leader, of each group, in hash tables. Only formulas are compared pair by pair."""

    def __init__(self) -> None:
        self._count = 0
        self._by_key: dict[Hashable, int] = {}
        self._by_alias: dict[Hashable, int] = {}
        self._algebraic: list[tuple[int, CanonicalForm]] = []  # The leaders that are rationals or formulas.
        self._formulas: list[tuple[int, CanonicalForm]] = []

    async def assign(self, form: CanonicalForm) -> int:
        """The index of the group that `form` joins. It starts a new group if no leader is equivalent to it."""
        matches = [self._by_alias.get(form.key), *map(self._by_key.get, (form.key, *form.aliases))]
        label = min((match for match in matches if match is not None), default=self._count)
        if form.latex:
            for earlier, leader in self._formulas if form.rational else self._algebraic:
                if earlier >= label:
                    break
                if await asyncio.wrap_future(symbolic.submit(leader.latex, form.latex)):
                    return earlier
        if label == self._count:
            self._add_group(form)
        return label

    def _add_group(self, form: CanonicalForm) -> None:
        label = self._by_key[form.key] = self._count
        self._count += 1
        for alias in form.aliases:
            self._by_alias.setdefault(alias, label)
        if form.latex:
            self._algebraic.append((label, form))
            if not form.rational:
                self._formulas.append((label, form))


async def _label_in_thread(kind: Kind, answers: list[str]) -> list[int]:
    """Run a user's `equivalent` in a thread, since it may be slow. After a cancellation it stops at the next pair."""
    abandoned = threading.Event()
    try:
        return await in_thread(lambda: _label_pairwise(kind, answers, abandoned))
    finally:
        abandoned.set()


def _label_pairwise(kind: Kind, answers: list[str], abandoned: threading.Event) -> list[int]:
    leaders: list[str] = []
    labels: list[int] = []
    for answer in answers:
        for label, leader in enumerate(leaders):
            if abandoned.is_set():
                return []
            if kind.equivalent(leader, answer):
                labels.append(label)
                break
        else:
            labels.append(len(leaders))
            leaders.append(answer)
    return labels
