from dataclasses import dataclass

from scaffolding.answers.statements import boxes, without_reasoning
from scaffolding.controllers.common.requirements import vote_weight
from scaffolding.controllers.common.scores import weighted_winner
from scaffolding.controllers.search.step_search import Paths, StepSearch
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context
from scaffolding.types.base import check_count
from scaffolding.types.candidate import Candidate, best, ranked
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True, kw_only=True)
class DVTS(StepSearch):
    """Diverse verifier tree search (Beeching, Tunstall and Rush, 2024; huggingface/search-and-learn).

    Each of `n // branching` independent subtrees samples `branching` steps a round and follows the best, until that
    one has finished or boxed an answer. The last rounds of all subtrees then hold a vote weighted by score.
    """

    branching: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("branching", self.branching)
        if self.n % self.branching:
            raise ConfigError(f"n must be a multiple of branching, got n={self.n} and branching={self.branching}")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        subtrees = await ctx.gather(self._subtree, [prompt] * (self.n // self.branching))
        return await weighted_winner(ctx, [path for subtree in subtrees for path in subtree.candidates])

    async def _subtree(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        given = _boxed(prompt.text) if isinstance(prompt, Candidate) else []
        paths = Paths(self, ctx, prompt, complete=lambda path: _boxed(path.text) != given)
        leader = paths.root
        while order := ranked(grown := await paths.grow([leader] * self.branching)):
            vote_weight(ctx, order[-1])  # a negative reward is refused now, and not once the search has been paid for
            leader = order[0]
            if not paths.can_grow(leader):
                # The last number of an unfinished path is not its answer.
                return best([ctx.finish(path, "pruned") if paths.can_grow(path) else path for path in grown])
        return best(paths.answers())


def _boxed(text: str) -> list[str]:
    return [box.content for box in boxes(without_reasoning(text), cut_off=True) if box.content]
