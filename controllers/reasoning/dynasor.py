import asyncio
from collections import deque
from dataclasses import KW_ONLY, dataclass
from typing import Any

from scaffolding.answers.statements import closing_brace, missing_tag
from scaffolding.concurrency import cancel_and_wait
from scaffolding.controllers.common.arguments import check_marker
from scaffolding.controllers.common.overrides import ASIDE, attempt
from scaffolding.controllers.sample import Sample
from scaffolding.controllers.search.step_search import cut_at_stop
from scaffolding.errors import BudgetExceeded
from scaffolding.runtime.context import Context, Controller
from scaffolding.types.base import check_controller, check_count
from scaffolding.types.candidate import Candidate, FinishReason
from scaffolding.types.prompt import Prompt

_STATEMENT = "The final answer is \\boxed{"
_CUE = f"\n\n... I have just seen how the whole problem comes out. {_STATEMENT}"
_PROBE: dict[str, Any] = ASIDE | {"max_tokens": 20, "temperature": 0.6, "top_p": 0.95}
_DOUBTS = ("wait", "hold", "but", "okay", "no", "hmm")


@dataclass(frozen=True)
class Dynasor:
    """Stop reasoning once the model keeps giving the same answer: Dynasor-CoT (Fu et al., 2024, arXiv:2412.20993).

    `controller` writes `chunk_tokens` at a time. Beside each further chunk, a probe forks the text and asks for the
    answer. When the last `window` probes are equivalent and show no doubt, the reasoning is closed with that answer.

    A thinking block that the text opened is closed with its own tag. One that the chat template opened cannot be seen
    from here, and is closed with `end_of_thinking` if that is given. The run's `max_tokens` limits the reasoning.
    """

    controller: Controller = Sample()
    _: KW_ONLY
    window: int = 3
    chunk_tokens: int = 64
    end_of_thinking: str | None = None

    def __post_init__(self) -> None:
        check_controller(self.controller)
        check_count("window", self.window)
        check_count("chunk_tokens", self.chunk_tokens)
        check_marker("end_of_thinking", self.end_of_thinking)

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        limit = start.tokens + ctx.sampling.max_tokens
        streak = deque[Candidate](maxlen=self.window)  # the statements of the latest probes, while all were sure
        latest = None
        draft, unfinished = await self._extend(ctx, start, limit)
        while unfinished:
            probe = ctx.generate(draft.append(_CUE), **_PROBE)  # called first, so it is first in line for a budget
            chunk = asyncio.create_task(self._extend(ctx, draft, limit))
            try:
                if statement := _read(ctx, await attempt(probe), len(draft.text + _CUE)):
                    streak.append(latest := statement)
                else:
                    streak.clear()
                if latest and len(streak) == self.window and len(await ctx.group(streak)) == 1:
                    return self._conclude(draft, latest, "end")
                draft, unfinished = await chunk
            except BudgetExceeded:
                return self._conclude(draft, latest, "length") if latest else draft
            finally:
                await cancel_and_wait([chunk])
        return draft

    async def _extend(self, ctx: Context, draft: Candidate, limit: int) -> tuple[Candidate, bool]:
        """One more chunk, and whether another can follow."""
        tokens = min(self.chunk_tokens, limit - draft.tokens)
        longer = await ctx.run(self.controller, draft, max_tokens=tokens)
        if stopped := cut_at_stop(ctx, draft, longer, ctx.sampling.stop):
            return stopped, False
        # A short chunk that was cut off has met the end of the context.
        return longer, longer.finish_reason == "length" and draft.tokens + tokens <= longer.tokens < limit

    def _conclude(self, draft: Candidate, statement: Candidate, reason: FinishReason) -> Candidate:
        unseen = self.end_of_thinking if self.end_of_thinking and self.end_of_thinking not in draft.text else None
        tag = missing_tag(draft.text) or unseen
        closed = draft.append(f"\n{tag}\n\n{statement.text}" if tag else f"\n\n{statement.text}")
        return closed.model_copy(update={"answer": statement.answer, "finish_reason": reason})


def _read(ctx: Context, probe: Candidate | None, start: int) -> Candidate | None:
    """The statement of a probe that filled its box, which opens just before `start`, and showed no doubt."""
    if probe is None or (end := closing_brace(probe.text, start - 1, len(probe.text))) is None:
        return None
    content, rest = probe.text[start:end].strip(), probe.text[end:].lower()
    # The source also looks for doubt inside the box, which would bar the answers "no" and "north".
    if not content or any(doubt in rest for doubt in _DOUBTS):
        return None
    statement = ctx.finish(Candidate(prompt=probe.prompt, text=f"{_STATEMENT}{content}}}"), "end")
    return statement if statement.answer is not None else None
