from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from pydantic import Field, StrictInt

from scaffolding.controllers.common.arguments import EndOfThinking, InnerController
from scaffolding.controllers.common.continuation import missing_tag, piece
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, PromptTooLong, ScaffoldingError
from scaffolding.runtime.branches import result_or_error
from scaffolding.runtime.context import Context
from scaffolding.types.candidate import Candidate
from scaffolding.types.constraints import Count, MustBe, Validated
from scaffolding.types.prompt import Prompt

_ANSWER_CUE = "\n\nFinal answer:"


@dataclass(frozen=True)
class BudgetForcing(Validated):
    """Lengthen and cap a model's thinking: budget forcing, from s1 (Muennighoff et al., 2025, arXiv:2501.19393).

    The first `waits` times that the model ends its thinking, the marker is dropped and "Wait" takes its place. After
    `thinking_tokens` in all, the marker and a cue for the answer are appended. A model without a thinking block ends
    its thinking by ending its turn; with `end_of_thinking=None` it is never shown a marker.

    `controller` generates each part of the text. Thinking and answer share the run's `max_tokens`, of which thinking
    gets three quarters by default.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    waits: Annotated[StrictInt, Field(ge=0), MustBe("a whole number of at least 0")] = 1
    thinking_tokens: Count | None = None
    end_of_thinking: EndOfThinking = "</think>"

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        marker, max_tokens = self.end_of_thinking or "", ctx.sampling.max_tokens
        cap = self.thinking_tokens or max_tokens * 3 // 4
        if cap >= max_tokens:
            raise ConfigError(
                f"thinking_tokens={cap} leaves no room for an answer: raise max_tokens, now {max_tokens}."
            )
        if not cap or (marker and marker in start.text):  # There is no room for thinking, or it has already ended.
            return await ctx.run(self.controller, start)

        stops = (*ctx.sampling.stop, marker) if marker else ctx.sampling.stop
        turn = await self._think(ctx, start, cap, stops)
        # The latest version that ended its turn with an answer. It is the fallback if the final generation fails.
        answered = None
        for _ in range(self.waits):
            left = cap - (turn.tokens - start.tokens)
            if left <= 0 or not (turn.finish_reason == "end" or self._at_marker(turn)):
                break
            answered = turn if turn.finish_reason == "end" and turn.answer is not None else answered
            longer = await result_or_error(self._think(ctx, self._wait(turn), left, stops))
            if isinstance(longer, ScaffoldingError):
                break
            turn = longer

        if not self._at_marker(turn):
            if turn.finish_reason != "length" and not (turn.finish_reason == "end" and missing_tag(turn)):
                return turn  # The model ended its turn outside a thinking block, or hit one of the run's stop strings.
            tag = missing_tag(turn) or marker
            turn = turn.append(f"\n{tag}{_ANSWER_CUE}" if tag else _ANSWER_CUE)
        left = max(1, max_tokens - (turn.tokens - start.tokens))
        outcome = await result_or_error(ctx.run(self.controller, turn, max_tokens=left))
        if isinstance(outcome, Candidate):
            return outcome
        if answered or isinstance(outcome, BudgetExceeded | PromptTooLong):
            return answered or ctx.finish(turn, "length")
        raise outcome

    async def _think(self, ctx: Context, turn: Candidate, tokens: int, stops: tuple[str, ...]) -> Candidate:
        with piece():
            return await ctx.run(self.controller, turn, max_tokens=tokens, stop=stops)

    def _at_marker(self, turn: Candidate) -> bool:
        return self.end_of_thinking is not None and turn.text.endswith(self.end_of_thinking)

    def _wait(self, turn: Candidate) -> Candidate:
        """Replace the end-of-thinking marker with "Wait"."""
        thought = turn.text.removesuffix(self.end_of_thinking or "")
        return turn.model_copy(update={"text": thought}).append("Wait" if thought[-1:].isspace() else "\nWait")
