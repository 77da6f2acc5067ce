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
_LEAST_SHARE = 1_024  # in tokens. Under a budget, a few samples with this many are worth more than many with fewer.


@dataclass(frozen=True)
class BudgetForcing(Validated):
    """Lengthen and cap a model's thinking: budget forcing, from s1 (Muennighoff et al., 2025, arXiv:2501.19393).

    The first `waits` times that the model ends its thinking, the marker is dropped and "Wait" takes its place. After
    `thinking_tokens` in all, the marker and a cue for the answer are appended. A model without a thinking block ends
    its thinking by ending its turn; with `end_of_thinking=None` it is never shown a marker. The default marker stands
    for the closing tag of any model's format.

    `controller` generates each part of the text. Thinking and answer share the run's `max_tokens`, of which thinking
    gets three quarters by default. If the run sets none, they share this branch's part of any token budget.
    """

    controller: InnerController = Sample()
    _: KW_ONLY
    waits: Annotated[StrictInt, Field(ge=0), MustBe("a whole number of at least 0")] = 1
    thinking_tokens: Count | None = None
    end_of_thinking: EndOfThinking = THINK.closer

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        require_generator(ctx, self.controller, continues=start.prompt)
        max_tokens = room = ctx.sampling.max_tokens
        if "max_tokens" not in ctx.sampling.model_fields_set:  # The default is larger than most budgets.
            room = int(min(max_tokens, max(ctx.token_share, _LEAST_SHARE)))
        cap = self.thinking_tokens or room * 3 // 4
        if cap >= max_tokens:
            raise ConfigError(
                f"thinking_tokens={cap} leaves no room for an answer: raise max_tokens, now {max_tokens}."
            )
        is_over = any(each in start.text for each in self._markers) and not self._still_thinks(start)
        if not cap or is_over:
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

        is_cut = turn.finish_reason == "length"
        if not (is_cut or self._at_marker(turn) or (turn.finish_reason == "end" and missing_tag(turn))):
            return turn  # The model ended its turn outside a thinking block, or hit one of the run's stop strings.
        left = max(1, max_tokens - (turn.tokens - start.tokens))
        closed = self._close(ctx, turn)
        outcome = await result_or_error(ctx.run(self.controller, closed, max_tokens=left))
        if is_cut and closed is not turn and _had_no_room(closed, outcome):
            # The thinking has filled the context, so it gives up its last quarter to the answer.
            kept = turn.text[: len(turn.text) - (len(turn.text) - len(start.text)) // 4]
            shorter = self._close(ctx, turn.model_copy(update={"text": kept}))
            outcome = await result_or_error(ctx.run(self.controller, shorter, max_tokens=left))
        if isinstance(outcome, Candidate):
            return outcome
        if answered or isinstance(outcome, BudgetExceeded | PromptTooLong):
            return answered or ctx.finish(closed, "length")
        raise outcome

    def _close(self, ctx: Context, turn: Candidate) -> Candidate:
        """End the thinking, unless the model has done so, so that it answers next."""
        if self._at_marker(turn):
            return turn
        tag = missing_tag(turn) or self.end_of_thinking
        if not is_constrained(ctx.sampling):
            return turn.append(f"\n{tag}{_ANSWER_CUE}" if tag else _ANSWER_CUE)
        # A cue would break the grammar, which holds from the end of the thought.
        return turn if turn.thought_closed else turn.append(f"\n{tag}")

    @property
    def _markers(self) -> tuple[str, ...]:
        if self.end_of_thinking == THINK.closer:
            return tuple(each.closer for each in FORMATS)
        return (self.end_of_thinking,) if self.end_of_thinking else ()

    async def _think(self, ctx: Context, turn: Candidate, tokens: int) -> Candidate:
        limit = turn.tokens + tokens
        with piece():
            while True:
                turn = await ctx.run(self.controller, turn, max_tokens=tokens, **own_stop(ctx, *self._markers))
                only_mentioned = turn.text.endswith(self._markers) and self._still_thinks(turn)
                if not (turn.finish_reason == "stop" and only_mentioned):
                    return turn
                if not 0 < limit - turn.tokens < tokens:
                    return ctx.finish(turn, "length")
                tokens = limit - turn.tokens

    def _still_thinks(self, turn: Candidate) -> bool:
        """A thought may quote its closing tag, or use another format's. A user's own marker always counts."""
        return self.end_of_thinking == THINK.closer and not turn.thought_closed

    def _at_marker(self, turn: Candidate) -> bool:
        return turn.text.endswith(self._markers) and not self._still_thinks(turn)

    def _wait(self, turn: Candidate) -> Candidate:
        """Replace the end-of-thinking marker with "Wait"."""
        thought = turn.text.removesuffix(trailing_stop(turn.text, self._markers) or "")
        return turn.model_copy(update={"text": thought}).append("Wait" if thought[-1:].isspace() else "\nWait")


def _had_no_room(turn: Candidate, outcome: Candidate | ScaffoldingError) -> bool:
    """When a turn fills the context, a server refuses to continue it, and a local model adds nothing."""
    if isinstance(outcome, Candidate):
        return outcome.finish_reason == "length" and outcome.tokens == turn.tokens
    return isinstance(outcome, PromptTooLong)
