"""The weighted vote that several methods end with."""

import math
from collections.abc import Sequence

from scaffolding.controllers.common.requirements import vote_weight
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate, best


async def weighted_winner(ctx: Context, candidates: Sequence[Candidate]) -> Candidate:
    """The best-scored candidate of the answer whose scores add up highest, carrying all of `candidates`.

    Without a reward, scores are mean log-probabilities, and a weight is their exponential: the geometric mean of the
    tokens' probabilities. A reward's scores are used as they are, and must not be negative. A score of NaN has no
    vote, and ties go to the first launched. If nobody votes, the highest score wins.
    """
    scored = [each for each in candidates if vote_weight(ctx, each) is not None]

    def total(group: list[Candidate]) -> float:
        return math.fsum(vote_weight(ctx, each) or 0.0 for each in group)

    return best(max(await ctx.group(scored), key=total, default=candidates)).among(candidates)
