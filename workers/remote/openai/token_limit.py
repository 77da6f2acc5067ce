"""Keeps `max_tokens` within what a server takes. Many refuse a limit that is past the context or the model's own."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from scaffolding.errors import PromptTooLong, WorkerError, WorkerUnavailable
from scaffolding.types.prompt import Prompt
from scaffolding.types.tasks import GenerateTask
from scaffolding.workers.remote.errors import OverTokenRate
from scaffolding.workers.remote.openai.discovery import ServerInfo
from scaffolding.workers.remote.openai.protocol.refusals import LengthRefusal, length_refusal

T = TypeVar("T")

_RARELY_REFUSED = 1024  # A limit this low needs no trial, and a guess below it is not kept for other prompts.
_LOWEST_OUTPUT_LIMIT = 256
_TEMPLATE_TOKENS, _IMAGE_TOKENS = 64, 1024  # For estimating a prompt's length.
_MAX_PROMPTS = 256


class TokenLimit:
    """The limits of one served model, from /v1/models and from its refusals."""

    def __init__(self, info: ServerInfo) -> None:
        self._context, self._output_limit = info.context, info.output_limit
        self._is_guess = info.context is None  # The server has not stated its context length.
        self._prompt_tokens: dict[tuple[Prompt, str], int] = {}  # What refusals have shown, by prompt and prefix.
        # A refusal comes at once, but a whole response only when it is written. So the first request goes alone for
        # this many seconds, and its siblings are spared the same refusal.
        self._head_start = min(max(0.1, 4 * info.round_trip), 2.0)
        self._needs_trial = info.capabilities is None  # Our own server refuses only a limit above its budget.
        self._tried: asyncio.Event | None = None

    def may_not_fit(self, task: GenerateTask) -> bool:
        """Whether the prompt's exact length could matter. A token has at least one byte."""
        return self._context is not None and task.sampling.max_tokens + 3 * _estimate(task) > self._context

    async def send(
        self,
        task: GenerateTask,
        prompt_tokens: int | None,
        send: Callable[[int], Awaitable[T]],
        *,
        repeatable: Callable[[], bool],
    ) -> T:
        """Call `send` with the highest `max_tokens` that the server takes, up to the task's.

        `repeatable` is false once the server has begun to answer.
        """
        first = None
        if self._tried:
            await self._tried.wait()
        elif self._needs_trial and task.sampling.max_tokens > _RARELY_REFUSED and self._is_guess:
            first = self._tried = asyncio.Event()
        limit, guessed_from = self._fit(task, prompt_tokens), None

        def accepted() -> None:
            if guessed_from:
                self._keep_guess(task, limit, guessed_from)
            if first:
                first.set()

        try:
            while True:
                timer = None
                if first and not first.is_set():
                    timer = asyncio.get_running_loop().call_later(self._head_start, accepted)
                try:
                    reply = await send(limit)
                except (WorkerError, PromptTooLong, OverTokenRate) as error:
                    # An account's rate says nothing of the model, so only our own default gives way to it.
                    if isinstance(error, OverTokenRate) and "max_tokens" in task.sampling.model_fields_set:
                        raise
                    refusal = None if isinstance(error, WorkerUnavailable) else length_refusal(error, limit)
                    if refusal is None or not repeatable():
                        raise
                    self._keep_facts(task, refusal)
                    lower, guessed_from = self._fit(task, prompt_tokens), None
                    if lower >= limit and not refusal.prompt:
                        lower, guessed_from = self._guess(task, limit, refusal), refusal
                    if not 0 < lower < limit or (refusal.prompt or 0) >= (refusal.context or 1):
                        raise
                    limit = lower
                else:
                    accepted()
                    return reply
                finally:
                    if timer:
                        timer.cancel()
        finally:
            if first:
                first.set()

    def _fit(self, task: GenerateTask, prompt_tokens: int | None) -> int:
        limit = min(task.sampling.max_tokens, self._output_limit or task.sampling.max_tokens)
        if (context := self._context) is None:
            return limit
        if self._prompt_tokens:
            prompt_tokens = self._prompt_tokens.get((task.prompt, task.prefix), prompt_tokens)
        if prompt_tokens is not None:
            return max(1, min(limit, context - prompt_tokens))
        estimate = _estimate(task, context)
        if limit <= context - estimate // 2:  # It may well fit, and a refusal costs less than a cut-off sample.
            return limit
        return max(1, min(limit, max(context - estimate, context // 8)))

    def _guess(self, task: GenerateTask, limit: int, refusal: LengthRefusal) -> int:
        """A lower limit to try where the server gives no count. Its own limits are nearly always powers of two."""
        if not refusal.of_context:
            return 1 << (limit - 1).bit_length() - 1 if limit > _LOWEST_OUTPUT_LIMIT else 0
        if self._context and not self._is_guess:  # The prompt is longer than we estimated.
            return limit * 3 // 4 if limit > self._context // 8 else limit // 4
        estimate = _estimate(task)
        context = 1 << (limit + estimate - 1).bit_length() - 1
        return max(context - estimate, limit // 4)

    def _keep_facts(self, task: GenerateTask, refusal: LengthRefusal) -> None:
        if refusal.context:
            self._context, self._is_guess = refusal.context, False
        self._output_limit = refusal.output_limit or self._output_limit
        if refusal.prompt:
            self._keep_prompt_tokens(task, refusal.prompt)

    def _keep_guess(self, task: GenerateTask, limit: int, refusal: LengthRefusal) -> None:
        if not refusal.of_context:
            self._output_limit = limit if limit >= _RARELY_REFUSED else self._output_limit
            return
        if self._context is None or (self._is_guess and limit >= _RARELY_REFUSED):
            self._context = max(limit + _estimate(task), 2 * _RARELY_REFUSED)
        self._keep_prompt_tokens(task, self._context - limit)

    def _keep_prompt_tokens(self, task: GenerateTask, count: int) -> None:
        if len(self._prompt_tokens) >= _MAX_PROMPTS:
            del self._prompt_tokens[next(iter(self._prompt_tokens))]
        self._prompt_tokens[task.prompt, task.prefix] = count


def _estimate(task: GenerateTask, context: int | None = None) -> int:
    """The tokens of the prompt and the prefix, erring high for most text."""
    prompt = task.prompt
    texts = [task.prefix, prompt.text or "", *(message.content for message in prompt.messages or ())]
    texts += [call.arguments for message in prompt.messages or () for call in message.tool_calls]
    texts += [tool.description + tool.parameters for tool in prompt.tools]
    size = sum(len(text.encode(errors="replace")) for text in texts)
    template = min(_TEMPLATE_TOKENS, context // 16) if context else _TEMPLATE_TOKENS
    return size // 3 + len(prompt.token_ids or ()) + template + _IMAGE_TOKENS * len(prompt.images)
