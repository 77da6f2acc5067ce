"""A vote that is counted one sample at a time, for the methods that stop early."""

from dataclasses import dataclass, field

from scaffolding.answers.math.stated_unit import with_unit
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate, tagged_text


@dataclass(eq=False)
class _Component:
    """The votes whose answers are linked by a chain of equivalences. A new vote can regroup only its own component."""

    votes: list[int] = field(default_factory=list)
    answers: int = 0  # distinct ones
    transitive: bool = True  # Every answer equals every other, so the votes are one group.


class RunningVote:
    """Forms the same groups of equivalent answers as `ctx.group`, incrementally.

    A comparison may be slow, so each pair of distinct answers is compared only once, unless equivalence turns out not
    to be transitive. Then the groups depend on the counts, and `ctx.group` forms them again after each vote.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._candidates: list[Candidate] = []  # A vote is an index into this list and the next two.
        self._weights: list[float] = []
        self._group_of: list[int | None] = []  # A group is named by its first vote. None is an abstention.
        self._totals: dict[int, float] = {}
        self._firsts: dict[str, Candidate] = {}  # The first candidate with each distinct answer.
        self._components: dict[str, _Component] = {}

    @property
    def totals(self) -> list[float]:
        """The total weight of each group."""
        return list(self._totals.values())

    @property
    def leader(self) -> Candidate | None:
        """The first member of the group with the most weight, or None before any vote. The earlier group wins a tie."""
        first = max(sorted(self._totals), key=self._totals.__getitem__, default=None)
        return None if first is None else self._candidates[first]

    def unanimous(self, last: int) -> bool:
        """Whether the `last` most recent votes are all in one group."""
        groups = set(self._group_of[-last:])
        return len(groups) == 1 and None not in groups

    async def add(self, candidate: Candidate, weight: float = 1) -> None:
        """Count a vote. A candidate without an answer abstains."""
        vote = len(self._candidates)
        self._candidates.append(candidate.model_copy())  # `_regroup` tells votes apart by identity.
        self._weights.append(weight)
        self._group_of.append(None)
        if candidate.answer is None:
            return
        answer = with_unit(candidate.answer, tagged_text(candidate))  # One number in two units is two answers.
        component = self._components.get(answer) or await self._link(answer, candidate)
        component.votes.append(vote)
        if component.transitive:
            self._count(vote, component.votes[0])
        else:
            await self._regroup(component.votes)

    async def _link(self, answer: str, candidate: Candidate) -> _Component:
        """Merge the components that hold an answer equivalent to this new one."""
        equals = [each for each, first in self._firsts.items() if len(await self._ctx.group([first, candidate])) == 1]
        linked = {self._components[each] for each in equals}
        known = sum(each.answers for each in linked)
        transitive = len(linked) < 2 and len(equals) == known and all(each.transitive for each in linked)
        merged = _Component(sorted(vote for each in linked for vote in each.votes), known + 1, transitive)
        self._firsts[answer] = candidate
        self._components |= {each: merged for each, old in self._components.items() if old in linked} | {answer: merged}
        return merged

    async def _regroup(self, votes: list[int]) -> None:
        vote_of = {id(self._candidates[vote]): vote for vote in votes}
        groups = await self._ctx.group(self._candidates[vote] for vote in votes)
        for vote in votes:
            self._totals.pop(vote, None)
        for members in groups:
            for member in members:
                self._count(vote_of[id(member)], vote_of[id(members[0])])

    def _count(self, vote: int, group: int) -> None:
        self._group_of[vote] = group
        self._totals[group] = self._totals.get(group, 0) + self._weights[vote]
