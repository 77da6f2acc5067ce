"""The state that all contexts of one run share, and the way of one task through budget, scheduler and worker."""

import asyncio
import hashlib
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from itertools import chain
from typing import Any, TypeVar

from scaffolding.answers.kinds import Kind, read, read_calls
from scaffolding.errors import BudgetExceeded, ConfigError, ScaffoldingError, WorkerError
from scaffolding.runtime.budget import Ledger, Limits, out_of_tokens
from scaffolding.scheduling.scheduler import Pool, Scheduler
from scaffolding.tracing.lineage import Lineage
from scaffolding.tracing.span import Span, SpanKind
from scaffolding.tracing.trace import Trace, Usage, usage_of
from scaffolding.types.candidate import ORIGIN, Candidate, FinishReason
from scaffolding.types.prompt import Prompt, PromptLike, as_prompt
from scaffolding.types.sampling import merged
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Worker, check_scorable, check_supported

T = TypeVar("T")


def derive_seed(seed: int, place: object) -> int:
    """A 63-bit hash, so that near seeds and near places give unrelated samples."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{place}".encode(), digest_size=8).digest()) >> 1


class Draft:
    """A generation under way: the candidate that it continues, and the deltas so far."""

    def __init__(self, start: Candidate, task: GenerateTask, on_delta: Callable[[], None] | None = None) -> None:
        self.start = start
        self.task = task
        self.deltas: list[Delta] = []
        self.on_delta = on_delta
        self.span: Span | None = None  # once it has begun

    def candidate(self, kind: Kind, finish_reason: FinishReason) -> Candidate:
        start = self.start
        text, tokens, prefix_ids = start.text, start.tokens, start.token_ids if start.text or start.tokens else ()
        token_ids, logprobs, confidences = [], [], []
        for delta in self.deltas:
            text += delta.text
            tokens += delta.completion_tokens
            if delta.prefix_ids is not None:
                prefix_ids = delta.prefix_ids
            if delta.token_ids is not None:
                token_ids.append(delta.token_ids)
            if delta.logprobs is not None:
                logprobs.append(delta.logprobs)
            if delta.confidences is not None:
                confidences.append(delta.confidences)
        candidate = Candidate(
            prompt=start.prompt,
            text=text,
            answer=answer_of(kind, text, finish_reason),
            finish_reason=finish_reason,
            tokens=tokens,
            token_ids=tuple(chain(prefix_ids, *token_ids)) if token_ids and prefix_ids is not None else None,
            logprobs=tuple(chain(start.logprobs or (), *logprobs)) if logprobs else None,
            confidences=tuple(chain(start.confidences or (), *confidences)) if confidences else None,
        )
        if finish_reason == "tool":
            calls = self.deltas[-1].tool_calls
            candidate = candidate.model_copy(update={"tool_calls": calls, "answer": read_calls(kind, calls)})
        if self.span is None:
            return start._passing_origin(candidate)
        candidate.__dict__[ORIGIN] = (self.span, text, len(start.text))
        return candidate


def answer_of(kind: Kind, text: str, finish_reason: FinishReason) -> str | None:
    return None if finish_reason == "tool" else read(kind, text, cut_off=finish_reason in ("length", "pruned"))


class Run:
    def __init__(self, scheduler: Scheduler, seed: int, kind: Kind) -> None:
        self.scheduler = scheduler
        self.seed = seed
        self.kind = kind
        self.prompt: Prompt | None = None  # what the outermost controller got
        self.spans: list[Span] = []
        self.lineage = Lineage(self.spans)
        self.errors: dict[int, Exception] = {}  # by identity: one failure passes several contexts on its way up
        self.over_budget = False
        self._opening: Candidate | None = None
        self._supported: object = None  # the last request that passed its check, which its siblings repeat
        self._ledger = Ledger()
        self._notes: dict[Hashable, Any] = {"spans": self.spans}  # see `Worker._launching`
        self.begin()

    def begin(self) -> None:
        """Start the clock, which leaves out the time that workers took to load."""
        self._began = time.perf_counter()

    @property
    def usage(self) -> Usage:
        return usage_of(self.spans, time.perf_counter() - self._began)

    @property
    def trace(self) -> Trace:
        """What has happened so far. Spans that are still open go on changing."""
        question, images = (self.prompt.question, self.prompt.images) if self.prompt else ("", ())
        return Trace(question=question, images=images, seed=self.seed, spans=tuple(self.spans))

    def opening(self, prompt: PromptLike) -> Candidate:
        """A prompt as a turn with no text yet. Siblings pass the same one, which is checked once."""
        if self._opening is None or self._opening.prompt is not prompt:
            self._opening = Candidate(prompt=as_prompt(prompt))
        return self._opening

    def open_span(self, parent: int | None, kind: SpanKind, name: str, path: tuple[int, ...]) -> Span:
        span = Span(len(self.spans), parent, kind, name, path, time.perf_counter() - self._began)
        self.spans.append(span)
        return span

    def close_span(self, span: Span, error: BaseException | None) -> None:
        span.end = time.perf_counter() - self._began
        if error is None:
            span.status = "ok"
        elif not isinstance(error, Exception):
            span.status = "cancelled"
        else:
            span.status = "budget" if isinstance(error, BudgetExceeded) else "failed"
            span.error = f"{type(error).__name__}: {error}"
            if isinstance(error, BudgetExceeded):
                self.over_budget = True
            elif isinstance(error, ScaffoldingError):
                self.errors[id(error)] = error

    async def generate(self, draft: Draft, span: Span, limits: Limits) -> Candidate:
        draft.span, start = span, draft.start
        if start is not self._opening or start.prompt is not self.prompt:  # a plain sample has nothing to record
            self.lineage.record_start(span, start, self.prompt)
        span.adapter = draft.task.sampling.adapter
        pool = self.scheduler.pool(span.name)
        task = draft.task = pool.workers[0]._launching(draft.task, self._notes)
        continues = bool(task.prefix or task.prefix_ids)
        for worker in pool.workers:
            if (request := (worker.capabilities, task.sampling, continues, task.prompt)) != self._supported:
                check_supported(worker, task.sampling, continues=continues, prompt=task.prompt)
                self._supported = request

        def attempt() -> Awaitable[None]:
            draft.deltas.clear()
            return self._reserved(pool, draft, span, limits) if limits.accounts else self._sent(pool, task, draft, span)

        # A reader may already have seen a stream's text, and another attempt could not take it back.
        attempts = pool.retrying(attempt, repeatable=lambda: not (task.stream and draft.deltas))
        try:
            await within_deadline(limits.deadline, attempts)
        finally:
            span.text = "".join([delta.text for delta in draft.deltas])
        candidate = draft.candidate(self.kind, draft.deltas[-1].finish_reason or "end")
        span.finish_reason, span.answer = candidate.finish_reason, candidate.answer
        self.lineage.wrote(span, candidate.text)
        return candidate

    async def score(self, candidate: Candidate, span: Span, limits: Limits) -> Candidate:
        span.source = self.lineage.source_of(candidate, span)
        pool = self.scheduler.pool(span.name)
        task = ScoreTask(candidate=candidate.among(()) if candidate.candidates else candidate)
        if span.source is not None:
            task = pool.workers[0]._scoring(task, self.spans[span.source].path, self._notes)

        async def work(worker: Worker) -> Score:
            if not worker.capabilities.score:
                raise ConfigError(f"{worker.name} cannot score: give this role a reward model or a function.")
            check_scorable(worker, candidate.prompt)
            span.worker, span.attempts = worker.name, span.attempts + 1
            return _expect(Score, await worker.score(task), worker)

        attempts = pool.retrying(lambda: pool.call(self, span.path, work), repeatable=lambda: True)
        score = await within_deadline(limits.scoring_deadline, attempts)
        span.score, span.reward_tokens, span.answer = score.value, score.tokens, candidate.answer
        return candidate.model_copy(update={"score": score.value})

    async def _reserved(self, pool: Pool, draft: Draft, span: Span, limits: Limits) -> None:
        task, before = draft.task, span.completion_tokens
        reservation = await self._ledger.reserve(limits.accounts, task.sampling.max_tokens, task.path)
        capped = reservation.tokens < task.sampling.max_tokens
        try:
            if capped:
                task = task.model_copy(update={"sampling": merged(task.sampling, {"max_tokens": reservation.tokens})})
            await self._sent(pool, task, draft, span)
        finally:
            used = span.completion_tokens - before
            self._ledger.settle(reservation, used)
        if capped and used >= reservation.tokens and draft.deltas[-1].finish_reason == "length":
            self.over_budget = True
            if reservation.tokens < reservation.wanted:  # it ran on the leftovers of whole samples, and is not one
                raise out_of_tokens(limits.accounts)

    async def _sent(self, pool: Pool, task: GenerateTask, draft: Draft, span: Span) -> None:
        def emit(delta: Delta) -> None:
            span.prompt_tokens += delta.prompt_tokens
            span.cached_tokens += delta.cached_tokens
            span.completion_tokens += delta.completion_tokens
            draft.deltas.append(delta)
            if draft.on_delta:
                draft.on_delta()

        async def work(worker: Worker) -> int:
            span.worker, span.attempts = worker.name, span.attempts + 1
            emit(_expect(Delta, await worker.generate(task, emit), worker))
            if (made := sum([delta.completion_tokens for delta in draft.deltas])) > task.sampling.max_tokens:
                raise WorkerError(f"{worker.name} wrote {made} tokens, past max_tokens={task.sampling.max_tokens}.")
            return made

        await pool.call(self, task.path, work, None if span.source is None else self.spans[span.source])


def _expect(kind: type[T], outcome: object, worker: Worker) -> T:
    if not isinstance(outcome, kind):
        raise ConfigError(f"{worker.name} must return a {kind.__name__}, and returned {outcome!r:.60}")
    return outcome


def within_deadline(deadline: float, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
    return work if deadline == math.inf else _timed(deadline, work)


async def _timed(deadline: float, work: Coroutine[Any, Any, T]) -> T:
    if asyncio.get_running_loop().time() < deadline:
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                return await work
        except TimeoutError:
            if not timeout.expired():  # the user's own code timed out
                raise
    work.close()
    raise BudgetExceeded("The budget's seconds are spent: raise them, or lower n or max_tokens.")
