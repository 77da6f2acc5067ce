from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.sample import Sample
from scaffolding.controllers.voting.look_ahead import Arrived, LookAhead
from scaffolding.controllers.voting.running_vote import Poll
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class EarlyStoppingVote:
    """Sample in windows, and stop at the first that is unanimous: ESC (Li et al., arXiv:2401.10480).

    That window's answer wins, whatever came before it. If none of the `n // window` windows is unanimous, all their
    samples vote. A sample without an answer spoils its window. Samples run ahead of the rule, which reads them in
    launch order.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 64
    window: int = 8

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)
        check_count("window", self.window)
        if self.window > self.n:
            raise ConfigError(f"A window of {self.window} samples does not fit in n={self.n}: lower window or raise n.")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        poll, read, groups = Poll(ctx), [], []
        async with LookAhead(ctx, self.controller, prompt, self.n - self.n % self.window, self._horizon) as samples:
            async for sample in samples:
                read.append(sample)
                groups.append(await poll.add(sample))
                if len(read) % self.window == 0 and _unanimous(groups[-self.window :]):
                    return read[-self.window].among(read)
        return (poll.leader or read[0]).among(read)

    def _horizon(self, arrived: Arrived) -> int:
        """One window beyond those that already look spoiled, so that none waits for another's slowest sample."""
        windows = defaultdict(list)
        for index, answer in arrived.items():
            windows[index // self.window].append(answer)
        return self.window * (1 + sum(not _unanimous(answers) for answers in windows.values()))


def _unanimous(votes: Sequence[object]) -> bool:
    return None not in votes and len(set(votes)) == 1
