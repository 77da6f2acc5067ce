import heapq
import math
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from itertools import count
from typing import Annotated

from pydantic import Field, StrictFloat

from scaffolding.controllers.common.arguments import InnerController
from scaffolding.controllers.sample import Sample
from scaffolding.controllers.voting.look_ahead import FinishedAnswers, LookAhead
from scaffolding.controllers.voting.running_vote import RunningVote
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.constraints import Count, MustBe, Validated
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class AdaptiveVote(Validated):
    """A majority vote that stops once its leader is clear: Adaptive-Consistency (Aggarwal et al., arXiv:2305.11860).

    After each sample, with u and v the two largest counts, it stops if Pr[Beta(u + 1, v + 1) > 1/2] is at least
    `threshold`, or after `n` samples. Samples run in parallel, and the stopping rule reads them in launch order.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    n: Count = 64
    threshold: Annotated[StrictFloat, Field(gt=0.5, lt=1), MustBe("a probability above 0.5 and below 1")] = 0.95

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        vote, read = RunningVote(ctx), []
        async with LookAhead(ctx, self.controller, prompt, self.n, self._launch_target) as samples:
            async for sample in samples:
                read.append(sample)
                await vote.add(sample)
                u, v = heapq.nlargest(2, [*vote.totals, 0, 0])
                if _probability_leader_wins(int(u), int(v)) >= self.threshold:
                    break
        return (vote.leader or read[0]).among(read)

    def _launch_target(self, finished: FinishedAnswers) -> int:
        """How many samples should have been launched by now.

        It starts at the smallest unanimous vote that passes the threshold, and grows by that number for each sample
        that disagreed with the leader. An easy question then wastes no sample, and a contested one reaches `n` in a few
        rounds.
        """
        fewest = next(u for u in count(1) if _probability_leader_wins(u, 0) >= self.threshold)
        agreeing = max(Counter(answer for answer in finished.values() if answer is not None).values(), default=0)
        return fewest * (1 + len(finished) - agreeing)


@lru_cache(maxsize=4096)
def _probability_leader_wins(u: int, v: int) -> float:
    """Pr[Beta(u + 1, v + 1) > 1/2], which is the chance of more than v heads in u + v + 1 tosses of a fair coin."""
    tosses = u + v + 1
    return 1 - sum(math.comb(tosses, heads) for heads in range(v + 1)) / (1 << tosses)
