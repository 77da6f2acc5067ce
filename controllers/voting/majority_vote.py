from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.sample import Sample
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class MajorityVote:
    """Run `controller` `n` times and return the most common answer: self-consistency (Wang et al., 2022).

    Equivalent answers count together, a sample without one abstains, and a tie goes to the answer launched first.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 8

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        candidates = await ctx.gather(self.controller, [prompt] * self.n)
        largest = max(await ctx.group(candidates), key=len, default=candidates)
        return largest[0].among(candidates)
