from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from scaffolding.controllers.sample import Sample
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling


@dataclass(frozen=True)
class WithAdapters:
    """Run `controller` on a LoRA adapter. A method that repeats this deals its branches to `names` in turn.

    None names the base model, so `MajorityVote(WithAdapters(names=[None, "a", "b"]), n=9)` takes three samples of each.
    A search deals each step, so one path may pass through several adapters.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    names: Sequence[str | None]

    def __post_init__(self) -> None:
        check_controller(self.controller)
        if not isinstance(self.names, list | tuple) or not self.names:
            raise ConfigError(f"names must be a list of adapters, such as ['math', None], got {self.names!r:.60}")
        object.__setattr__(self, "names", tuple(Sampling(adapter=name).adapter for name in self.names))

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        for name in self.names:  # or a misspelt one would fail only once the others' samples had been paid for
            ctx.require(adapter=name)
        return await ctx.run(self.controller, prompt, adapter=self.names[ctx.ordinal % len(self.names)])
