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
            finished += [path for path in paths if not _can_grow(path, ctx)]
            growing = [path for path in paths if _can_grow(path, ctx)]
            live = _distinct(ranked(growing))[: max(1, self.n // self.branching)]
            if not live or len(finished) >= self.n:
                break
        return best(finished or paths)

    async def _extend(self, ctx: Context, parent: Prompt | Candidate, *, limit: int, last: bool) -> Candidate:
        """One more step, scored, with a `finish_reason` that says whether the path can grow."""
        assert isinstance(parent, Candidate)
        room = limit - parent.tokens
        tokens = room if last else min(room, self.step_tokens or room)
        stops = ctx.sampling.stop
        path = await ctx.run(
            self.controller, parent, max_tokens=tokens, stop=stops if last or not self.step else (*stops, self.step)
        )
        grown = path.tokens - parent.tokens
        if (end := _end_of_stop(path.text, stops, len(parent.text))) is not None:
            path = ctx.finish(path.model_copy(update={"text": path.text[:end]}), "stop")
        elif path.finish_reason not in ("stop", "length") or (not grown and path.text == parent.text):
            path = ctx.finish(path, "end" if path.finish_reason in (None, "stop") else path.finish_reason)
        elif last or path.tokens >= limit or (path.finish_reason == "length" and grown < tokens):  # or a full context
            path = ctx.finish(path, "length")
        elif path.finish_reason == "length":  # only the step is over
            path = path.model_copy(update={"finish_reason": "stop"})
        return await ctx.score(path)


def _can_grow(path: Candidate, ctx: Context) -> bool:
    """It stopped at the end of a step, and not at one of the run's own stop strings."""
    return path.finish_reason == "stop" and not path.text.endswith(ctx.sampling.stop)


def _end_of_stop(text: str, stops: tuple[str, ...], new_from: int) -> int | None:
    """A worker sees only the new step, and would miss a stop string that began in the one before."""
    starts = [(text.find(stop, max(0, new_from - len(stop) + 1)), stop) for stop in stops]
    return min((start + len(stop) for start, stop in starts if start >= 0), default=None)


def _distinct(paths: list[Candidate]) -> list[Candidate]:
    first: dict[object, Candidate] = {}
    for path in paths:
        first.setdefault(path.text or path.token_ids, path)
    return list(first.values())
