"""A vote that is counted one sample at a time."""

from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate


class Poll:
    """Forms the same groups as `ctx.group`, but compares each spelling with a group's first member only once."""

    def __init__(self, ctx: Context) -> None:
        self.totals: list[float] = []  # the weight of each group, in order of first appearance
        self._ctx = ctx
        self._firsts: list[Candidate] = []
        self._places: dict[str, int] = {}

    @property
    def leader(self) -> Candidate | None:
        """The first member of the heaviest group, if anyone has voted. A tie goes to the earlier group."""
        return self._firsts[self.totals.index(max(self.totals))] if self.totals else None

    async def add(self, candidate: Candidate, weight: float = 1) -> int | None:
        """Count a vote, and return the number of its group. A candidate without an answer abstains."""
        if candidate.answer is None:
            return None
        if candidate.answer not in self._places:
            self._places[candidate.answer] = await self._place(candidate)
        place = self._places[candidate.answer]
        self.totals[place] += weight
        return place

    async def _place(self, candidate: Candidate) -> int:
        for place, first in enumerate(self._firsts):
            if len(await self._ctx.group([first, candidate])) == 1:
                return place
        self._firsts.append(candidate)
        self.totals.append(0)
        return len(self._firsts) - 1
