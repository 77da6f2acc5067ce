from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import cycle, islice

from scaffolding.candidate import Candidate, best, ranked
from scaffolding.context import Context, Controller
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError
from scaffolding.prompt import Prompt
from scaffolding.values import check_controller, check_count


@dataclass(frozen=True)
class BeamSearch:
    """Grow answers a step at a time, and keep the paths that the reward scores highest (Snell et al., 2024).

    Each round samples `n` steps from the surviving paths, sets finished paths aside, and keeps the best
    `n // branching` of the distinct others. It ends when `n` paths have finished or none is live, and returns the
    finished path with the highest score.

    `controller` writes a step, which ends at the string `step` or after `step_tokens`. The last of `max_steps` rounds
    runs to the end of the answer. The run's `max_tokens` limits a whole path.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 8
    branching: int = 4
    step: str | None = "\n\n"
    step_tokens: int | None = None
    max_steps: int = 40

    def __post_init__(self) -> None:
        check_controller(self.controller)
        for name in ("n", "branching", "max_steps"):
            check_count(name, getattr(self, name))
        if self.step_tokens is not None:
            check_count("step_tokens", self.step_tokens)
        if not (isinstance(self.step, str) and self.step) and not (self.step is None and self.step_tokens):
            raise ConfigError(f"step must be the text that ends a step, or None with step_tokens; got {self.step!r}")

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        root = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        live, finished = [root], list[Candidate]()
        for depth in range(1, self.max_steps + 1):
            extend = partial(self._extend, limit=root.tokens + ctx.sampling.max_tokens, last=depth == self.max_steps)
            try:
                paths = await ctx.gather(extend, islice(cycle(live), self.n), **ctx.for_scoring)
            except ScaffoldingError as error:
                # Paths that were only cut short by the budget are an answer. After a fault, only finished ones are.
                if isinstance(error, BudgetExceeded) and depth > 1 and not ranked(finished):
                    finished += [ctx.finish(path, "length") for path in live]
                if isinstance(error, ConfigError) or not finished:
                    raise
                break
            finished += [path for path in paths if path.finish_reason is not None]
            growing = [path for path in paths if path.finish_reason is None]
            live = _distinct(ranked(growing))[: max(1, self.n // self.branching)]
            if not live or len(finished) >= self.n:
                break
        return best(finished or paths)

    async def _extend(self, ctx: Context, parent: Prompt | Candidate, *, limit: int, last: bool) -> Candidate:
        """One more step, scored. A path that can still grow comes back with no `finish_reason`."""
        assert isinstance(parent, Candidate)
        room = limit - parent.tokens
        tokens = room if last else min(room, self.step_tokens or room)
        stops = ctx.sampling.stop
        path = await ctx.run(
            self.controller, parent, max_tokens=tokens, stop=stops if last or not self.step else (*stops, self.step)
        )
        if path.text == parent.text and path.tokens == parent.tokens and path.finish_reason != "length":
            return await ctx.score(ctx.finish(path, "end"))
        at_boundary = (path.finish_reason == "stop" and not path.text.endswith(stops)) or (
            path.finish_reason == "length" and path.tokens - parent.tokens >= tokens  # with fewer, the context is full
        )
        if not at_boundary:
            return await ctx.score(path if path.finish_reason else ctx.finish(path, "end"))
        if last or path.tokens >= limit:
            return await ctx.score(ctx.finish(path, "length"))
        return (await ctx.score(path)).model_copy(update={"finish_reason": None})


def _distinct(paths: list[Candidate]) -> list[Candidate]:
    first: dict[object, Candidate] = {}
    for path in paths:
        first.setdefault(path.text or path.token_ids, path)
    return list(first.values())
