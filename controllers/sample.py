from dataclasses import dataclass

from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One generation: the baseline, and what the other methods repeat unless they are given something else.

    `temperature` replaces the run's, so that greedy decoding can stand beside a vote in one evaluation.
    """

    temperature: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None:
            Sampling(temperature=self.temperature)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        if self.temperature is None:
            return await ctx.generate(prompt)
        return await ctx.generate(prompt, temperature=self.temperature)
