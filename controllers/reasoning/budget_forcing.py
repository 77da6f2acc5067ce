from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from pydantic import Field, StrictInt

from scaffolding.controllers.common.arguments import EndOfThinking, InnerController, require_generator
from scaffolding.controllers.common.continuation import missing_tag, own_stop, piece
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, PromptTooLong, ScaffoldingError
from scaffolding.reasoning.formats import FORMATS, THINK
from scaffolding.runtime.branches import result_or_error
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.constraints import Count, MustBe, Validated
from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import is_constrained
from scaffolding.types.stop_strings import trailing_stop

_ANSWER_CUE = "\n\nFinal answer:"


@dataclass(frozen=True)
class BudgetForcing(Validated):
    """Lengthen and cap a model's thinking: budget forcing, from s1 (Muennighoff et al., 2025, arXiv:2501.19393).

    The first `waits` times that the model ends its thinking, the marker is dropped and "Wait" takes its place. After
    `thinking_tokens` in all, the marker and a cue for the answer are appended. A model without a thinking block ends
    its thinking by ending its turn; with `end_of_thinking=None` it is never shown a marker. The default marker stands
    for the closing tag of any model's format.

    `controller` generates each part of the text. Thinking and answer share the run's `max_tokens`, of which thinking
    gets three quarters by default.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    waits: Annotated[StrictInt, Field(ge=0), MustBe("a whole number of at least 0")] = 1
    thinking_tokens: Count | None = None
    end_of_thinking: EndOfThinking = THINK.closer

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        require_generator(ctx, self.controller, continues=start.prompt)
        marker, max_tokens = self.end_of_thinking or "", ctx.sampling.max_tokens
        cap = self.thinking_tokens or max_tokens * 3 // 4
        if cap >= max_tokens:
            raise ConfigError(
                f"thinking_tokens={cap} leaves no room for an answer: raise max_tokens, now {max_tokens}."
            )
        if not cap or any(each in start.text for each in self._markers):  # There is no room to think, or it is over.
            return await ctx.run(self.controller, start)

        turn = await self._think(ctx, start, cap)
        # The latest version that ended its turn with an answer. It is the fallback if the final generation fails.
        answered = None
        for _ in range(self.waits):
            left = cap - (turn.tokens - start.tokens)
            if left <= 0 or not (turn.finish_reason == "end" or self._at_marker(turn)):
                break
            answered = turn if turn.finish_reason == "end" and turn.answer is not None else answered
            longer = await result_or_error(self._think(ctx, self._wait(turn), left))
            if isinstance(longer, ScaffoldingError):
                break
            turn = longer

        if not self._at_marker(turn):
            if turn.finish_reason != "length" and not (turn.finish_reason == "end" and missing_tag(turn)):
                return turn  # The model ended its turn outside a thinking block, or hit one of the run's stop strings.
            tag = missing_tag(turn) or marker
            if not is_constrained(ctx.sampling):
                turn = turn.append(f"\n{tag}{_ANSWER_CUE}" if tag else _ANSWER_CUE)
            elif not turn.thought_closed:  # A cue would break the grammar, which holds from the end of the thought.
                turn = turn.append(f"\n{tag}")
        left = max(1, max_tokens - (turn.tokens - start.tokens))
        outcome = await result_or_error(ctx.run(self.controller, turn, max_tokens=left))
        if isinstance(outcome, Candidate):
            return outcome
        if answered or isinstance(outcome, BudgetExceeded | PromptTooLong):
            return answered or ctx.finish(turn, "length")
        raise outcome

    @property
    def _markers(self) -> tuple[str, ...]:
        if self.end_of_thinking == THINK.closer:
            return tuple(each.closer for each in FORMATS)
        return (self.end_of_thinking,) if self.end_of_thinking else ()

    async def _think(self, ctx: Context, turn: Candidate, tokens: int) -> Candidate:
        with piece():
            return await ctx.run(self.controller, turn, max_tokens=tokens, **own_stop(ctx, *self._markers))

    def _at_marker(self, turn: Candidate) -> bool:
        return turn.text.endswith(self._markers)

    def _wait(self, turn: Candidate) -> Candidate:
        """Replace the end-of-thinking marker with "Wait"."""
        thought = turn.text.removesuffix(trailing_stop(turn.text, self._markers) or "")
        return turn.model_copy(update={"text": thought}).append("Wait" if thought[-1:].isspace() else "\nWait")
