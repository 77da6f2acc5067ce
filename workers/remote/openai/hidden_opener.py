"""Finds out whether the chat template opens a thought, on a server that neither shows its prompt nor parses thoughts.

A sample that was cut off inside such a thought has no tag at all, and a guess in it would count as its answer.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from scaffolding.answers.kinds import extract_answer, resolve_kind
from scaffolding.reasoning.formats import THINK
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.prompt import Prompt
from scaffolding.types.sampling import Sampling, split_stops
from scaffolding.types.tasks import GenerateTask
from scaffolding.worker import Emit
from scaffolding.workers.remote.openai.completion import Completer, Reply, second_try
from scaffolding.workers.remote.openai.prompting.prompts import PreparedPrompt
from scaffolding.workers.remote.openai.protocol.response import counts_only
from scaffolding.workers.remote.openai.protocol.turn import late_opener

_CONTROLS = {"thinking", "reasoning_effort", "chat_template_kwargs", "adapter"}
_PROBE, _PROBE_TOKENS = Prompt("Reply with the word OK."), 256
_MAX_SETTINGS = 64
_KINDS = [resolve_kind(name) for name in ("math", "choice", "text")]


def _gives_answer(text: str, *, cut_off: bool) -> bool:
    """Whether a vote could count `text`. A worker does not know the run's kind of answer, so it tries several."""
    if not cut_off and any(map(str.isdigit, text)):  # A finished sample that states no answer gives its last number.
        return True
    return any(extract_answer(kind, text, cut_off=True) is not None for kind in _KINDS)


class _Evidence:
    """What samples have shown under one setting of the thinking controls."""

    def __init__(self) -> None:
        self.latest = ""  # The opener that the last finished sample showed, which the next probably has too.
        self._opener: str | None = None  # The opener that any sample has shown, or "" if none has. None: no evidence.
        self._in_flight: Counter[Prompt] = Counter()
        self._changed = asyncio.Event()
        self._probing = asyncio.Lock()

    @contextmanager
    def sampling(self, prompt: Prompt) -> Iterator[None]:
        """Held while a sample is in flight, and until it has been shown to `observe`."""
        self._in_flight[prompt] += 1
        try:
            yield
        finally:
            self._in_flight[prompt] -= 1
            if not self._in_flight[prompt]:
                del self._in_flight[prompt]
            self._changed.set()

    def observe(self, opener: str) -> None:
        """Note a sample that shows whether the template opens a thought."""
        self.latest, self._opener = opener, opener or self._opener or ""

    @property
    def known(self) -> str:
        return self._opener or ""

    async def find(self, prompt: Prompt, probe: Callable[[], Awaitable[str]]) -> str:
        """The template's opener, or "". Siblings usually show it. If none does, `probe` is called, once."""
        while self._opener is None and prompt in self._in_flight:
            self._changed.clear()
            await self._changed.wait()
        async with self._probing:
            if self._opener is None:
                self._opener = await probe() or self.known
        return self.known


class HiddenOpeners:
    """Completes tasks whose prompt cannot be seen, and gives each the opener that its template has written."""

    def __init__(self, completer: Completer) -> None:
        self._completer = completer
        self._evidence: dict[tuple[object, ...], _Evidence] = {}

    async def complete(
        self, task: GenerateTask, prompt: PreparedPrompt, emit: Emit, *, defaults: Mapping[str, Any] | None = None
    ) -> Reply:
        key = tuple(getattr(task.sampling, name) for name in _CONTROLS)
        if key not in self._evidence and len(self._evidence) >= _MAX_SETTINGS:
            del self._evidence[next(iter(self._evidence))]
        evidence = self._evidence.setdefault(key, _Evidence())
        complete = partial(self._completer.complete, prompt=prompt, emit=emit, defaults=defaults)
        with evidence.sampling(task.prompt):
            reply = await complete(task, likely_opener=evidence.latest)
            if (shown := _opener_shown(reply)) is not None:
                evidence.observe(shown)
                return _with_opener(reply, shown)
        if reply.turn.opener:
            return reply

        last, text, opener = reply.last, reply.turn.text, evidence.known
        users_stop = last.finish_reason == "stop" and text.endswith(split_stops(task.sampling)[1])
        if not opener and _gives_answer(text, cut_off=last.finish_reason == "length"):
            try:
                opener = await evidence.find(task.prompt, partial(self._probe, task.sampling))
            except BaseException:
                emit(counts_only(last))
                raise
        if opener and users_stop and (again := second_try(task, last)):  # It matched inside the thought.
            emit(counts_only(last))
            return await complete(again, likely_opener=opener)
        return _with_opener(reply, opener)

    async def _probe(self, sampling: Sampling) -> str:
        controls = sampling.model_dump(include=_CONTROLS, exclude_none=True)
        task = GenerateTask(prompt=_PROBE, sampling=Sampling(max_tokens=_PROBE_TOKENS, **controls))
        if (reply := await self._completer.probe(task)) is None:
            return ""
        if (shown := _opener_shown(reply)) is not None:
            return shown
        # Only a model that is thinking takes this long over one word.
        return THINK.opener if reply.last.completion_tokens >= _PROBE_TOKENS else ""


def _opener_shown(reply: Reply) -> str | None:
    """The opener that a reply shows the template to have written, "" if it shows none, or None if it cannot show."""
    turn = reply.turn
    if turn.was_parsed:
        return ""
    if opener := late_opener(turn.text):
        return opener
    return "" if reply.ran_to_end or parse_turn(turn.text).thought is not None else None


def _with_opener(reply: Reply, opener: str) -> Reply:
    return reply._replace(last=reply.last.model_copy(update={"thought_opener": opener})) if opener else reply
