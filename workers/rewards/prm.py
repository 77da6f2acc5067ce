"""`ProcessRewardWorker`, which runs a process reward model (PRM) on the embedded engine."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from scaffolding.concurrency import gather_or_cancel
from scaffolding.errors import ConfigError, PromptTooLong
from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Capabilities
from scaffolding.workers.common import hub
from scaffolding.workers.common.adapter_advice import takes_no_adapter
from scaffolding.workers.common.text import chat_template
from scaffolding.workers.common.text.detokenizer import TurnStart
from scaffolding.workers.engine.client import EngineWorker
from scaffolding.workers.engine.loader import HeadLoader
from scaffolding.workers.engine.request import Request
from scaffolding.workers.rewards.prm_formats import PRM_FORMATS, PrmFormat

_REDUCTIONS: dict[str, Callable[[Iterable[float]], float]] = {"last": min, "min": min, "product": math.prod}
# The engine computes a step's score as a one-token generation. The reward head replaces the LM head, and the score
# comes back as that token's log-probability.
_SCORE_TASK = GenerateTask(prompt=Prompt(token_ids=()), sampling=Sampling(max_tokens=1, logprobs=True, ignore_eos=True))


class ProcessRewardWorker(EngineWorker):
    """Scores a path by the probability that its steps are right. Only steps that it has not seen cost anything.

    `convention` is "qwen", "math-shepherd", "rlhflow" or "skywork", and is needed only if the model's config and name
    do not tell. `reduce` says how the steps' scores make one. The other options are those of `TorchWorker`.
    """

    capabilities = Capabilities(score=True)

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        convention: str | None = None,
        reduce: Literal["last", "min", "product"] = "last",
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        if convention is not None and convention not in PRM_FORMATS:
            raise ConfigError(f"convention must be one of {', '.join(PRM_FORMATS)}, got {convention!r}")
        if reduce not in _REDUCTIONS:
            raise ConfigError(f"reduce must be one of {', '.join(_REDUCTIONS)}, got {reduce!r}")
        self._format_name, self._reduce = convention, reduce
        self._reward_head = self._choose_format
        self._format: PrmFormat

    async def start(self) -> None:
        with takes_no_adapter("a reward", self.name):
            await super().start()

    async def score(self, task: ScoreTask) -> Score:
        model = self._loaded
        prompt, text, context = task.candidate.prompt, task.candidate.text, model.runner.scheduler_config.context
        if prompt.token_ids is not None:
            raise ConfigError(f"{self.name} reads the question, and this prompt is token ids: give it as text.")
        model.tokenizer.check_size(len(prompt.question) + len(text))
        question = chat_template.escape_special_tokens(model.hf_tokenizer, prompt.question)
        steps = self._format.steps(text)
        counts = [len(steps)] if self._reduce == "last" else range(1, len(steps) + 1)
        paths = [await self._format.encode(question, steps[:count]) for count in counts]
        if len(paths[-1]) >= context:
            raise PromptTooLong(
                f"The path has {len(paths[-1])} tokens, and {self.name} reads {context - 1}: lower max_tokens."
            )
        requests = [
            Request(ids, _SCORE_TASK, model.tokenizer, frozenset(), context, start=TurnStart()) for ids in paths
        ]
        deltas = await self._run_requests(requests)
        return Score(
            value=_REDUCTIONS[self._reduce](math.exp(value) for delta in deltas for value in delta.logprobs or ()),
            tokens=sum(delta.prompt_tokens - delta.cached_tokens for delta in deltas),
        )

    async def _run_requests(self, requests: list[Request]) -> list[Delta]:
        if len(requests) == 1:  # This is the usual case, and it needs no asyncio task.
            return [await self._serve(requests[0], _ignore)]
        return await gather_or_cancel(self._serve(request, _ignore) for request in requests)

    def _choose_format(self, config: Any, hf_tokenizer: Any) -> HeadLoader:
        name = self._format_name or hub.prm_format_of(self.name, config.architectures)
        if name is None:
            raise ConfigError(
                f"Cannot tell how {self.name} marks steps: pass convention= one of {', '.join(PRM_FORMATS)}."
            )
        self._format = PRM_FORMATS[name](hf_tokenizer)
        return self._format.head


def _ignore(delta: Delta) -> None:
    """The score is in the final delta, so earlier ones are not needed."""
