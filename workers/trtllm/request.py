"""One task on TensorRT-LLM: token ids and `SamplingParams` in, `Delta`s out.

Text is made here rather than by the library. It matches a stop string as token ids, and where that fails it cuts the
text but not the ids, which a continuation needs to agree with the text.
"""

from typing import Any

from scaffolding.errors import WorkerError
from scaffolding.types.candidate import FinishReason
from scaffolding.types.sampling import options_in_use
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.workers.common.tokenizer import Detokenizer
from scaffolding.workers.trtllm.loader import GRAMMARS, Model

TURN_PENALTIES = {"presence_penalty", "frequency_penalty"}  # the library must be told where the turn begins


class Request:
    """With `multimodal` inputs, the library makes the ids, and their count is known only from its first response."""

    def __init__(self, task: GenerateTask, model: Model, multimodal: dict[str, Any] | None = None) -> None:
        self._multimodal = multimodal
        self._task = task
        self._model = model
        self._eos_ids = frozenset() if task.sampling.ignore_eos else model.eos_ids
        prompt = () if multimodal else model.tokenizer.encode_prompt(task.prompt)
        hint = () if multimodal else task.prefix_ids or ()
        ended = bool(hint) and hint[-1] in self._eos_ids  # to continue a turn that has ended is to take its end back
        prefix, unfinished = model.tokenizer.encode_prefix(task.prefix, hint[:-1] if ended else hint)
        ids = [*prompt, *prefix]
        self.inputs = multimodal or ids
        self._turn_start = len(prompt)
        self._limit = min(task.sampling.max_tokens, model.context - len(ids))
        self.finish_reason: FinishReason | None = None if self._limit > 0 else "length"
        self._detokenizer = Detokenizer(model.tokenizer.pieces, task.sampling.stop, unfinished)
        self._tokens: list[int] = []
        self._logprobs: list[dict[int, Any]] = []
        self._reported = 0  # of `_tokens`
        same = tuple(prefix) == (task.prefix_ids or ())
        self._once: dict[str, Any] = {"prefix_ids": None if same else prefix}  # for the next report

    @property
    def has_output(self) -> bool:
        return len(self._tokens) > self._reported

    def sampling_params(self) -> Any:
        """A new object each time, since the library writes to it."""
        sampling = self._task.sampling
        # Everything is stated: None can mean greedy, or the checkpoint's own default.
        names = self._model.options - {"stop", "logprobs", "top_logprobs", *GRAMMARS}
        fields = {name: getattr(sampling, name) for name in names}
        if options_in_use(sampling) & TURN_PENALTIES:
            fields["prompt_ignore_length"] = self._turn_start
        if self._multimodal:
            fields["add_special_tokens"] = False  # the chat template has written them
        if grammar := {theirs: value for ours, theirs in GRAMMARS.items() if (value := getattr(sampling, ours))}:
            fields["guided_decoding"] = self._model.guided_params(**grammar)
        return self._model.sampling_params(
            **fields,
            max_tokens=self._limit,
            seed=self._task.seed,
            logprobs=max(1, sampling.top_logprobs) if sampling.logprobs else None,
            stop_token_ids=sorted(self._eos_ids) or None,  # older releases know only the tokenizer's
            include_stop_str_in_output=True,  # or that last token would be trimmed, and go uncounted
            detokenize=False,
        )

    def read(self, result: Any) -> None:
        """Take in what is new in the library's result, whose lists grow with each response."""
        if error := getattr(result, "error", None):
            raise WorkerError(error)
        output = result.outputs[0]
        if not self._tokens:
            read = len(result.prompt_token_ids if self._multimodal else self.inputs)
            self._once |= {"prompt_tokens": read, "cached_tokens": min(getattr(result, "cached_tokens", 0), read)}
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

    def report(self) -> Delta:
        """All that is new since the last report."""
        tokens, tables = self._tokens[self._reported :], self._logprobs[self._reported :]
        fields, self._once, self._reported = self._once, {}, len(self._tokens)
        if self._task.sampling.logprobs:
            fields["logprobs"] = [table[token].logprob for token, table in zip(tokens, tables, strict=True)]
            fields["token_texts"] = [self._spelled(token) for token in tokens]
        if self._task.sampling.top_logprobs:
            fields["top_logprobs"] = [self._likeliest(table) for table in tables]
        return Delta(
            text=self._detokenizer.take(),
            token_ids=tuple(tokens),
            completion_tokens=len(tokens),
            finish_reason=self.finish_reason,
            **fields,
        )

    def _likeliest(self, table: dict[int, Any]) -> list[tuple[str, float]]:
        """The table also holds the sampled token, however unlikely."""
        order = sorted(table, key=lambda token: -table[token].logprob)[: self._task.sampling.top_logprobs]
        return [(self._spelled(token), table[token].logprob) for token in order]

    def _spelled(self, token: int) -> str:
        return self._model.tokenizer.pieces[token].decode(errors="backslashreplace")
