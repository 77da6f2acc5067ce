"""Converts a task to TensorRT-LLM's token ids and `SamplingParams`, and its results back to `Delta`s.

We detokenize and match stop strings ourselves. The library matches a stop string as token ids, and where that fails it
truncates the text but not the ids. A continuation needs the ids and the text to agree.
"""

from typing import Any

from scaffolding.errors import WorkerError
from scaffolding.types.candidate import FinishReason
from scaffolding.types.sampling import options_in_use
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.workers.common.detokenizer import Detokenizer
from scaffolding.workers.common.trtllm import TURN_PENALTIES
from scaffolding.workers.trtllm.loader import GRAMMARS, LoadedLLM


class LLMRequest:
    """One generation. The library tokenizes `multimodal` inputs, so their length is known only from its response."""

    def __init__(self, task: GenerateTask, model: LoadedLLM, multimodal: dict[str, Any] | None = None) -> None:
        self._multimodal = multimodal
        self._task = task
        self._model = model
        self._eos_ids = frozenset() if task.sampling.ignore_eos else model.eos_ids
        variables = model.tokenizer.thinking.variables(task.sampling)
        prompt = () if multimodal else model.tokenizer.encode_prompt(task.prompt, variables)
        start = model.tokenizer.turn_start(task, prompt)
        sampled_ids = () if multimodal else task.prefix_ids or ()
        # Continuing a finished turn removes its EOS token.
        ended = bool(sampled_ids) and sampled_ids[-1] in self._eos_ids
        prefix, unfinished = model.tokenizer.encode_prefix(start.prefix, sampled_ids[:-1] if ended else sampled_ids)
        ids = [*prompt, *prefix]
        self.inputs = multimodal or ids
        self._turn_start = len(prompt)
        self._limit = min(task.sampling.max_tokens, model.context - len(ids))
        self.finish_reason: FinishReason | None = None if self._limit > 0 else "length"
        self._detokenizer = Detokenizer(model.tokenizer.pieces, task.sampling, start, unfinished)
        self._tokens: list[int] = []
        self._logprobs: list[dict[int, Any]] = []
        self._reported = 0  # How many of `_tokens` earlier deltas have carried.
        same = tuple(prefix) == (task.prefix_ids or ())
        self._first_delta_fields: dict[str, Any] = {"prefix_ids": None if same else prefix}

    @property
    def has_output(self) -> bool:
        return len(self._tokens) > self._reported

    def sampling_params(self) -> Any:
        """Return a new object each time, since the library modifies it."""
        sampling = self._task.sampling
        # Every option is set explicitly, since None can mean greedy decoding or the checkpoint's own default.
        names = self._model.options - {"stop", "logprobs", "top_logprobs", *GRAMMARS}
        fields = {name: getattr(sampling, name) for name in names}
        if options_in_use(sampling) & TURN_PENALTIES:
            fields["prompt_ignore_length"] = self._turn_start
        if self._multimodal:
            fields["add_special_tokens"] = False  # The chat template has already written them.
        if grammar := {theirs: value for ours, theirs in GRAMMARS.items() if (value := getattr(sampling, ours))}:
            fields["guided_decoding"] = self._model.guided_params(**grammar)
        return self._model.sampling_params(
            **fields,
            max_tokens=self._limit,
            seed=self._task.seed,
            logprobs=max(1, sampling.top_logprobs) if sampling.logprobs else None,
            stop_token_ids=sorted(self._eos_ids) or None,  # Older releases know only the tokenizer's EOS token.
            include_stop_str_in_output=True,  # Otherwise a stop token would be trimmed, and missing from usage.
            detokenize=False,
        )

    def update(self, result: Any) -> None:
        """Consume the new tokens in the library's result, whose lists are cumulative."""
        if error := getattr(result, "error", None):
            raise WorkerError(error)
        output = result.outputs[0]
        if not self._tokens:
            length = len(result.prompt_token_ids if self._multimodal else self.inputs)
            self._first_delta_fields |= {
                "prompt_tokens": length,
                "cached_tokens": min(getattr(result, "cached_tokens", 0), length),
            }
        for token in output.token_ids[len(self._tokens) :]:
            if self._task.sampling.logprobs:
                self._logprobs.append(output.logprobs[len(self._tokens)])
            self._tokens.append(token)
            if token in self._eos_ids:
                self.finish_reason = "end"
            elif self._detokenizer.push(token):
                self.finish_reason = "stop"
            if self.finish_reason:
                return
        if result.finished:
            if output.finish_reason not in ("stop", "length"):
                raise WorkerError(f"it ended the request early ({output.finish_reason})")
            self.finish_reason = "end" if output.finish_reason == "stop" else "length"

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
