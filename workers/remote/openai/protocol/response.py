"""Parses a completion response, whole or streamed, into `Delta`s."""

import math
import re
from collections.abc import Iterable
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import Any

from scaffolding.answers import Json
from scaffolding.errors import ConfigError, Outage, SampleRejected, WorkerError, WorkerUnavailable
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.candidate import FinishReason
from scaffolding.types.prompt import ToolCall
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.remote.errors import NotAReply
from scaffolding.workers.remote.openai.profiles import Profile
from scaffolding.workers.remote.openai.protocol.schema import (
    CompletionChoice,
    CompletionChunk,
    Logprobs,
    TokenLogprob,
    parse,
)
from scaffolding.workers.remote.openai.protocol.tool_calls import ToolCallAccumulator
from scaffolding.workers.remote.openai.protocol.turn import UNKNOWN_START, TurnStart, TurnText, parts_of

# Each server has its own finish reasons, such as DeepSeek's insufficient_system_resource and GLM's network_error.
_INTERRUPTED = re.compile("abort|cancel|error|fail|interrupt|overload|resource|timeout", re.IGNORECASE)
_UNKNOWN_LOGPROB = -9999.0  # OpenAI and trtllm-serve send this for a token outside the top log-probabilities.
_CHARACTERS_PER_TOKEN = 4  # This estimates the tokens of a whole response that reports no usage.
_LONGEST_TOKEN = 8  # An event with more characters than this is taken to hold several tokens.


