from dataclasses import dataclass
from functools import partial

from scaffolding.controllers.common.arguments import check_share
from scaffolding.controllers.voting.confidence import Groups, bar, confidence_of, rated
from scaffolding.controllers.voting.look_ahead import Arrived, LookAhead
from scaffolding.controllers.voting.running_vote import Poll
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context
from scaffolding.types.base import check_count
from scaffolding.types.candidate import Candidate, best
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True, kw_only=True)
class OnlineDeepConf:
    """Kill traces as soon as they lose confidence: online DeepConf (Fu et al., arXiv:2508.15260).

    A trace's score is its lowest mean confidence over `window` consecutive tokens. The first `warmup` traces run to
    their end and set a bar, which the share `keep` of them reach. A later trace is pruned when a full window falls
    below it. Traces that reach the bar vote with their score, in launch order, until the leader holds the share
    `consensus` of the weight or `n` traces have run.
    """

    n: int = 256
    warmup: int = 16
    keep: float = 0.9
    window: int = 2048
    consensus: float | None = 0.95

    def __post_init__(self) -> None:
        for name in ("n", "warmup", "window"):
            check_count(name, getattr(self, name))
        check_share("keep", self.keep)
        if self.consensus is not None:
            check_share("consensus", self.consensus)
        if self.warmup > self.n:
            raise ConfigError(f"n={self.n} includes the {self.warmup} warm-up traces: lower warmup or raise n.")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        traces = await ctx.gather(self._whole, [prompt] * self.warmup)
        least, poll = bar(traces, self.keep), Poll(ctx)

        async def count(trace: Candidate) -> None:
            if confidence_of(trace) >= least:
                await poll.add(trace, confidence_of(trace))

        for trace in traces:
            await count(trace)
        watched = partial(self._watched, least=least)
        async with LookAhead(ctx, watched, prompt, self.n - self.warmup, self._horizon, required=False) as later:
            while not self._agreed(poll.totals) and (following := await anext(later, None)):
                traces.append(following)
                await count(following)
        return (poll.leader or best(traces)).among(traces)

    async def _whole(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        return rated(await ctx.generate(prompt, confidence=True), prompt, "lowest", self.window)

    async def _watched(self, ctx: Context, prompt: Prompt | Candidate, *, least: float) -> Candidate:
        groups = Groups(self.window)
        async with ctx.stream(prompt, confidence=True) as stream:
            async for delta in stream:
                for mean in groups.feed(delta.confidences or ()):
                    if mean < least:
                        # Timing decides how much more has arrived, even the end, so none of that may count.
                        verdict = {"finish_reason": "pruned", "answer": None, "score": mean}
                        return stream.candidate.model_copy(update=verdict)
        return rated(stream.candidate, prompt, "lowest", self.window)

    def _agreed(self, totals: list[float]) -> bool:
        return self.consensus is not None and bool(totals) and max(totals) >= self.consensus * sum(totals)

    def _horizon(self, arrived: Arrived) -> int:
        """As wide as the warm-up at first, and one wider for each trace that ends without settling the vote."""
        return self.n if self.consensus is None else self.warmup + 2 * len(arrived)
