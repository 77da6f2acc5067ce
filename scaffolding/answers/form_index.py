"""Finds the canonical forms that may equal a given one, without going through them all."""

from collections import defaultdict
from collections.abc import Hashable

from scaffolding.answers.canonical_form import CanonicalForm
from scaffolding.answers.comparer import Comparer


class FormIndex:
    """Forms in hash tables, by key, alias and fingerprint. Each is known by its position. Units are ignored."""

    def __init__(self, comparer: Comparer) -> None:
        self.forms: list[CanonicalForm] = []
        self._by_key: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._by_alias: defaultdict[Hashable, list[int]] = defaultdict(list)
        self._rationals = _FingerprintIndex(comparer)
        self._formulas = _FingerprintIndex(comparer)

    def add(self, form: CanonicalForm) -> None:
        position = len(self.forms)
        self.forms.append(form)
        self._by_key[form.key].append(position)
        for alias in form.aliases:
            self._by_alias[alias].append(position)
        if form.latex:
            (self._rationals if form.rational else self._formulas).add(position, form.latex)

    def matching(self, form: CanonicalForm) -> list[int]:
        """The forms whose keys and aliases show them to equal `form`."""
        by_key = [position for key in (form.key, *form.aliases) for position in self._by_key.get(key, ())]
        return by_key + self._by_alias.get(form.key, [])

    async def similar(self, form: CanonicalForm) -> list[int]:
        """The forms that Math-Verify may find equal to `form`, in order."""
        if not form.latex:
            return []
        found = await self._formulas.meeting(form.latex)
        return sorted(found if form.rational else found | await self._rationals.meeting(form.latex))


class _FingerprintIndex:
    """Fingerprints are taken at the first search, so a vote on rationals alone never starts Math-Verify."""

    def __init__(self, comparer: Comparer) -> None:
        self._comparer = comparer
        self._entries: list[tuple[int, str]] = []
        self._indexed = 0
        self._by_label: defaultdict[str, list[int]] = defaultdict(list)
        self._by_sought: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, position: int, formula: str) -> None:
        self._entries.append((position, formula))

    async def meeting(self, formula: str) -> set[int]:
        for position, earlier in self._entries[self._indexed :]:
            if fingerprint := await self._comparer.fingerprint(earlier):
                for label in fingerprint.labels:
                    self._by_label[label].append(position)
                for label in fingerprint.sought:
                    self._by_sought[label].append(position)
            self._indexed += 1
        if not self._entries or not (fingerprint := await self._comparer.fingerprint(formula)):
            return set()
        return set().union(
            *(self._by_label.get(label, ()) for label in fingerprint.sought),
            *(self._by_sought.get(label, ()) for label in fingerprint.labels),
        )
