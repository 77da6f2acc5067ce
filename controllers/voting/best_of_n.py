from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.sample import Sample
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate, best
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class BestOfN:
    """Run `controller` `n` times and return the candidate that the reward scores highest (Cobbe et al., 2021)."""

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 8

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return best(await ctx.gather(self._scored, [prompt] * self.n, **ctx.for_scoring))

    async def _scored(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return await ctx.score(await ctx.run(self.controller, prompt))