class ResponseParser:
    """Parses the response to one task. Call `feed` with each chunk, and then `finish`.

    `streamed` says whether the server was asked to stream. Deltas are emitted as they arrive only if the task itself
    streams, and are otherwise buffered until `flush` or `finish`. `server_stops` are the stop strings that were sent.
    """

    def __init__(
        self,
        task: GenerateTask,
        profile: Profile,
        emit: Emit,
        worker_name: str,
        *,
        streamed: bool,
        start: TurnStart = UNKNOWN_START,
        server_stops: tuple[str, ...] = (),
    ) -> None:
        self._task, self._profile, self._emit, self._worker_name = task, profile, emit, worker_name
        self.streamed, self._server_stops = streamed, server_stops
        self.outputs = 0  # How many chunks have held something that the model wrote.
        self.model = ""  # The model that the response names.
        # Unless something depends on the text as it comes, it is read at its end, exactly like a whole response.
        self._reads_at_end = not (task.stream or start.must_think) and len(server_stops) == len(task.sampling.stop)
        self._unread: list[tuple[bool, str]] = []
        self._has_calls = False
        self._is_counted = False  # The server has given its final counts.
        self.turn = TurnText(task, start, trusts_stops=profile.native)
        self.thought_field: str | None = None  # The field in which the server sent a thought, if it did.
        self.has_hidden_thought = False  # The server counted tokens of thought, whether or not it sent them.
        self._calls = ToolCallAccumulator()
        self._tokens: list[TokenLogprob] = []
        self._token_ids: list[int] | None = None
        self._prefix_ids: tuple[int, ...] | None = None
        # Each list is [prompt, cached, completion] tokens: the totals so far, and the part already put in deltas.
        self._usage = [0, 0, 0]
        self._reported = [0, 0, 0]
        self._has_logprobs = False
        self._finish_reason: str | None = None

    def feed(self, event: Any) -> bool:
        """Read a whole response or one event. Return True to disconnect, after a stop string that only we know of."""
        chunk = parse(CompletionChunk, event, self._worker_name)
        known = len(self._tokens)
        if chunk.choices and chunk.model and not self.model:
            self.model = str(chunk.model)
        try:
            if chunk.choices:
                self._read_choice(chunk.choices[0])
        finally:
            self._read_usage(chunk)
        if any(token.logprob == _UNKNOWN_LOGPROB for token in self._tokens[known:]):
            del self._tokens[known:]
            raise WorkerError(
                f"{self._worker_name} left out the log-probability of a sampled token that was not among the "
                "likeliest: score with a reward, or lower temperature or top_p."
            )
        if self.turn.stopped and self._finish_reason is None and not self.turn.text.endswith(self._server_stops):
            return True
        if self._task.stream:
            self.flush()
        return False

    @property
    def ran_to_end(self) -> bool:
        """Whether the server, which was sent no stop string, has given all of a turn that the model ended."""
        return self._finish_reason in ("stop", "tool_calls") and not self._server_stops

    def flush(self) -> None:
        """Emit whatever is buffered."""
        if self.turn.has_news or self._tokens or self._token_ids or self._usage != self._reported:
            self._emit(self._delta(None))

    def abandon(self, *, refused: bool) -> None:
        """Emit what a request has cost that failed or was cancelled. One that was `refused` has cost nothing."""
        self._read_text(whole=False, ends_turn=False)
        self.flush()
        if not (refused or self._is_counted):
            self._emit(Delta(lower_bound=True))

    def discard(self) -> None:
        """Emit only the counts of what is buffered, since another request will replace its text."""
        self._emit(counts_only(self._delta(None, lower_bound=not self._is_counted)))

    def finish(self) -> Delta:
        """Return the last delta, or raise if the response is incomplete."""
        reason, turn = self._finish_reason, self.turn
        self._read_text(whole=False, ends_turn=False)
        if not turn.stopped:
            if reason is None and not self.streamed:
                raise NotAReply(f"{self._worker_name} sent a reply with no choices.")
            if reason is None or _INTERRUPTED.search(reason):
                kind = WorkerUnavailable if reason and "error" in reason.lower() else Outage
                raise kind(f"{self._worker_name} broke off before the answer ended ({reason or 'no reason'}).")
            if reason == "content_filter":
                raise SampleRejected(f"{self._worker_name} withheld the answer: its content filter matched.")
        if self._task.sampling.logprobs and not self._has_logprobs and turn.text:
            raise ConfigError(f"{self._worker_name} sent no logprobs: drop that option, or score with a reward.")
        if reason == "length" and not turn.stopped:
            return self._delta("length", tool_calls=self._calls.finish(self._task, cut_off=not self._profile.native))
        if not turn.stopped:
            turn.end()
        if turn.stopped:
            return self._delta("stop")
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
        if not sampling.json_schema or calls:
            return
        if Json().extract(parse_turn(self._task.prefix + self.turn.text, self.turn.opener).final) is None:
            raise WorkerError(
                f"{self._worker_name} sent no JSON: the model refused, or the server ignores json_schema."
            )

    def _read_choice(self, choice: CompletionChoice) -> None:
        sampling = self._task.sampling
        whole = not self.streamed or choice.message is not None
        self._finish_reason = choice.finish_reason or self._finish_reason or ("stop" if whole else None)
        message = choice.message or choice.delta
        parts = list(parts_of(message)) if message else [(False, choice.text)] if choice.text else []
        size = sum(len(text) for _, text in parts)
        if message and message.tool_calls:
            size += sum([self._calls.feed(piece, whole=whole) for piece in message.tool_calls])
        tokens = _tokens(choice.logprobs) if sampling.logprobs and choice.logprobs else []
        self._tokens += tokens
        self._has_logprobs |= bool(tokens)
        self.outputs += bool(size or tokens or choice.token_ids or choice.finish_reason)

        # Estimate the completion tokens until the server reports usage. Most servers send one token in each event.
        if self._profile.native and choice.token_ids is not None:
            self._token_ids = [*(self._token_ids or ()), *choice.token_ids]
            estimate = len(choice.token_ids)
        elif whole and not tokens:
            estimate = (
                sampling.max_tokens if self._finish_reason == "length" else math.ceil(size / _CHARACTERS_PER_TOKEN)
            )
        elif self._has_logprobs:
            estimate = len(tokens)
        else:  # An estimate that a reader has seen cannot be corrected downwards.
            estimate = max(bool(size), 0 if self._task.stream else size // _LONGEST_TOKEN)
        self._usage[2] = min(self._usage[2] + estimate, sampling.max_tokens)
        if self._profile.native and choice.prefix_token_ids is not None:
            self._prefix_ids = choice.prefix_token_ids

        if self._profile.native and choice.thought_opener:
            self.turn.opener = choice.thought_opener
        self._unread += parts
        self._has_calls |= bool(message and message.tool_calls)
        if self._finish_reason or not self._reads_at_end:
            self._read_text(whole=whole or self._reads_at_end, ends_turn=choice.finish_reason == "stop")
        if message and message.reasoning_content:
            self.thought_field = "reasoning_content"
        if isinstance(choice.stop_reason, str) and choice.stop_reason in sampling.stop:
            self.turn.server_stopped(choice.stop_reason)

    def _read_text(self, *, whole: bool, ends_turn: bool) -> None:
        parts, self._unread = self._unread, []
        if self._reads_at_end:
            parts = [(kind, "".join(text for _, text in run)) for kind, run in groupby(parts, itemgetter(0))]
        for is_thought, text in parts:
            if is_thought:
                self.turn.add_thought(text)
            else:
                self.turn.add_content(text, whole=whole and len(parts) == 1, ends_turn=ends_turn)
        if self._has_calls:
            self._has_calls = False
            self.turn.add_content("")

    def _read_usage(self, chunk: CompletionChunk) -> None:
        if (usage := chunk.usage) and usage.completion_tokens is not None:
            cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
            prompt = usage.prompt_tokens or 0
            self.has_hidden_thought |= bool((details := usage.completion_tokens_details) and details.reasoning_tokens)
            self._usage = [prompt, min(cached or 0, prompt), usage.completion_tokens]
            self._is_counted = bool(self._finish_reason) and not usage.lower_bound
        elif timings := chunk.timings:
            self._usage = [timings.cache_n + timings.prompt_n, timings.cache_n, timings.predicted_n]
            self._is_counted = bool(self._finish_reason)

    def _delta(self, finish_reason: FinishReason | None, **fields: Any) -> Delta:
        # Counts that were emitted cannot be taken back, even if the estimate was too high.
        totals = list(map(max, self._usage, self._reported))
        if finish_reason and not self._is_counted:
            fields["lower_bound"] = True
        if tokens := self._tokens:
            fields["logprobs"] = [_logprob(token) for token in tokens]
            fields["token_texts"] = [_token_text(token) for token in tokens]
            if wanted := self._task.sampling.top_logprobs:
                fields["top_logprobs"] = [_top_logprobs(token.top_logprobs or (), wanted) for token in tokens]
        delta = Delta(
            text=self.turn.take(),
            thought_opener=self.turn.opener if finish_reason or self.turn.text_has_begun else "",
            token_ids=None if self._token_ids is None else tuple(self._token_ids),
            prefix_ids=self._prefix_ids,
            prompt_tokens=totals[0] - self._reported[0],
            cached_tokens=totals[1] - self._reported[1],
            completion_tokens=totals[2] - self._reported[2],
            finish_reason=finish_reason,
            **fields,
        )
        self._tokens, self._token_ids, self._prefix_ids = [], None, None
        self._usage, self._reported = totals.copy(), totals
        return delta


def counts_only(delta: Delta) -> Delta:
    return Delta(**delta.model_dump(include={"prompt_tokens", "cached_tokens", "completion_tokens", "lower_bound"}))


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
