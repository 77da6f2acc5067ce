import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from scaffolding.controllers.common.arguments import check_number
from scaffolding.controllers.common.requirements import unit_score
from scaffolding.controllers.search.pipeline import Pipeline
from scaffolding.controllers.search.step_search import Paths, StepSearch
from scaffolding.errors import BudgetExceeded
from scaffolding.runtime.context import Context
from scaffolding.types.base import check_count, check_type
from scaffolding.types.candidate import Candidate, best, ranked
from scaffolding.types.prompt import Prompt


@dataclass(eq=False)
class _Node:
    path: Candidate  # its parent's, until its own step is written
    parent: "_Node | None" = None
    depth: int = 0
    children: list["_Node"] = field(default_factory=list)  # only those that can grow, so no descent is wasted
    pending: int = 0  # children in flight
    visits: int = 0  # counted at launch, which steers the next descents away from work in flight
    value: float = 0.0

    def lineage(self) -> Iterator["_Node"]:
        node: _Node | None = self
        while node:
            yield node
            node = node.parent

    def leaf(self, exploration: float) -> "_Node":
        node = self
        while node.children and not node.pending:
            log = math.log(node.visits)
            bounds = [each.value / each.visits + exploration * math.sqrt(log / each.visits) for each in node.children]
            node = node.children[bounds.index(max(bounds))]
        return node


@dataclass(frozen=True, kw_only=True)
class MCTS(StepSearch):
    """Monte Carlo tree search over steps, with the UCT rule (Kocsis and Szepesvári, 2006).

    Until `n` nodes have been tried: descend to a leaf by mean score + `exploration` * sqrt(ln(parent's visits) /
    visits), give it `branching` children, and add each one's score to its ancestors. A child's score is that of a
    `rollout` to the end of the answer, or else that of its own text. The best-scored complete answer wins. Scores are
    from 0 to 1. Up to `batch` leaves are expanded at once.
    """

    n: int = 16
    branching: int = 2
    exploration: float = math.sqrt(2)
    rollout: bool = True
    batch: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("branching", self.branching)
        check_count("batch", self.batch)
        check_number("exploration", self.exploration, zero=True)
        check_type("rollout", self.rollout, bool)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        paths = Paths(self, ctx, prompt)
        root = _Node(paths.root)
        async with Pipeline[_Node]() as pipeline:
            while True:
                left = 0 if pipeline.out_of_budget else self.n - pipeline.launched
                room = len(pipeline) <= (self.batch - 1) * self.branching
                if left and room and not (leaf := root.leaf(self.exploration)).pending:
                    for _ in range(min(self.branching, left)):
                        child = _child_of(leaf)
                        simulate = partial(self._simulate, paths=paths, node=child)
                        pipeline.launch(child, ctx.run(simulate, leaf.path, **ctx.for_scoring))
                elif pipeline:
                    child, scored = await pipeline.oldest()
                    _back_up(child, unit_score(ctx, scored, self) if scored else None, paths)
                else:
                    break
        results = pipeline.results()
        paths.finished += [path for path in results if not paths.can_grow(path)]
        if root.children and not ranked(paths.finished):
            await paths.grow([root.leaf(exploration=0).path], last=True)
        return best(paths.finished or results)

    async def _simulate(self, ctx: Context, _: Prompt | Candidate, *, paths: Paths, node: _Node) -> Candidate:
        """Write the node's step, and return the scored text that gives the node its value."""
        node.path = end = await paths.step(ctx, node.path, last=node.depth == self.max_steps)
        if self.rollout and paths.can_grow(node.path):
            with suppress(BudgetExceeded):  # the step alone may still be the best so far
                end = await paths.step(ctx, node.path, last=True)
        scored = await ctx.score(end)
        if end is node.path:
            node.path = scored
        return scored


def _child_of(leaf: _Node) -> _Node:
    child = _Node(leaf.path, leaf, leaf.depth + 1)
    leaf.pending += 1
    for node in child.lineage():
        node.visits += 1
    return child


def _back_up(child: _Node, score: float | None, paths: Paths) -> None:
    """A child that failed or scored NaN is dropped, and stays a visit that earned nothing."""
    assert child.parent
    child.parent.pending -= 1
    if score is not None:
        for node in child.lineage():
            node.value += score
        if paths.can_grow(child.path):
            child.parent.children.append(child)
