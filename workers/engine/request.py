"""`Request`: turns a `GenerateTask` into a `Sequence`, and its sampled tokens into `Delta`s with text and usage."""

from collections import abc
from typing import Any

from scaffolding.types.candidate import FinishReason
from scaffolding.types.tasks import Delta, GenerateTask, TokenLogprob
from scaffolding.workers.common.text.detokenizer import Detokenizer, TurnStart, decode_bytes, must_see_every_token
from scaffolding.workers.common.text.token_array import token_array
from scaffolding.workers.common.text.tokenizer import Tokenizer
from scaffolding.workers.engine.scheduler.sequence import Sequence, TokenLogprobs
from scaffolding.workers.engine.stop_filter import EVERY_TOKEN, stop_mask_of


class Request:
    """One task in the engine. It is built on the caller's thread, and belongs to the engine's once it is submitted.

    A token must go through `accept` if it matches the sequence's `stop_mask` or reaches its `max_length`. The engine
    appends any other token straight to `sequence.tokens`, and it is detokenized later.
    """

    __slots__ = (
        "_detokenized",
        "_detokenizer",
        "_eos_ids",
        "_first_report",
        "_logprobs",
        "_opener",
        "_pieces",
        "_prefix_ids",
        "_reported",
        "finish_reason",
        "sequence",
        "start",
        "stream",
    )

    def __init__(
        self,
        prompt: abc.Sequence[int],
        task: GenerateTask,
        tokenizer: Tokenizer,
        eos_ids: frozenset[int],
        context: int,
        *,
        start: TurnStart | None = None,
    ) -> None:
        """A request that writes no text gives any `start`, which saves reading it from the end of the prompt."""
        sampling = task.sampling
        self._eos_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else eos_ids)}
        self.start = start or tokenizer.turn_start(task, prompt)
        self._opener = self.start.opener or task.thought_opener
        hint = task.prefix_ids or ()
        # Continuing a turn that has ended drops its end token.
        kept = hint[:-1] if hint and hint[-1] in self._eos_ids else hint
        prefix, self._detokenizer = self._encode_prefix(task, kept, tokenizer)
        tokens = token_array(prompt) + token_array(prefix)
        self._logprobs: list[TokenLogprobs] | None = [] if sampling.logprobs or sampling.confidence else None
        sees_all = self._logprobs is not None or must_see_every_token(sampling)
        sees_all |= bool(sampling.stop_token_ids) and (sampling.ignore_eos or self._eos_ids != eos_ids)
        self.sequence = Sequence(
            tokens=tokens,
            max_length=min(len(tokens) + sampling.max_tokens, context),
            sampling=sampling,
            seed=task.seed % 2**63,
            turn_start=len(prompt),
            stop_mask=EVERY_TOKEN if sees_all else stop_mask_of(sampling.stop, end=not sampling.ignore_eos),
        )
        self.stream = task.stream
        self.finish_reason: FinishReason | None = "length" if len(tokens) >= context else None
        self._pieces = tokenizer.pieces
        # The first delta reports the prefix's tokens if they differ from those that the task gave.
        self._prefix_ids = None if prefix == hint else prefix
        self._reported = self._detokenized = len(tokens)  # how much of `sequence.tokens` each stage has covered
        self._first_report = True

    def _encode_prefix(
        self, task: GenerateTask, hint: tuple[int, ...], tokenizer: Tokenizer
    ) -> tuple[tuple[int, ...], Detokenizer]:
        """Tokenize the turn so far, reusing `hint` where it fits. Returns the ids and their detokenizer."""
        prefix, unfinished = tokenizer.encode_prefix(self.start.prefix, hint)
        return prefix, Detokenizer(tokenizer.pieces, task.sampling, self.start, unfinished)

    @property
    def has_output(self) -> bool:
        return len(self.sequence.tokens) > self._reported

    def accept(self, token: int, token_logprobs: TokenLogprobs) -> bool:
        """Commit a sampled token, and return whether it ends the request."""
        self._append(token, token_logprobs)
        if token in self._eos_ids:
            self.finish_reason = "end"
        elif self._detokenizer.push(token):
            self.finish_reason = "stop"
        elif len(self.sequence.tokens) == self.sequence.max_length:
            self.finish_reason = "length"
        return self.finish_reason is not None

    def take_delta(self) -> Delta:
        """The text, tokens and usage that are new since the last call."""
        sequence = self.sequence
        new, self._reported = sequence.tokens[self._reported :].tolist(), len(sequence.tokens)
        self._detokenize()
        prompt_tokens = cached_tokens = 0
        if self._first_report:
            # The last input token is computed by the first decode, and not by prefill. A request that was aborted
            # before that decode counts only what it prefilled.
            prompt_tokens = sequence.input_length if sequence.started else sequence.prefilled
            cached_tokens = max(0, prompt_tokens - sequence.prefilled - 1)
        prompt_logprobs = self._take_prompt_logprobs() if new and self._first_report else None
        prefix_ids, self._prefix_ids, self._first_report = self._prefix_ids, None, False
        opener, self._opener = self._opener, ""
        speculated, sequence.speculated = sequence.speculated, 0
        return Delta(
            text=self._detokenizer.take(),
            token_ids=tuple(new),
            prompt_logprobs=prompt_logprobs,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            completion_tokens=len(new),
            speculated_tokens=speculated,
            prefix_ids=prefix_ids,
            thought_opener=opener,
            finish_reason=self.finish_reason,
            **self._take_logprobs(new),
        )

    def _append(self, token: int, token_logprobs: TokenLogprobs) -> None:
        """Commit a token. The caller must pass its text to the detokenizer."""
        tokens = self.sequence.tokens
        if self._detokenized < len(tokens):
            self._detokenize()
        tokens.append(token)
        self._detokenized += 1
        if self._logprobs is not None:
            self._logprobs.append(token_logprobs)

    def _detokenize(self) -> None:
        """Detokenize the tokens that bypassed `accept`."""
        tokens = self.sequence.tokens
        self._detokenizer.write(decode_bytes(self._pieces, tokens[self._detokenized :]))
        self._detokenized = len(tokens)

    def _take_logprobs(self, tokens: list[int]) -> dict[str, Any]:
        """The delta's log-probability fields. The batch may have computed more than this request asked for."""
        if self._logprobs is None:
            return {}
        sampling, taken, self._logprobs = self.sequence.sampling, self._logprobs, []
        fields: dict[str, Any] = {}
        if sampling.logprobs:
            fields |= {"logprobs": [each[0] for each in taken], "token_texts": self._token_texts(tokens)}
        if sampling.tempered_logprobs:
            fields["tempered_logprobs"] = [each[1] for each in taken]
        if sampling.confidence:
            fields["confidences"] = [each[2] for each in taken]
        if count := sampling.top_logprobs:
            fields["top_logprobs"] = [
                zip(self._token_texts(ids[:count]), values, strict=False) for *_, ids, values in taken
            ]
        return fields

    def _take_prompt_logprobs(self) -> tuple[TokenLogprob, ...] | None:
        sequence = self.sequence
        if not sequence.sampling.prompt_logprobs:
            return None
        taken, sequence.prompt_logprobs = sequence.prompt_logprobs, []
        first, *texts = self._token_texts(sequence.tokens[: sequence.input_length].tolist())
        rest = (
            TokenLogprob(text, logprob, tuple(zip(self._token_texts(ids), values, strict=True)))
            for text, (logprob, ids, values) in zip(texts, taken, strict=True)
        )
        return TokenLogprob(first, None, ()), *rest

    def _token_texts(self, tokens: list[int]) -> list[str]:
        return [self._pieces[token].decode(errors="backslashreplace") for token in tokens]
