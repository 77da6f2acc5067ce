from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from pydantic import AfterValidator, Field

from scaffolding.controllers.common.arguments import InnerController
from scaffolding.controllers.sample import Sample
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.constraints import MustBe, NonEmptyStr, Validated
from scaffolding.types.prompt import Prompt


@dataclass(frozen=True)
class WithAdapters(Validated):
    """Run `controller` on one of several LoRA adapters, assigned round-robin over the enclosing methods' branches.

    None names the base model, so `MajorityVote(WithAdapters(names=[None, "a", "b"]), n=9)` takes three samples of each.
    Nested methods share one rotation, so a vote of two votes of two uses four adapters once each. Under a search every
    step is a branch, so one path may pass through several adapters.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    names: Annotated[
        Sequence[NonEmptyStr | None],
        Field(min_length=1),
        AfterValidator(tuple),
        MustBe("a list of adapters, such as ['math', None]"),
    ]

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        # Check every name first. Otherwise a misspelt one would fail only after the other adapters had generated.
        for name in self.names:
            ctx.require(adapter=name)
        return await ctx.run(self.controller, prompt, adapter=self.names[ctx.branch_index % len(self.names)])
