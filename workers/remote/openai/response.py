"""Parses a completion response, whole or streamed, into `Delta`s."""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from scaffolding.answers import Json
from scaffolding.errors import ConfigError, WorkerError, WorkerUnavailable
from scaffolding.types.candidate import FinishReason
from scaffolding.types.prompt import ToolCall
from scaffolding.types.stop_strings import find_stop
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.remote.openai.profiles import Profile
from scaffolding.workers.remote.openai.schema import CompletionChoice, CompletionChunk, Logprobs, TokenLogprob, parse
from scaffolding.workers.remote.openai.tool_calls import ToolCallAccumulator

_INTERRUPTED = {"abort", "cancelled", "error", "timeout"}
_UNKNOWN_LOGPROB = -9999.0  # OpenAI and trtllm-serve send this for a token outside the top log-probabilities.
_CHARACTERS_PER_TOKEN = 4  # This estimates the tokens of a whole response that reports no usage.


class ResponseParser:
    """Parses the response to one task. Call `feed` with each chunk, and then `finish`.

    `streamed` says whether the server was asked to stream. Deltas are emitted as they arrive only if the task itself
    streams, and are otherwise buffered until `flush` or `finish`.
    """

    def __init__(self, task: GenerateTask, profile: Profile, emit: Emit, worker_name: str, *, streamed: bool) -> None:
        self._task, self._profile, self._emit, self._worker_name, self._streamed = (
            task,
            profile,
            emit,
            worker_name,
            streamed,
        )
        self._text: list[str] = []
        self._json_text: list[str] = []  # The whole text, kept only under a JSON schema, to check it at the end.
        self._calls = ToolCallAccumulator()
        self._tokens: list[TokenLogprob] = []
        self._token_ids: list[int] | None = None
        self._prefix_ids: tuple[int, ...] | None = None
        # Each list is [prompt, cached, completion] tokens: the totals so far, and the part already put in deltas.
        self._usage = [0, 0, 0]
        self._reported = [0, 0, 0]
        self._has_text = self._has_logprobs = self._thinking = False
        self._tail = ""  # The end of the text so far, in which a stop string may have begun.
        self._stopped = False  # A stop string has matched.
        self._finish_reason: str | None = None

    def feed(self, event: Any) -> bool:
        """Read a whole response or one event. Return True to disconnect, after a stop string that only we know of."""
        chunk = parse(CompletionChunk, event, self._worker_name)
        known = len(self._tokens)
        if chunk.choices:
            self._read_choice(chunk.choices[0])
        self._read_usage(chunk)
        if any(token.logprob == _UNKNOWN_LOGPROB for token in self._tokens[known:]):
            del self._tokens[known:]
            raise WorkerError(
                f"{self._worker_name} left out the log-probability of a sampled token that was not among the "
                "likeliest: score with a reward, or lower temperature or top_p."
            )
        if self._stopped and self._profile.keep_stop_fields is None and self._finish_reason is None:
            return True
        if self._task.stream:
            self.flush()
        return False

    def flush(self) -> None:
        """Emit whatever is buffered."""
        if self._text or self._tokens or self._token_ids or self._usage != self._reported:
            self._emit(self._delta(None))

    def finish(self) -> Delta:
        """Return the last delta, or raise if the response is incomplete."""
        reason = self._finish_reason
        if not self._stopped:
            if reason is None and not self._streamed:
                raise WorkerError(f"{self._worker_name} sent a reply with no choices.")
            if reason is None or reason in _INTERRUPTED:
                raise WorkerUnavailable(
                    f"{self._worker_name} broke off before the answer ended ({reason or 'no reason'})."
                )
            if reason == "content_filter":
                raise WorkerError(f"{self._worker_name} withheld the answer: its content filter matched.")
        if self._task.sampling.logprobs and self._has_text and not self._has_logprobs:
            raise ConfigError(f"{self._worker_name} sent no logprobs: drop that option, or score with a reward.")
        if self._stopped or reason == "length":  # Tool calls may be unfinished, and must not run.
            return self._delta("stop" if self._stopped else "length")
        calls = self._calls.finish(self._task)
        if not self._profile.native:
            self._check_constraints_held(calls)
        return self._delta("tool", tool_calls=calls) if calls else self._delta("end")

    def _check_constraints_held(self, calls: tuple[ToolCall, ...]) -> None:
        """Catch an ignored constraint: a gateway or another release may drop an option that the profile relies on."""
        sampling, names = self._task.sampling, {call.name for call in calls}
        choice = sampling.tool_choice
        obeyed = {"auto": True, "none": not calls, "required": bool(calls)}.get(choice, names == {choice})
        if not obeyed:
            raise WorkerError(f"{self._worker_name} ignored tool_choice={choice!r}: check that it can enforce one.")
        if sampling.json_schema and not calls and Json().extract("".join(self._json_text)) is None:
            raise WorkerError(
                f"{self._worker_name} sent no JSON: the model refused, or the server ignores json_schema."
            )

    def _read_choice(self, choice: CompletionChoice) -> None:
        sampling = self._task.sampling
        whole = not self._streamed or choice.message is not None
        self._finish_reason = choice.finish_reason or self._finish_reason or ("stop" if whole else None)
        text, message = self._text_of(choice), choice.message or choice.delta
        size = len(text)
        if message and message.tool_calls:
            size += sum([self._calls.feed(piece, whole=whole) for piece in message.tool_calls])
        tokens = _tokens(choice.logprobs) if sampling.logprobs and choice.logprobs else []
        self._tokens += tokens
        self._has_logprobs |= bool(tokens)

        # Estimate the completion tokens until the server reports usage. Most servers send one token in each event.
        if self._profile.native and choice.token_ids is not None:
            self._token_ids = [*(self._token_ids or ()), *choice.token_ids]
            estimate = len(choice.token_ids)
        elif whole and not tokens:
            estimate = (
                sampling.max_tokens if self._finish_reason == "length" else math.ceil(size / _CHARACTERS_PER_TOKEN)
            )
        else:
            estimate = len(tokens) if self._has_logprobs else bool(size)
        self._usage[2] = min(self._usage[2] + estimate, sampling.max_tokens)
        if self._profile.native and choice.prefix_token_ids is not None:
            self._prefix_ids = choice.prefix_token_ids

        if sampling.stop:
            text = self._truncate_at_stop(text, choice.stop_reason)
        if text:
            self._text.append(text)
            self._has_text = True
            if sampling.json_schema:
                self._json_text.append(text)

    def _text_of(self, choice: CompletionChoice) -> str:
        """The choice's text, with any reasoning that the server parsed out put back between <think> tags."""
        message = choice.message or choice.delta
        if message is None:
            return choice.text or ""
        text = message.reasoning_content or message.reasoning or ""
        if text and not self._thinking:
            self._thinking = True
            text = text if self._task.prefix else f"<think>{text}"
        content = message.content or message.refusal or ""
        if content or message.tool_calls:
            text += f"</think>{content}" if self._thinking else content
            self._thinking = False
        return text

    def _truncate_at_stop(self, text: str, server_stop: object) -> str:
        """`text` up to the end of the first stop string, which may have begun in an earlier chunk.

        `server_stop` is the stop string that the server says it matched, if any.
        """
        if self._stopped:
            return ""
        stops, window = self._task.sampling.stop, self._tail + text
        if (end := find_stop(window, stops)) is not None:
            self._stopped = True
            return window[len(self._tail) : end]
        self._tail = window[-max(map(len, stops)) :]
        # The server trimmed the stop string, so we put it back, unless it began in the prefix and is already there.
        if isinstance(server_stop, str) and server_stop in stops:
            self._stopped = True
            return text if (self._task.prefix + window).endswith(server_stop) else text + server_stop
        return text

    def _read_usage(self, chunk: CompletionChunk) -> None:
        if (usage := chunk.usage) and usage.completion_tokens is not None:
            cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
            prompt = usage.prompt_tokens or 0
            self._usage = [prompt, min(cached or 0, prompt), usage.completion_tokens]
        elif timings := chunk.timings:
            self._usage = [timings.cache_n + timings.prompt_n, timings.cache_n, timings.predicted_n]

    def _delta(self, finish_reason: FinishReason | None, **fields: Any) -> Delta:
        # Counts that were emitted cannot be taken back, even if the estimate was too high.
        totals = list(map(max, self._usage, self._reported))
        if tokens := self._tokens:
            fields["logprobs"] = [_logprob(token) for token in tokens]
            fields["token_texts"] = [_token_text(token) for token in tokens]
            if wanted := self._task.sampling.top_logprobs:
                fields["top_logprobs"] = [_top_logprobs(token.top_logprobs or (), wanted) for token in tokens]
        delta = Delta(
            text="".join(self._text),
            token_ids=None if self._token_ids is None else tuple(self._token_ids),
            prefix_ids=self._prefix_ids,
            prompt_tokens=totals[0] - self._reported[0],
            cached_tokens=totals[1] - self._reported[1],
            completion_tokens=totals[2] - self._reported[2],
            finish_reason=finish_reason,
            **fields,
        )
        self._text, self._tokens, self._token_ids, self._prefix_ids = [], [], None, None
        self._usage, self._reported = totals.copy(), totals
        return delta


def _tokens(logprobs: Logprobs) -> list[TokenLogprob]:
    if logprobs.content is not None:
        return logprobs.content
    rows = zip_longest(logprobs.tokens or (), logprobs.token_logprobs or (), logprobs.top_logprobs or ())
    return [
        TokenLogprob(
            token=text or "",
            logprob=value,
            top_logprobs=[TokenLogprob(token=k, logprob=v) for k, v in (top or {}).items()],
        )
        for text, value, top in rows
    ]


def _logprob(token: TokenLogprob) -> float:
    return -math.inf if token.logprob is None else token.logprob


def _token_text(token: TokenLogprob) -> str:
    return bytes(token.raw).decode(errors="backslashreplace") if token.raw else token.token


def _top_logprobs(tokens: Iterable[TokenLogprob], count: int) -> list[tuple[str, float]]:
    return [(_token_text(token), _logprob(token)) for token in sorted(tokens, key=_logprob, reverse=True)[:count]]
