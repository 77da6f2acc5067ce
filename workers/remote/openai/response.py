"""A server's reply, whole or streamed, as `Delta`s."""

import math
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

from scaffolding.answers import Json
from scaffolding.errors import ConfigError, WorkerError, WorkerUnavailable
from scaffolding.types.candidate import FinishReason
from scaffolding.types.prompt import ToolCall
from scaffolding.types.tasks import Delta, GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.remote.openai.profiles import Profile
from scaffolding.workers.remote.openai.schema import Choice, Chunk, Logprobs, Token, parse
from scaffolding.workers.remote.openai.tool_calls import CallCollector

_INTERRUPTED = {"abort", "cancelled", "error", "timeout"}
_CHARACTERS_PER_TOKEN = 4  # to estimate from, where a whole reply has no counts


class Reply:
    """Collects what has arrived and was not yet reported. For a streamed task, it emits each piece as it comes."""

    def __init__(self, task: GenerateTask, profile: Profile, emit: Emit, sender: str, *, streamed: bool) -> None:
        self._task, self._profile, self._emit, self._sender, self._streamed = task, profile, emit, sender, streamed
        self._text: list[str] = []
        self._written: list[str] = []  # all of the text, where it must be JSON
        self._calls = CallCollector()
        self._tokens: list[Token] = []
        self._token_ids: list[int] | None = None
        self._prefix_ids: tuple[int, ...] | None = None
        # Prompt, cached and completion tokens: the totals so far, and how much of them was reported.
        self._used = [0, 0, 0]
        self._reported = [0, 0, 0]
        self._wrote = self._has_logprobs = self._thinking = False
        self._tail = ""  # as much of the text's end as a stop string could have begun in
        self._stopped = False
        self._reason: str | None = None

    def take(self, event: Any) -> bool:
        """Read a whole reply or one event. True means that the rest is not wanted."""
        chunk = parse(Chunk, event, self._sender)
        if chunk.choices:
            self._read(chunk.choices[0])
        self._count(chunk)
        if self._stopped and self._profile.keep_stop is None and self._reason is None:
            return True
        if self._task.stream:
            self.flush()
        return False

    def flush(self) -> None:
        if self._text or self._tokens or self._token_ids or self._used != self._reported:
            self._emit(self._delta(None))

    def finish(self) -> Delta:
        """The last piece, or the error if the reply is not whole."""
        reason = self._reason
        if not self._stopped:
            if reason is None and not self._streamed:
                raise WorkerError(f"{self._sender} sent a reply with no choices.")
            if reason is None or reason in _INTERRUPTED:
                raise WorkerUnavailable(f"{self._sender} broke off before the answer ended ({reason or 'no reason'}).")
            if reason == "content_filter":
                raise WorkerError(f"{self._sender} withheld the answer: its content filter matched.")
        if self._task.sampling.logprobs and self._wrote and not self._has_logprobs:
            raise ConfigError(f"{self._sender} sent no logprobs: drop that option, or score with a reward.")
        if self._stopped or reason == "length":  # calls may be unfinished, and must not run
            return self._delta("stop" if self._stopped else "length")
        calls = self._calls.finish(self._task)
        if not self._profile.native:
            self._check_obeyed(calls)
        return self._delta("tool", tool_calls=calls) if calls else self._delta("end")

    def _check_obeyed(self, calls: tuple[ToolCall, ...]) -> None:
        """A gateway, or another release of a server, may drop an option that the profile counts on."""
        sampling, names = self._task.sampling, {call.name for call in calls}
        choice = sampling.tool_choice
        obeyed = {"auto": True, "none": not calls, "required": bool(calls)}.get(choice, names == {choice})
        if not obeyed:
            raise WorkerError(f"{self._sender} ignored tool_choice={choice!r}: check that it can enforce one.")
        if sampling.json_schema and not calls and Json().extract("".join(self._written)) is None:
            raise WorkerError(f"{self._sender} sent no JSON: the model refused, or the server ignores json_schema.")

    def _read(self, choice: Choice) -> None:
        sampling = self._task.sampling
        whole = not self._streamed or choice.message is not None
        self._reason = choice.finish_reason or self._reason or ("stop" if whole else None)
        text, turn = self._text_of(choice), choice.message or choice.delta
        size = len(text)
        if turn and turn.tool_calls:
            size += sum([self._calls.take(piece, whole=whole) for piece in turn.tool_calls])
        tokens = _tokens(choice.logprobs) if sampling.logprobs and choice.logprobs else []
        self._tokens += tokens
        self._has_logprobs |= bool(tokens)

        # Until the server counts. Most send one token an event.
        if self._profile.native and choice.token_ids is not None:
            self._token_ids = [*(self._token_ids or ()), *choice.token_ids]
            guess = len(choice.token_ids)
        elif whole and not tokens:
            guess = sampling.max_tokens if self._reason == "length" else math.ceil(size / _CHARACTERS_PER_TOKEN)
        else:
            guess = len(tokens) if self._has_logprobs else bool(size)
        self._used[2] = min(self._used[2] + guess, sampling.max_tokens)
        if self._profile.native and choice.prefix_token_ids is not None:
            self._prefix_ids = choice.prefix_token_ids

        if sampling.stop:
            text = self._until_stop(text, choice.stop_reason)
        if text:
            self._text.append(text)
            self._wrote = True
            if sampling.json_schema:
                self._written.append(text)

    def _text_of(self, choice: Choice) -> str:
        """Reasoning that the server parsed out goes back between tags, as a model in this process would write it."""
        turn = choice.message or choice.delta
        if turn is None:
            return choice.text or ""
        text = turn.reasoning_content or turn.reasoning or ""
        if text and not self._thinking:
            self._thinking = True
            text = text if self._task.prefix else f"<think>{text}"
        content = turn.content or turn.refusal or ""
        if content or turn.tool_calls:
            text += f"</think>{content}" if self._thinking else content
            self._thinking = False
        return text

    def _until_stop(self, text: str, named: object) -> str:
        """`text` up to the end of the first stop string, which may have begun in an earlier piece."""
        if self._stopped:
            return ""
        stops, window = self._task.sampling.stop, self._tail + text
        if ends := [window.index(stop) + len(stop) for stop in stops if stop in window]:
            self._stopped = True
            return window[len(self._tail) : min(ends)]
        self._tail = window[-max(map(len, stops)) :]
        if isinstance(named, str) and named in stops:  # the server removed it, unless it began in the prefix
            self._stopped = True
            return text if (self._task.prefix + window).endswith(named) else text + named
        return text

    def _count(self, chunk: Chunk) -> None:
        if (usage := chunk.usage) and usage.completion_tokens is not None:
            cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
            prompt = usage.prompt_tokens or 0
            self._used = [prompt, min(cached or 0, prompt), usage.completion_tokens]
        elif timings := chunk.timings:
            self._used = [timings.cache_n + timings.prompt_n, timings.cache_n, timings.predicted_n]

    def _delta(self, finish_reason: FinishReason | None, **fields: Any) -> Delta:
        # A guess that was too high cannot be taken back.
        totals = list(map(max, self._used, self._reported))
        if tokens := self._tokens:
            fields["logprobs"] = [_logprob(token) for token in tokens]
            fields["token_texts"] = [_spelling(token) for token in tokens]
            if wanted := self._task.sampling.top_logprobs:
                fields["top_logprobs"] = [_likeliest(token.top_logprobs or (), wanted) for token in tokens]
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
        self._used, self._reported = totals.copy(), totals
        return delta


def _tokens(logprobs: Logprobs) -> list[Token]:
    if logprobs.content is not None:
        return logprobs.content
    rows = zip_longest(logprobs.tokens or (), logprobs.token_logprobs or (), logprobs.top_logprobs or ())
    return [
        Token(token=text or "", logprob=value, top_logprobs=[Token(token=k, logprob=v) for k, v in (top or {}).items()])
        for text, value, top in rows
    ]


def _logprob(token: Token) -> float:
    return -math.inf if token.logprob is None else token.logprob


def _spelling(token: Token) -> str:
    return bytes(token.raw).decode(errors="backslashreplace") if token.raw else token.token


def _likeliest(tokens: Iterable[Token], count: int) -> list[tuple[str, float]]:
    return [(_spelling(token), _logprob(token)) for token in sorted(tokens, key=_logprob, reverse=True)[:count]]
