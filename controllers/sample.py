from dataclasses import dataclass

from scaffolding.candidate import Candidate
from scaffolding.context import Context
from scaffolding.prompt import Prompt


@dataclass(frozen=True)
class Sample:
    """One generation: the baseline, and what the other methods repeat unless they are given something else."""

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return await ctx.generate(prompt)
