from dataclasses import KW_ONLY, dataclass

from scaffolding.answers.statements import missing_tag
from scaffolding.controllers.common.arguments import check_marker
from scaffolding.controllers.common.overrides import attempt
from scaffolding.controllers.sample import Sample
from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt

_CUE = "\n\nFinal answer:"


@dataclass(frozen=True)
class BudgetForcing:
    """Lengthen and cap a model's thinking: budget forcing, from s1 (Muennighoff et al., 2025, arXiv:2501.19393).

    The first `waits` times that the model ends its thinking, the marker is dropped and "Wait" takes its place. After
    `thinking_tokens` in all, the marker and a cue for the answer are appended. A model without a thinking block ends
    its thinking by ending its turn; with `end_of_thinking=None` it is never shown a marker.

    `controller` writes each stretch. Thinking and answer share the run's `max_tokens`, of which thinking gets three
    quarters by default.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    waits: int = 1
    thinking_tokens: int | None = None
    end_of_thinking: str | None = "</think>"

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("waits", self.waits, least=0)
        if self.thinking_tokens is not None:
            check_count("thinking_tokens", self.thinking_tokens)
        check_marker("end_of_thinking", self.end_of_thinking)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        marker, room = self.end_of_thinking or "", ctx.sampling.max_tokens
        cap = self.thinking_tokens or room * 3 // 4
        if cap >= room:
            raise ConfigError(f"thinking_tokens={cap} leaves no room for an answer: raise max_tokens, now {room}.")
        if not cap or (marker and marker in start.text):  # there is no thinking left to steer
            return await ctx.run(self.controller, start)

        stops = (*ctx.sampling.stop, marker) if marker else ctx.sampling.stop
        draft = await ctx.run(self.controller, start, max_tokens=cap, stop=stops)
        whole = None  # the latest draft that ended its turn with an answer
        for _ in range(self.waits):
            left = cap - (draft.tokens - start.tokens)
            if left <= 0 or not (draft.finish_reason == "end" or self._at_marker(draft)):
                break
            whole = draft if draft.finish_reason == "end" and draft.answer is not None else whole
            if not (longer := await attempt(ctx.run(self.controller, self._wait(draft), max_tokens=left, stop=stops))):
                break
            draft = longer

        if not self._at_marker(draft):
            if draft.finish_reason != "length" and not (draft.finish_reason == "end" and missing_tag(draft.text)):
                return draft  # it ended its turn outside a block, or met one of the run's stop strings
            tag = missing_tag(draft.text) or marker
            draft = draft.append(f"\n{tag}{_CUE}" if tag else _CUE)
        try:
            return await ctx.run(self.controller, draft, max_tokens=max(1, room - (draft.tokens - start.tokens)))
        except ScaffoldingError as error:
            if isinstance(error, ConfigError) or not (whole or isinstance(error, BudgetExceeded)):
                raise
            return whole or ctx.finish(draft, "length")

    def _at_marker(self, draft: Candidate) -> bool:
        return self.end_of_thinking is not None and draft.text.endswith(self.end_of_thinking)

    def _wait(self, draft: Candidate) -> Candidate:
        thought = draft.text.removesuffix(self.end_of_thinking or "")
        return draft.model_copy(update={"text": thought}).append("Wait" if thought[-1:].isspace() else "\nWait")
