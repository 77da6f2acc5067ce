from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.common.arguments import check_role_name, check_share
from scaffolding.controllers.common.overrides import attempt
from scaffolding.controllers.sample import Sample
from scaffolding.errors import ConfigError, ScaffoldingError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class Cascade:
    """Ask a strong model only where a cheap one disagrees with itself (Yue et al., 2023, arXiv:2310.03094).

    The generator runs `controller` `n` times. If a share `agreement` of the `n` give one answer, that is the result.
    Otherwise the role `strong` runs `controller` once; should it fail or give no answer, the cheap vote stands.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 8
    agreement: float = 0.6
    strong: str = "strong"

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)
        check_share("agreement", self.agreement)
        check_role_name("strong", self.strong)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        ctx.require(self.strong, continues=isinstance(prompt, Candidate) and bool(prompt.text))
        try:
            cheap = await ctx.gather(self.controller, [prompt] * self.n)
        except ConfigError:
            raise
        except ScaffoldingError:  # no agreement at all, and nothing to fall back on
            return await ctx.run(self.controller, prompt, role=self.strong)
        votes = max(await ctx.group(cheap), key=len, default=[])
        if len(votes) / self.n >= self.agreement:
            return votes[0].among(cheap)
        if not (strong := await attempt(ctx.run(self.controller, prompt, role=self.strong))):
            return (votes or cheap)[0].among(cheap)
        return (votes[0] if votes and strong.answer is None else strong).among([*cheap, strong])
