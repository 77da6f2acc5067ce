import math
from dataclasses import KW_ONLY, dataclass
from typing import get_args

from scaffolding.controllers.common.arguments import check_share
from scaffolding.controllers.sample import Sample
from scaffolding.controllers.voting.confidence import Measure, bar, confidence_of, rated
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class DeepConf:
    """The most confident of `n` traces vote, weighted by confidence: offline DeepConf (Fu et al., arXiv:2508.15260).

    A group is `window` consecutive tokens. By `measure`, a trace's confidence is that of its "lowest" group, the mean
    of the "bottom" tenth of its groups, its last group (the "tail"), or the "mean" of its tokens. It becomes the
    trace's score. Of the traces with an answer, the share `keep` vote.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 512
    keep: float = 0.9
    window: int = 2048
    measure: Measure = "lowest"

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("n", self.n)
        check_share("keep", self.keep)
        check_count("window", self.window)
        if self.measure not in get_args(Measure):
            raise ConfigError(f"measure must be one of {', '.join(get_args(Measure))}; got {self.measure!r:.60}")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        traces = await ctx.gather(self._rated, [prompt] * self.n, confidence=True)
        answered = [trace for trace in traces if trace.answer is not None and not math.isnan(confidence_of(trace))]
        least = bar(answered or traces, self.keep)
        kept = [trace for trace in traces if confidence_of(trace) >= least]
        heaviest = max(await ctx.group(kept), key=lambda group: math.fsum(map(confidence_of, group)), default=kept)
        return heaviest[0].among(traces)

    async def _rated(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return rated(await ctx.run(self.controller, prompt), prompt, self.measure, self.window)
