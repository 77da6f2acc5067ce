import heapq
import math
from collections import Counter
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from itertools import count

from scaffolding.controllers.sample import Sample
from scaffolding.controllers.voting.look_ahead import Arrived, LookAhead
from scaffolding.controllers.voting.running_vote import Poll
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class AdaptiveVote:
    """A majority vote that stops once its leader is clear: Adaptive-Consistency (Aggarwal et al., arXiv:2305.11860).

    After each sample, with u and v the two largest counts, it stops if Pr[Beta(u + 1, v + 1) > 1/2] is at least
    `threshold`, or after `n` samples. Samples run ahead of the rule, which reads them in launch order.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 64
    threshold: float = 0.95

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)
        if not (isinstance(self.threshold, float) and 0.5 < self.threshold < 1):
            raise ConfigError(f"threshold must be a probability above 0.5 and below 1, got {self.threshold!r:.60}")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        poll, read = Poll(ctx), []
        async with LookAhead(ctx, self.controller, prompt, self.n, self._horizon) as samples:
            async for sample in samples:
                read.append(sample)
                await poll.add(sample)
                u, v = heapq.nlargest(2, [*poll.totals, 0, 0])
                if _leader_is_ahead(int(u), int(v)) >= self.threshold:
                    break
        return (poll.leader or read[0]).among(read)

    def _horizon(self, arrived: Arrived) -> int:
        """The fewest samples that can settle the vote, and as many again for each that did not back the leader.

        So a question on which all agree wastes nothing, and a contested one reaches `n` in a few rounds.
        """
        fewest = next(u for u in count(1) if _leader_is_ahead(u, 0) >= self.threshold)
        backers = max(Counter(answer for answer in arrived.values() if answer is not None).values(), default=0)
        return fewest * (1 + len(arrived) - backers)


@lru_cache(maxsize=4096)
def _leader_is_ahead(u: int, v: int) -> float:
    """Pr[Beta(u + 1, v + 1) > 1/2], which is the chance of more than v heads in u + v + 1 tosses of a fair coin."""
    tosses = u + v + 1
    return 1 - sum(math.comb(tosses, heads) for heads in range(v + 1)) / (1 << tosses)
