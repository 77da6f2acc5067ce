"""What methods need of their generator and their reward."""

import math

from scaffolding.controllers.sample import Sample
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.candidate import Candidate


def need_generator(ctx: Context, controller: Controller, *, role: str = "generator", continues: bool = False) -> None:
    """Refuse now a worker that would be refused only after the first generations had been paid for."""
    if isinstance(controller, Sample):  # any other may generate with another role, or other options
        ctx.require(role, continues=continues)


def unit_score(ctx: Context, candidate: Candidate, method: object) -> float | None:
    """The score as a number from 0 to 1, or None for NaN."""
    score = _value(ctx, candidate)
    if score is not None and not 0 <= score <= 1:
        raise ConfigError(
            f"{type(method).__name__} needs scores from 0 to 1, and the reward gave {score}. "
            "Pass the reward through a sigmoid, or use BeamSearch or BestOfN, which only compare scores."
        )
    return score


def vote_weight(ctx: Context, candidate: Candidate) -> float | None:
    """The score as a weight of at least 0, or None for NaN."""
    score = _value(ctx, candidate)
    if score is not None and score < 0:
        raise ConfigError(
            f"A weighted vote needs scores of at least 0, and the reward gave {score:g}: agreeing would count against "
            "an answer. Pass the reward through a sigmoid, or choose by the highest score with BestOfN or BeamSearch."
        )
    return score


def _value(ctx: Context, candidate: Candidate) -> float | None:
    """Without a reward, the score is a mean log-probability, and becomes a probability."""
    score = candidate.score
    if score is None or math.isnan(score):
        return None
    return math.exp(min(score, 0.0)) if ctx.for_scoring else score
