"""Converts a task to TensorRT-LLM's token ids and `SamplingParams`, and its results back to `Delta`s.

We detokenize and match stop strings ourselves. The library matches a stop string as token ids, and where that fails it
truncates the text but not the ids. A continuation needs the ids and the text to agree.
"""

from typing import Any

from scaffolding.errors import WorkerError
from scaffolding.types.candidate import FinishReason
from scaffolding.types.sampling import is_constrained, options_in_use
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.workers.common.text.detokenizer import Detokenizer, decode_bytes
from scaffolding.workers.common.text.thinking import TEMPLATE_OPTIONS
from scaffolding.workers.common.trtllm import TURN_PENALTIES
from scaffolding.workers.trtllm.loader import GRAMMARS, LoadedLLM
from scaffolding.workers.trtllm.thought_end import ThoughtEnd

_FIRST_ROUND = 1024  # in tokens


class LLMRequest:
    """One generation, which the library runs as one or more rounds, each continuing from the tokens so far.

    The library's scheduler reserves KV cache for all of a request's `max_tokens`, so a large limit would shrink its
    batch. A round therefore asks for only as many tokens again as have been written. A grammar also gets a round of its
    own, after the thought.

    The library tokenizes `multimodal` inputs, so their length is known only from its response.
    """

    def __init__(self, task: GenerateTask, model: LoadedLLM, multimodal: dict[str, Any] | None = None) -> None:
        self._multimodal = multimodal
        self._task = task
        self._model = model
        tokenizer, sampling = model.tokenizer, task.sampling
        self._eos_ids = frozenset() if sampling.ignore_eos else tokenizer.eos_ids
        prompt = () if multimodal else tokenizer.encode_prompt(task.prompt, tokenizer.thinking.variables(sampling))
        self._start = start = tokenizer.turn_start(task, multimodal["prompt"] if multimodal else prompt)
        sampled_ids = () if multimodal else task.prefix_ids or ()
        # Continuing a finished turn removes its EOS token.
        ended = bool(sampled_ids) and sampled_ids[-1] in self._eos_ids
        prefix, unfinished = tokenizer.encode_prefix(start.prefix, sampled_ids[:-1] if ended else sampled_ids)
        self._ids = [*prompt, *prefix]
        self._turn_start = len(prompt)
        self._limit = min(sampling.max_tokens, model.context - len(self._ids))
        self.finish_reason: FinishReason | None = None if self._limit > 0 else "length"
        self._detokenizer = Detokenizer(tokenizer.pieces, sampling, start, unfinished)
        # This is set for as long as the grammar waits for the thought to end.
        self._thought_end = ThoughtEnd(start) if is_constrained(sampling) and start.may_think else None
        self._tokens: list[int] = []
        self._logprobs: list[dict[int, Any]] = []
        self._reported = 0  # How many of `_tokens` earlier deltas have carried.
        self.in_round = False
        self.rounds = 0
        self._asked = self._seen = self._accepted = 0  # counts of this round's tokens
        same = tuple(prefix) == (task.prefix_ids or ())
        self._first_delta_fields: dict[str, Any] = {
            "prefix_ids": None if same else prefix,
            "thought_opener": start.opener or task.thought_opener,
        }

    @property
    def has_output(self) -> bool:
        return len(self._tokens) > self._reported

    def next_round(self) -> tuple[Any, Any]:
        """The library's inputs and `SamplingParams` for the next round."""
        self._asked, self._seen, self._accepted, self.in_round = self._round_size(), 0, 0, True
        params = self._sampling_params()
        self.rounds += 1
        if not self._multimodal:
            return self._ids + self._tokens, params
        written = decode_bytes(self._model.tokenizer.pieces, self._tokens).decode(errors="replace")
        return self._multimodal | {"prompt": self._multimodal["prompt"] + self._start.prefix + written}, params

    def _round_size(self) -> int:
        written = len(self._tokens)
        size, left = max(_FIRST_ROUND, written), self._limit - written
        # A grammar would start again, images would be read again, and a long input would be refused.
        is_last = self._is_guided or self._multimodal or len(self._ids) + written + size > self._model.max_input
        return left if is_last else min(size, left)

    @property
    def _is_guided(self) -> bool:
        return self._thought_end is None and is_constrained(self._task.sampling)

    def _sampling_params(self) -> Any:
        """Return a new object each time, since the library modifies it."""
        sampling = self._task.sampling
        # Every option is set explicitly, since None can mean greedy decoding or the checkpoint's own default.
        names = self._model.options - {"stop", "logprobs", "top_logprobs", *GRAMMARS, *TEMPLATE_OPTIONS}
        fields = {name: getattr(sampling, name) for name in names}
        if options_in_use(sampling) & TURN_PENALTIES:
            fields["prompt_ignore_length"] = self._turn_start
        if self._multimodal:
            fields["add_special_tokens"] = False  # The chat template has already written them.
        if self._is_guided:
            grammar = {theirs: value for ours, theirs in GRAMMARS.items() if (value := getattr(sampling, ours))}
            fields["guided_decoding"] = self._model.guided_params(**grammar)
        return self._model.sampling_params(
            **fields,
            max_tokens=self._asked,
            seed=self._task.seed + self.rounds,  # The same seed would repeat the last round's random numbers.
            logprobs=max(1, sampling.top_logprobs) if sampling.logprobs else None,
            stop_token_ids=sorted(self._eos_ids) or None,  # Older releases know only the tokenizer's EOS token.
            include_stop_str_in_output=True,  # Otherwise a stop token would be trimmed, and missing from usage.
            detokenize=False,
        )

    def update(self, result: Any) -> None:
        """Consume the new tokens in the library's result for this round, whose lists are cumulative."""
        if error := getattr(result, "error", None):
            raise WorkerError(error)
        output = result.outputs[0]
        if self.rounds == 1 and not self._seen:
            length = len(result.prompt_token_ids if self._multimodal else self._ids)
            self._first_delta_fields |= {
                "prompt_tokens": length,
                "cached_tokens": min(getattr(result, "cached_tokens", 0), length),
            }
        for token in output.token_ids[self._seen :]:
            self._seen += 1
            if watcher := self._thought_end:
                watcher.push(self._model.tokenizer.pieces[token])
                if watcher.passed or (token in self._eos_ids and not watcher.in_thought):
                    self._thought_end, self.in_round = None, False
                    return
                if watcher.undecided:
                    continue
            while self._accepted < self._seen:
                if self._accept(output):
                    return
        if result.finished:
            self._end_round(output)

    def _accept(self, output: Any) -> bool:
        """Add the round's next token to the turn, and return whether it ends the turn."""
        token = output.token_ids[self._accepted]
        if self._task.sampling.logprobs:
            self._logprobs.append(output.logprobs[self._accepted])
        self._tokens.append(token)
        self._accepted += 1
        if token in self._eos_ids:
            self.finish_reason = "end"
        elif self._detokenizer.push(token):
            self.finish_reason = "stop"
        self.in_round = self.finish_reason is None
        return not self.in_round

    def _end_round(self, output: Any) -> None:
        if output.finish_reason not in ("stop", "length"):
            raise WorkerError(f"it ended the request early ({output.finish_reason})")
        if output.finish_reason == "stop" and self._thought_end and not self._thought_end.in_thought:
            self._thought_end, self.in_round = None, False  # The C++ runtime leaves the EOS token out.
            return
        while self._accepted < self._seen:
            if self._accept(output):
                return
        self.in_round = False
        if output.finish_reason == "stop":
            self.finish_reason = "end"
        # A round is cut short where the library has lowered its context to what the KV cache holds.
        elif self._seen < self._asked or len(self._tokens) >= self._limit:
            self.finish_reason = "length"

    def take_delta(self) -> Delta:
        """Return everything that is new since the last delta."""
        tokens, tables = self._tokens[self._reported :], self._logprobs[self._reported :]
        fields, self._first_delta_fields, self._reported = self._first_delta_fields, {}, len(self._tokens)
        if self._task.sampling.logprobs:
            fields["logprobs"] = [table[token].logprob for token, table in zip(tokens, tables, strict=True)]
            fields["token_texts"] = [self._token_text(token) for token in tokens]
        if self._task.sampling.top_logprobs:
            fields["top_logprobs"] = [self._top_logprobs(table) for table in tables]
        return Delta(
            text=self._detokenizer.take(),
            token_ids=tuple(tokens),
            completion_tokens=len(tokens),
            finish_reason=self.finish_reason,
            **fields,
        )

    def _top_logprobs(self, table: dict[int, Any]) -> list[tuple[str, float]]:
        """Keep the likeliest entries. The library's table also holds the sampled token, however unlikely it is."""
        order = sorted(table, key=lambda token: -table[token].logprob)[: self._task.sampling.top_logprobs]
        return [(self._token_text(token), table[token].logprob) for token in order]

    def _token_text(self, token: int) -> str:
        return self._model.tokenizer.pieces[token].decode(errors="backslashreplace")
