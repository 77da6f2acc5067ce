"""`StructuredRequest`: a request that follows a grammar, may call tools, or both."""

import json
from collections.abc import Sequence
from functools import lru_cache

from scaffolding.types.prompt import ToolCall, ToolSpec
from scaffolding.types.sampling import is_constrained
from scaffolding.types.tasks import Delta, GenerateTask, call_id
from scaffolding.workers.common.text.detokenizer import Detokenizer, decode_bytes, split_incomplete_utf8
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.common.tool_calls.call_format import Schemas
from scaffolding.workers.common.tool_calls.history import NINE_CHARACTER_ID
from scaffolding.workers.common.tool_calls.parser import ToolCallParser
from scaffolding.workers.engine.request import Request
from scaffolding.workers.engine.scheduler.sequence import TokenLogprobs
from scaffolding.workers.engine.stop_filter import END, EVERY_TOKEN, stop_mask_of
from scaffolding.workers.engine.structured.constraint import Constraint
from scaffolding.workers.engine.structured.grammar import GrammarSpec
from scaffolding.workers.engine.structured.matcher import GrammarCompiler


class StructuredRequest(Request):
    """It sees every token that could belong to a tool call, or that could start or end a grammar."""

    def __init__(
        self, prompt: Sequence[int], task: GenerateTask, tokenizer: Tokenizer, eos_ids: frozenset[int], context: int
    ) -> None:
        self._task, self._tokenizer, self._context = task, tokenizer, context
        self._parser: ToolCallParser | None = None
        self._constraint: Constraint | None = None
        # A grammar ends the turn by itself, with the end token that the next turn's prompt has too.
        self._ends_at_call = not task.sampling.parallel_tool_calls and not is_constrained(task.sampling)
        super().__init__(prompt, task, tokenizer, eos_ids, context)
        # The parser may release the end of a stop string at a later token than the one that holds it.
        self._stop_mask = EVERY_TOKEN if self._parser and task.sampling.stop else self.sequence.stop_mask
        self.sequence.stop_mask = EVERY_TOKEN
        if self._parser and self._is_over(self._parser):
            self.finish_reason = "tool"

    async def constrain(self, spec: GrammarSpec, compiler: GrammarCompiler) -> None:
        constraint = self._constraint = Constraint(compiler, self._tokenizer, self.start)
        await constraint.begin(spec, self.sequence.tokens, self.sequence.turn_start)
        self._follow(constraint, len(self.sequence.tokens))

    def accept(self, token: int, token_logprobs: TokenLogprobs) -> bool:
        """Like `Request.accept`, but at a thought's tags it changes the sequence's grammar, and may commit nothing.

        Raises `WorkerError`, and commits nothing, if the grammar fails.
        """
        if constraint := self._constraint:
            accepted = constraint.advance(self.sequence.tokens, token)
            if constraint.matcher or self.sequence.matcher:  # Nothing changes while a thought goes on.
                self._follow(constraint, len(self.sequence.tokens) + accepted)
            if not accepted:
                return False
        if (parser := self._parser) is None:
            return super().accept(token, token_logprobs)
        self._append(token, token_logprobs)
        ended = token in self._eos_ids
        # Stop strings are matched only in the text outside tool calls, so none can cut a call in two.
        stopped = self._detokenizer.write(
            parser.flush() if ended else parser.push(self._tokenizer.marked_pieces[token])
        )
        if ended or stopped or self._is_over(parser):
            self.finish_reason = "tool" if parser.has_complete_call else "stop" if stopped else "end"
        elif len(self.sequence.tokens) == self.sequence.max_length:
            is_whole = parser.has_complete_call and not self._task.sampling.parallel_tool_calls
            self.finish_reason = "tool" if is_whole else "length"
        return self.finish_reason is not None

    def take_delta(self) -> Delta:
        delta = super().take_delta()
        if self._parser is None or self.finish_reason not in ("tool", "length"):
            return delta
        calls = self._parser.calls()[: None if self._task.sampling.parallel_tool_calls else 1]
        return delta.model_copy(update={"tool_calls": self._with_ids(calls)})

    def _encode_prefix(
        self, task: GenerateTask, hint: tuple[int, ...], tokenizer: Tokenizer
    ) -> tuple[tuple[int, ...], Detokenizer]:
        if not task.prompt.tools or task.sampling.tool_choice == "none":
            return super()._encode_prefix(task, hint, tokenizer)
        # A prefix's tokens also hold its tool calls and any bytes that the parser held back, which its text lacks. So
        # the tokens are used if parsing them gives that text.
        self._parser = self._new_parser()
        if len(hint) < self._context and (data := tokenizer.decode_marked(hint)) is not None:
            text, unfinished = split_incomplete_utf8(self._parser.push(data))
            if text == self.start.prefix:
                return hint, Detokenizer(tokenizer.pieces, task.sampling, self.start, unfinished)
        prefix, detokenizer = super()._encode_prefix(task, hint, tokenizer)
        self._parser = self._new_parser()
        if len(prefix) < self._context:  # a longer prefix ends the request at once
            self._parser.push(tokenizer.decode_marked(prefix) or b"")
        self._parser.mark_held_as_emitted()
        return prefix, detokenizer

    def _new_parser(self) -> ToolCallParser:
        call_format, schemas = self._tokenizer.chat.tools.format, _schemas_of(self._task.prompt.tools)
        return ToolCallParser(
            call_format, schemas, opener=self.start.opener, leading=is_constrained(self._task.sampling)
        )

    def _detokenize(self) -> None:
        if self._parser is None:
            super()._detokenize()
            return
        tokens = self.sequence.tokens
        data = decode_bytes(self._tokenizer.marked_pieces, tokens[self._detokenized :])
        self._detokenizer.write(self._parser.push(data))
        self._detokenized = len(tokens)

    def _follow(self, constraint: Constraint, consumed: int) -> None:
        """Give the sequence the constraint's matcher, which if it is new covers `consumed` of its tokens."""
        sequence, matcher = self.sequence, constraint.matcher
        if matcher is not sequence.matcher:
            sequence.constrain(matcher)
            if matcher:
                matcher.consumed = consumed
        if matcher is None:
            sequence.stop_mask = self._stop_mask | stop_mask_of([constraint.thought.closer], end=True)
        else:
            sequence.stop_mask = self._stop_mask | END if constraint.in_final_text and not self._parser else EVERY_TOKEN

    def _is_over(self, parser: ToolCallParser) -> bool:
        return parser.has_complete_call and (parser.awaits_results or self._ends_at_call)

    def _with_ids(self, calls: list[ToolCall]) -> tuple[ToolCall, ...]:
        """An id that the model wrote is kept, unless its template would refuse it or another call has it."""
        taken = {call.id for message in self._task.prompt.messages or () for call in message.tool_calls}
        for at, call in enumerate(calls):
            if call.id in taken or not NINE_CHARACTER_ID.fullmatch(call.id):
                calls[at] = call.model_copy(update={"id": call_id(self._task, at)})
            taken.add(calls[at].id)
        return tuple(calls)


@lru_cache(maxsize=64)
def _schemas_of(tools: tuple[ToolSpec, ...]) -> Schemas:
    return {tool.name: json.loads(tool.parameters) for tool in tools}
