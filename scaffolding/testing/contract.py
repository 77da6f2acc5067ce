"""What the scheduler expects of every worker, as checks that run against the real thing."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from scaffolding.concurrency import cancel_and_wait
from scaffolding.reasoning.formats import TAGS
from scaffolding.reasoning.parser import parse_turn
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt, PromptLike, as_prompt
from scaffolding.types.sampling import Sampling, merged
from scaffolding.types.tasks import Delta, GenerateTask, Score, ScoreTask
from scaffolding.worker import Worker

_NEVER = "\x00never\x00"  # a stop string that no model writes
_SECONDS = 120  # for each check: a hang must fail rather than stall the suite


async def check_worker(worker: Worker, prompt: PromptLike = "Write a long story about the sea.") -> None:
    """Start `worker`, check all that it declares, and close it. A breach raises `AssertionError`.

    A generator's answer to `prompt` should be longer than 12 tokens, and the same each time at temperature 0.
    """
    async with worker:
        able = worker.capabilities
        _require(able.generate or able.score, "it declares that it can neither generate nor score")
        _require(worker.capacity >= 1, "its capacity is below 1")
        _require(able.sampling <= Sampling.model_fields.keys(), "it declares a sampling option that does not exist")
        probe = _Probe(worker, as_prompt(prompt))
        checks: dict[Callable[[], Awaitable[None]], bool] = {
            probe.max_tokens: able.generate,
            probe.full_capacity: able.generate,
            probe.cancellation: able.generate,
            probe.streaming: probe.repeatable,
            probe.stop_strings: probe.repeatable and "stop" in able.sampling,
            probe.logprobs: able.generate and "logprobs" in able.sampling,
            probe.continuation: able.generate and able.continuation,
            probe.scores: able.score,
        }
        for check in (check for check, applies in checks.items() if applies):
            try:
                async with asyncio.timeout(_SECONDS):
                    await check()
            except Exception as error:
                raise AssertionError(f"{worker.name} fails the check of {check.__name__}: {error!r}") from error


def _require(holds: object, breach: str) -> None:
    if not holds:  # not `assert`, which python -O would drop
        raise AssertionError(breach)


def _text(deltas: Sequence[Delta]) -> str:
    return "".join(delta.text for delta in deltas)


def _tokens(deltas: Sequence[Delta]) -> int:
    return sum(delta.completion_tokens for delta in deltas)


def _prompt_tokens(deltas: Sequence[Delta]) -> int:
    return sum(delta.prompt_tokens for delta in deltas)


def _opener(deltas: Sequence[Delta]) -> str:
    return next((delta.thought_opener for delta in deltas if delta.thought_opener), "")


class _Probe:
    def __init__(self, worker: Worker, prompt: Prompt) -> None:
        self.worker = worker
        self.prompt = prompt
        self.repeatable = worker.capabilities.generate and "temperature" in worker.capabilities.sampling

    def task(
        self, *, stream: bool = False, prefix: str = "", after: Sequence[Delta] = (), **options: Any
    ) -> GenerateTask:
        """`after` is a generation whose thought's opener, and whose tokens if it wrote `prefix`, are handed back."""
        sampling = merged(
            Sampling(max_tokens=12, temperature=0) if self.repeatable else Sampling(max_tokens=12), options
        )
        ids = tuple(token for delta in after for token in delta.token_ids or ()) if _text(after) == prefix else ()
        task = GenerateTask(
            prompt=self.prompt,
            sampling=sampling,
            seed=2**62 + 1,
            stream=stream,
            prefix=prefix,
            prefix_ids=ids or None,
            thought_opener=_opener(after),
        )
        return GenerateTask.model_validate_json(task.model_dump_json())  # as it would arrive over a wire

    async def generate(self, **options: Any) -> list[Delta]:
        deltas: list[Delta] = []
        last = await self.worker.generate(self.task(**options), deltas.append)
        _require(isinstance(last, Delta), "generate must return a Delta")
        _require(not any(delta.finish_reason for delta in deltas), "only the returned piece may have a finish_reason")
        deltas.append(last)
        cached = sum(delta.cached_tokens for delta in deltas)
        _require(cached <= sum(delta.prompt_tokens for delta in deltas), "cached_tokens exceeds prompt_tokens")
        if ids := [token for delta in deltas for token in delta.token_ids or ()]:
            _require(len(ids) == _tokens(deltas), "token_ids and completion_tokens disagree")
        return deltas

    async def step(self, stop: str = _NEVER, **options: Any) -> list[Delta]:
        """Generate as a search does, with a stop string of the controller's own, which matches in a thought too."""
        stops = {"stop": stop, "stop_in_thought": stop} if "stop" in self.worker.capabilities.sampling else {}
        return await self.generate(**stops, **options)

    async def max_tokens(self) -> None:
        # Three tokens may be just a thought's opener, which a server's reasoning parser swallows.
        _require(_text(await self.generate()), "it wrote no text")
        deltas = await self.generate(max_tokens=3)
        _require(1 <= _tokens(deltas) <= 3, f"it reported {_tokens(deltas)} tokens for max_tokens=3")
        _require(deltas[-1].finish_reason == "length", "an answer that was cut off must finish with 'length'")

    async def full_capacity(self) -> None:
        limits = [2 + index % 3 for index in range(min(self.worker.capacity, 12))]
        answers = await asyncio.gather(*(self.generate(max_tokens=limit) for limit in limits))
        _require(
            [_tokens(deltas) for deltas in answers] == limits, "concurrent tasks did not each get their own length"
        )

    async def cancellation(self) -> None:
        deltas: list[Delta] = []
        started = asyncio.Event()

        def emit(delta: Delta) -> None:
            deltas.append(delta)
            started.set()

        running = asyncio.create_task(self.worker.generate(self.task(stream=True, max_tokens=200), emit))
        first = asyncio.create_task(started.wait())
        await asyncio.wait([running, first], timeout=1, return_when=asyncio.FIRST_COMPLETED)
        finished = running.done()
        await cancel_and_wait([running, first])
        _require(finished or running.cancelled(), "it swallowed the cancellation")
        seen = len(deltas)
        _require(_text(await self.generate()), "it does not work after a cancellation")
        _require(len(deltas) == seen, "it went on emitting after it was cancelled")

    async def streaming(self) -> None:
        whole, streamed = await self.generate(), await self.generate(stream=True)
        _require(_text(whole) == _text(streamed), f"{_text(streamed)!r} was streamed, but {_text(whole)!r} returned")
        _require(_tokens(whole) == _tokens(streamed), "streamed counts must add up: each piece holds only what is new")

    async def stop_strings(self) -> None:
        whole = await self.step()
        text = _text(whole)
        stop = text[len(text) // 2 :][:4]
        deltas = await self.step(stop)
        expected = text[: text.index(stop) + len(stop)]
        _require(
            _text(deltas) == expected, f"the text must end with the stop string: {_text(deltas)!r} != {expected!r}"
        )
        _require(deltas[-1].finish_reason == "stop", "a matched stop string must finish with 'stop'")
        turn = parse_turn(text, _opener(whole))
        if turn.thought is None:
            _require(_text(await self.generate(stop=stop)) == expected, "a user's stop string must end the final text")
        elif turn.unclosed and not turn.final and not any(tag in stop for tag in TAGS):
            reason = (await self.generate(stop=stop))[-1].finish_reason
            _require(reason != "stop", "a user's stop string must not match in a thought")

    async def logprobs(self) -> None:
        deltas = await self.generate(logprobs=True)
        values = [value for delta in deltas for value in delta.logprobs or ()]
        _require(len(values) == _tokens(deltas), "there must be one log-probability for each token")
        _require(all(value <= 1e-3 for value in values), "a log-probability is positive or NaN")

    async def continuation(self) -> None:
        fresh, prefix = await self.step(), "Zebras quietly juggle, and then"
        longer = await self.step(prefix=prefix, after=fresh)
        _require(_text(longer) and prefix not in _text(longer), "a continuation must hold the new text alone")
        # Token counts show what the model saw, whatever it then writes. A new turn adds three tokens or more.
        if before := _prompt_tokens(fresh):
            _require(_prompt_tokens(longer) > before, "the prefix did not reach the model: prompt_tokens did not grow")
            added = _prompt_tokens(await self.step(prefix="a", after=fresh, max_tokens=1)) - before
            _require(0 <= added <= 2, f"one letter of prefix added {added} tokens: it starts or rewrites a turn")
        if self.repeatable:
            await self._greedy_text_goes_on(fresh)

    async def _greedy_text_goes_on(self, fresh: list[Delta]) -> None:
        """Cut the greedy text in several places. One continuation that goes on as it did is proof enough.

        Others may differ on a sound worker, since rounding can decide a tie between tokens.
        """
        text, before, wrong = _text(fresh), _prompt_tokens(fresh), []
        for count in (1, 2, 4, 7):
            head = await self.step(max_tokens=count)
            if not (prefix := _text(head)) or "\ufffd" in prefix or not text.startswith(prefix):
                continue
            tail = await self.step(prefix=prefix, after=head, max_tokens=3)
            if before and _prompt_tokens(tail) != before + count:  # The text was tokenized in another way.
                continue
            new = _text(tail).rstrip("\ufffd")
            # A script repeats itself whatever the prefix is, and its counts have shown that it got the prefix.
            if text.startswith(prefix + new) or (before and text.startswith(new)):
                return
            wrong.append(f"{prefix!r} went on with {new!r}")
        _require(len(wrong) < 2, f"it starts a new turn: in {text!r}, {' and '.join(wrong)}")

    async def scores(self) -> None:
        texts = ["Yes.", "The sea was calm, and the boat came home long before the storm did. " * 3]
        tasks = [ScoreTask(candidate=Candidate(prompt=self.prompt, text=text)) for text in texts]
        alone = [await self.worker.score(task) for task in tasks]
        _require(all(isinstance(score, Score) for score in alone), "score must return a Score")
        together = await asyncio.gather(*map(self.worker.score, tasks[: self.worker.capacity]))
        for one, other in zip(alone, together, strict=False):
            _require(math.isclose(one.value, other.value, rel_tol=0.05, abs_tol=0.02), "a score depends on its batch")
