"""The skeleton of the stepwise searches: how a path grows by a step, when it has finished, and what is left to return.

A method says only which paths to grow next.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial

from scaffolding.controllers.common.requirements import need_generator
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate, ranked
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class StepSearch:
    """The arguments that all stepwise searches take.

    `controller` writes a step, which ends at the string `step` or after `step_tokens`. Step number `max_steps` runs to
    the end of the answer. The run's `max_tokens` limits a whole path.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    n: int = 8
    step: str | None = "\n\n"
    step_tokens: int | None = None
    max_steps: int = 40

    def __post_init__(self) -> None:
        check_controller(self.controller)
        for name in ("n", "max_steps"):
            check_count(name, getattr(self, name))
        if self.step_tokens is not None:
            check_count("step_tokens", self.step_tokens)
        if not (isinstance(self.step, str) and self.step) and not (self.step is None and self.step_tokens):
            raise ConfigError(f"step must be the text that ends a step, or None with step_tokens; got {self.step!r}")


class Paths:
    """The paths of one run of a search. `complete` may finish a path that the model would have gone on with."""

    def __init__(
        self,
        search: StepSearch,
        ctx: Context,
        start: Prompt | Candidate,
        complete: Callable[[Candidate], bool] | None = None,
    ) -> None:
        if search.max_steps > 1:
            need_generator(ctx, search.controller, continues=True)
        self.root = start if isinstance(start, Candidate) else Candidate(prompt=start)
        self.finished: list[Candidate] = []  # in launch order
        self._search, self._ctx, self._complete = search, ctx, complete
        self._stops = ctx.sampling.stop
        self._limit = self.root.tokens + ctx.sampling.max_tokens
        self._rounds = 0
        self._latest: list[Candidate] = []

    def can_grow(self, path: Candidate) -> bool:
        """It stopped at the end of a step, and not at one of the run's own stop strings."""
        return path.finish_reason == "stop" and not path.text.endswith(self._stops)

    def live(self, paths: Iterable[Candidate]) -> list[Candidate]:
        """Those of `paths` that can grow, best first, without any that scored NaN."""
        return ranked([path for path in paths if self.can_grow(path)])

    async def grow(self, parents: list[Candidate], *, last: bool = False) -> list[Candidate]:
        """One round: each of `parents` a step longer and scored, in order, without those that failed.

        If all fail, the search is over: this returns nothing, or raises the cause if there is no answer to give.
        """
        self._rounds += 1
        extend = partial(self._extend, last=last or self._rounds == self._search.max_steps)
        try:
            self._latest = await self._ctx.gather(extend, parents, **self._ctx.for_scoring)
        except ScaffoldingError as error:
            # Paths that were only cut short by the budget are an answer. After a fault, only finished ones are.
            if isinstance(error, BudgetExceeded) and not ranked(self.finished):
                once = {id(path): path for path in parents if path is not self.root}
                self.finished += [self._ctx.finish(path, "length") for path in once.values()]
            if isinstance(error, ConfigError) or not self.finished:
                raise
            return []
        self.finished += [path for path in self._latest if not self.can_grow(path)]
        return self._latest

    def answers(self) -> list[Candidate]:
        """The finished paths. A search ends without any only if its last round scored NaN, which choosing reports."""
        return self.finished or self._latest

    async def step(self, ctx: Context, parent: Candidate, *, last: bool) -> Candidate:
        """One more step, not yet scored, with a `finish_reason` that says whether the path can grow."""
        search, stops = self._search, self._stops
        room = self._limit - parent.tokens
        tokens = room if last else min(room, search.step_tokens or room)
        ends = stops if last or not search.step else (*stops, search.step)
        path = await ctx.run(search.controller, parent, max_tokens=tokens, stop=ends)
        grown = path.tokens - parent.tokens
        if stopped := cut_at_stop(ctx, parent, path, stops):
            return stopped
        if path.finish_reason not in ("stop", "length") or (not grown and path.text == parent.text):
            return ctx.finish(path, "end" if path.finish_reason in (None, "stop") else path.finish_reason)
        if last or path.tokens >= self._limit or (path.finish_reason == "length" and grown < tokens):  # a full context
            return ctx.finish(path, "length")
        if self._complete and self._complete(path):
            return ctx.finish(path, "end")
        if path.finish_reason == "length":  # only the step is over
            return path.model_copy(update={"finish_reason": "stop"})
        return path

    async def _extend(self, ctx: Context, parent: Prompt | Candidate, *, last: bool) -> Candidate:
        assert isinstance(parent, Candidate)
        return await ctx.score(await self.step(ctx, parent, last=last))


def cut_at_stop(ctx: Context, parent: Candidate, path: Candidate, stops: tuple[str, ...]) -> Candidate | None:
    """`path` finished at the first of `stops` that ends in what it added to `parent`, if there is one.

    A worker sees only the new text, and would miss a stop string that began before it.
    """
    starts = [(path.text.find(stop, max(0, len(parent.text) - len(stop) + 1)), stop) for stop in stops]
    ends = [start + len(stop) for start, stop in starts if start >= 0]
    return ctx.finish(path.model_copy(update={"text": path.text[: min(ends)]}), "stop") if ends else None
