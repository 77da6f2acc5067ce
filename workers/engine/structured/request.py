"""`StructuredRequest`: a request that follows a grammar, may call tools, or both. It must see every token."""

from collections.abc import Sequence

from scaffolding.types.prompt import ToolCall
from scaffolding.types.sampling import forces_call
from scaffolding.types.tasks import Delta, GenerateTask, call_id
from scaffolding.workers.common.detokenizer import Detokenizer, split_incomplete_utf8
from scaffolding.workers.common.tokenizer import Tokenizer
from scaffolding.workers.common.tool_calls.parser import ToolCallParser
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.scheduler.sequence import TokenLogprobs
from scaffolding.workers.engine.stop_filter import EVERY_TOKEN


class StructuredRequest(Request):
    def __init__(
        self, prompt: Sequence[int], task: GenerateTask, tokenizer: Tokenizer, eos_ids: frozenset[int], context: int
    ) -> None:
        self._task = task
        self._context = context
        self._marked = tokenizer.marked_pieces
        self._parser: ToolCallParser | None = None
        self._calls: list[ToolCall] = []
        super().__init__(prompt, task, tokenizer, eos_ids, context)
        self.sequence.stop_mask = EVERY_TOKEN

    def _encode_prefix(
        self, task: GenerateTask, hint: tuple[int, ...], tokenizer: Tokenizer
    ) -> tuple[tuple[int, ...], Detokenizer]:
        sampling, chat = task.sampling, tokenizer.chat
        if not task.prompt.tools or sampling.tool_choice == "none":
            return super()._encode_prefix(task, hint, tokenizer)
        guided = sampling.json_schema is not None or sampling.regex is not None or forces_call(sampling)
        reasoning = bool(self.start.opener) and not guided
        # A prefix's tokens also hold its tool calls and any bytes that the parser held back, which its text lacks. So
        # the tokens are used if parsing them gives that text.
        self._parser = ToolCallParser(chat.tools.dialect, reasoning=reasoning, leading=guided)
        if len(hint) < self._context and (data := tokenizer.decode_marked(hint)) is not None:
            text, unfinished = split_incomplete_utf8(self._parser.push(data))
            if text == self.start.prefix:
                return hint, Detokenizer(tokenizer.pieces, sampling, self.start, unfinished)
        prefix, detokenizer = super()._encode_prefix(task, hint, tokenizer)
        self._parser = ToolCallParser(chat.tools.dialect, reasoning=reasoning, leading=guided)
        if len(prefix) < self._context:  # a longer prefix ends the request at once
            self._parser.push(tokenizer.decode_marked(prefix) or b"")
        self._parser.mark_held_as_emitted()
        return prefix, detokenizer

    def accept(self, token: int, token_logprobs: TokenLogprobs) -> bool:
        """Like `Request.accept`. Raises `WorkerError`, and commits nothing, if the grammar rejects the token."""
        if self.sequence.matcher:
            self.sequence.matcher.advance(token)
        if self._parser is None:
            return super().accept(token, token_logprobs)
        self._append(token, token_logprobs)
        ended = token in self._eos_ids
        # Stop strings are matched only in the text outside tool calls, so none can cut a call in two.
        stopped = self._detokenizer.write(self._parser.flush() if ended else self._parser.push(self._marked[token]))
        if ended or stopped:
            self._calls = self._parser.calls()
            self.finish_reason = "tool" if self._calls else "stop" if stopped else "end"
        elif len(self.sequence.tokens) == self.sequence.max_length:
            self.finish_reason = "length"
        return self.finish_reason is not None

    def take_delta(self) -> Delta:
        delta = super().take_delta()
        if self.finish_reason != "tool":
            return delta
        calls = [call.model_copy(update={"id": call_id(self._task, at)}) for at, call in enumerate(self._calls)]
        return delta.model_copy(update={"tool_calls": tuple(calls)})
