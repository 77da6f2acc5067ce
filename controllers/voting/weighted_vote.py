from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.common.requirements import vote_weight
from scaffolding.controllers.common.scores import weighted_winner
from scaffolding.controllers.sample import Sample
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class WeightedVote:
    """Run `controller` `n` times and return the answer whose rewards add up highest.

    This is the weighted best-of-N of Hugging Face's search-and-learn. Rewards must not be negative. Without a reward,
    a sample weighs the geometric mean of its tokens' probabilities.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 8

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return await weighted_winner(ctx, await ctx.gather(self._scored, [prompt] * self.n, **ctx.for_scoring))

    async def _scored(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        scored = await ctx.score(await ctx.run(self.controller, prompt))
        vote_weight(ctx, scored)  # a negative reward is refused now, and not once all have been paid for
        return scored
