"""Grouping a vote's answers by equivalence without blocking the event loop."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from scaffolding.answers import tool_calls
from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.json_values import Json
from scaffolding.answers.kinds import BuiltinKind, Calls, Kind, resolve_kind
from scaffolding.answers.math import symbolic, units
from scaffolding.answers.math.stated_unit import with_unit
from scaffolding.concurrency import in_thread
from scaffolding.types.candidate import Candidate, tagged_text


async def group(kind: Kind, answers: Sequence[str | None]) -> list[list[int]]:
    """Group the indices of equivalent answers, in order of first appearance. None belongs to no group.

    Equivalence is not transitive: 5 equals both 5 cm and 5 km, and 35% both 35 and 0.35. An answer that fits several
    groups joins the one whose own answer is most common, or first as a string. So the order of the samples, which is
    chance, never changes who votes together.
    """
    counts = Counter(answer for answer in answers if answer is not None)
    label_of = await _group_labels(kind, counts)
    groups: dict[Hashable, list[int]] = {}
    for index, answer in enumerate(answers):
        if answer is not None:
            groups.setdefault(label_of[answer], []).append(index)
    return list(groups.values())


def voted_answers(kind: Kind, candidates: Iterable[Candidate]) -> list[str | None]:
    """What each candidate votes for: its answer, with the unit that extraction took from a plain number."""
    if (kind.text if isinstance(kind, Calls) else kind) is not resolve_kind("math"):
        return [each.answer for each in candidates]
    return [each.answer and with_unit(each.answer, tagged_text(each)) for each in candidates]


async def _group_labels(kind: Kind, counts: Mapping[str, int]) -> Mapping[str, Hashable]:
    """One label for each distinct answer. Answers in the same group get the same label."""
    if len(counts) < 2:
        return dict.fromkeys(counts, 0)
    if isinstance(kind, BuiltinKind):
        return await _label_forms({answer: kind.canonical_form(answer) for answer in counts}, counts)
    if isinstance(kind, Json):
        return {answer: kind.key(answer) for answer in counts}
    if isinstance(kind, Calls):
        in_words = {answer: count for answer, count in counts.items() if not tool_calls.is_literal(answer)}
        label_of = await _group_labels(kind.text, in_words)
        return {answer: (label_of[answer],) if answer in label_of else answer for answer in counts}
    ordered = sorted(counts, key=lambda answer: (-counts[answer], answer))
    return dict(zip(ordered, await _label_in_thread(kind, ordered), strict=True))


async def _label_forms(forms: Mapping[str, CanonicalForm], counts: Mapping[str, int]) -> Mapping[str, Hashable]:
    """Group by value, and then divide each group by unit."""
    votes = Counter[Hashable]()
    for answer, form in forms.items():
        votes[form.key] += counts[answer]

    def precedence(answer: str) -> tuple[bool, bool, int, str]:
        # The answers that say most lead the groups, so that a vaguer one cannot unite two that differ: 35 comes before
        # 35%, and x = 5 before 5.
        form = forms[answer]
        return bool(form.aliases), "=" not in form.latex, -votes[form.key], answer

    index = _GroupIndex()
    values = {answer: await index.assign(forms[answer]) for answer in sorted(forms, key=precedence)}
    if not any(form.unit for form in forms.values()):
        return values
    stated: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for answer, value in values.items():
        stated[value][forms[answer].unit] += counts[answer]
    leaders = {value: _leading_units(unit_counts) for value, unit_counts in stated.items()}
    return {answer: (value, leaders[value][forms[answer].unit]) for answer, value in values.items()}


def _leading_units(counts: Counter[str]) -> dict[str, str]:
    """For each unit, the most definite and then most common one that it may stand for."""
    ordered = sorted(counts, key=lambda unit: (units.vagueness(unit), -counts[unit], unit))
    return {
        unit: next(other for other in ordered if units.compatible(unit, other)) if units.vagueness(unit) else unit
        for unit in ordered
    }


class _GroupIndex:
    """The first member, or leader, of each group, in hash tables. Only formulas are compared pair by pair."""

    def __init__(self) -> None:
        self._count = 0
        self._by_key: dict[Hashable, int] = {}  # Every member's, so that one value is never divided.
        self._by_alias: dict[Hashable, int] = {}
        self._algebraic: list[tuple[int, CanonicalForm]] = []  # The leaders that are rationals or formulas.
        self._formulas: list[tuple[int, CanonicalForm]] = []

    async def assign(self, form: CanonicalForm) -> int:
        """The index of the group that `form` joins. It starts a new group if no leader is equivalent to it."""
        if form.key not in self._by_key:
            self._by_key[form.key] = await self._find(form)
        return self._by_key[form.key]

    async def _find(self, form: CanonicalForm) -> int:
        matches = [self._by_alias.get(form.key), *map(self._by_key.get, form.aliases)]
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
        label = self._count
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
