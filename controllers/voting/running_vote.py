"""A vote that is counted one sample at a time, for the methods that stop early."""

from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate


class RunningVote:
    """Forms the same groups of equivalent answers as `ctx.group`, incrementally.

    A symbolic comparison is slow, so each distinct answer is compared with a group's first member only once.
    """

    def __init__(self, ctx: Context) -> None:
        self.totals: list[float] = []  # The total weight of each group, in order of first appearance.
        self._ctx = ctx
        self._firsts: list[Candidate] = []
        self._group_of_answer: dict[str, int] = {}

    @property
    def leader(self) -> Candidate | None:
        """The first member of the group with the most weight, or None before any vote. The earlier group wins a tie."""
        return self._firsts[self.totals.index(max(self.totals))] if self.totals else None

    async def add(self, candidate: Candidate, weight: float = 1) -> int | None:
        """Count a vote, and return the index of its group. A candidate without an answer abstains."""
        if candidate.answer is None:
            return None
        if candidate.answer not in self._group_of_answer:
            self._group_of_answer[candidate.answer] = await self._find_group(candidate)
        group = self._group_of_answer[candidate.answer]
        self.totals[group] += weight
        return group

    async def _find_group(self, candidate: Candidate) -> int:
        for group, first in enumerate(self._firsts):
            if len(await self._ctx.group([first, candidate])) == 1:
                return group
        self._firsts.append(candidate)
        self.totals.append(0)
        return len(self._firsts) - 1
