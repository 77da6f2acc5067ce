"""Controllers written for `tensorrt_llm.scaffolding`, on any of our workers.

Such a controller is a generator. It yields lists of tasks, to be filled in, or a `ParallelProcess` of more generators.
The library's classes are known here by name and shape, so it is never imported.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

from scaffolding.concurrency import gather_or_cancel
from scaffolding.errors import ConfigError
from scaffolding.runtime.context import Context
from scaffolding.runtime.stream import Stream
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Message, Prompt

_SAMPLING = ("max_tokens", "temperature", "top_p", "top_k")  # unset when None
_SWITCHES = ("stop", "presence_penalty", "frequency_penalty", "ignore_eos")  # unset when falsy
# Fields that we cannot honour: the values that ask for nothing, and what to do about any other.
_REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "n": ((1,), "yield one task for each sample"),
    "best_of": ((1,), "use BestOfN"),
    "seed": ((), "pass seed= to Scaffold.run"),
    "num_logprobs": ((0, 1), "read top_logprobs from ctx.stream in a controller of ours"),
    "return_context_logits": ((False,), "wrap the generating controller in BestOfN, and pass reward= to Scaffold"),
    "echo": ((False,), "drop it"),
    "logit_bias": (({},), "drop it"),
    "min_tokens": ((0,), "drop it"),
    "suffix": (("",), "drop it"),
}
_FINISH_REASONS: dict[str | None, str] = {"length": "length", "pruned": "cancelled"}  # the others are "stop"


@dataclass(frozen=True)
class TensorRTLLMController:
    """Run a clone of a `tensorrt_llm.scaffolding` controller for each prompt.

    Tasks tagged "generation" go to the generator, and those with another tag to the role of that name.
    """

    controller: Any

    def __post_init__(self) -> None:
        methods = [getattr(self.controller, name, None) for name in ("clone", "generate")]
        if isinstance(self.controller, type) or not all(map(callable, methods)):
            raise ConfigError(
                f"Expected an instance of tensorrt_llm.scaffolding.Controller, got {self.controller!r:.60}"
            )

    async def __call__(self, ctx: Context, prompt: Prompt | Candidate) -> Candidate:
        start = prompt if isinstance(prompt, Candidate) else Candidate(prompt=prompt)
        if not start.prompt.question:
            raise ConfigError("A TensorRT-LLM controller takes text: give a question, not token ids or images alone.")
        output: Any = None

        def steps() -> Iterator[Any]:
            nonlocal output
            output = yield from self.controller.clone().generate(start.prompt.question + start.text)

        async with AsyncExitStack() as streams:
            driver = _Driver(start, streams)
            await driver.drive(steps(), (), ctx, start)
        text = getattr(output.outputs[0] if hasattr(output, "outputs") else output, "text", None)
        if not isinstance(text, str):
            raise ConfigError(
                f"{type(self.controller).__name__} returned no text: its process() must fill in tasks[0]."
            )
        answers = [driver.answers[place] for place in sorted(driver.answers)]
        sampled = (candidate for candidate, written in answers if written == text)
        return next(sampled, start.append(text)).among(candidate for candidate, _ in answers)


class _Driver:
    """One run of a controller. A `place` is a position in its tree of yields, which no timing can change."""

    def __init__(self, start: Candidate, exits: AsyncExitStack) -> None:
        self.answers: dict[tuple[int, ...], tuple[Candidate, str]] = {}  # to the prompt itself, with their `output_str`
        self._start = start
        self._exits = exits
        self._readers: dict[tuple[int, ...], _Reader] = {}

    async def drive(self, steps: Iterable[Any], place: tuple[int, ...], ctx: Context, _: object) -> Candidate:
        for turn, step in enumerate(steps):
            if hasattr(step, "sub_gens"):  # a context for each branch keeps its seeds apart from the others' timing
                branches = [partial(self.drive, each, (*place, turn, at)) for at, each in enumerate(step.sub_gens)]
                await gather_or_cancel([ctx.run(branch, self._start) for branch in branches])
            elif isinstance(step, list | tuple):
                await gather_or_cancel([self._perform(task, (*place, turn, at), ctx) for at, task in enumerate(step)])
            else:
                raise ConfigError(f"A controller must yield a list of tasks or a ParallelProcess, got {step!r:.60}")
        return self._start

    async def _perform(self, task: Any, place: tuple[int, ...], ctx: Context) -> None:
        kind = type(task).__name__  # exactly, as the library's workers do: a subclass has a handler of its own
        if kind not in ("GenerationTask", "StreamGenerationTask"):
            raise ConfigError(f"A {kind} has no equivalent on our workers: rewrite that step with ctx.")
        x, options = self._input(task), _options(task)
        if kind == "GenerationTask":
            candidate = await ctx.generate(x, **options)
        else:
            if task.request_handle is None:
                stream = await self._exits.enter_async_context(ctx.stream(x, **options))
                self._readers[place] = _Reader(stream, read=x.tokens, shown=x.tokens)
                task.request_handle = place  # a plain value, since controllers deep-copy tasks
            place = task.request_handle
            candidate = await self._readers[place].advance(task)
        written = _fill(task, x, candidate, options.get("stop", ()))
        if x is self._start:
            self.answers[place] = candidate, written

    def _input(self, task: Any) -> Candidate:
        """The task's input in the form of the run's prompt, so that a chat keeps its template."""
        prompt, text = self._start.prompt, task.input_str
        if task.input_tokens and (text is None or task.skip_tokenizer):
            return Candidate(prompt=Prompt(token_ids=task.input_tokens))
        if not text:
            raise ConfigError("A GenerationTask needs input_str or input_tokens.")
        if text == prompt.question + self._start.text:
            return self._start
        if prompt.messages is None:
            return Candidate(prompt=Prompt(text=text))
        if text.startswith(prompt.question):
            return Candidate(prompt=prompt, text=text.removeprefix(prompt.question))
        turn = max(at for at, message in enumerate(prompt.messages) if message.role == "user")
        asked = Message(role="user", content=text, images=prompt.messages[turn].images)
        return Candidate(prompt=Prompt([*prompt.messages[:turn], asked]))


def _options(task: Any) -> dict[str, Any]:
    for name, (neutral, advice) in _REFUSED.items():
        if (value := getattr(task, name, None)) is not None and value not in neutral:
            raise ConfigError(f"A task's {name}={value!r:.40} has no equivalent on our workers: {advice}.")
    options = {name: value for name in _SAMPLING if (value := getattr(task, name)) is not None}
    options |= {name: value for name in _SWITCHES if (value := getattr(task, name, None))}
    if task.num_logprobs:
        options["logprobs"] = True
    tag = task.worker_tag.value if isinstance(task.worker_tag, Enum) else task.worker_tag
    return options | {"role": "generator" if tag in (None, "generation") else str(tag)}


@dataclass
class _Reader:
    """The stream behind a `StreamGenerationTask`, which the controller yields again and again."""

    stream: Stream
    read: int  # the turn's tokens, up to the last delta taken from the stream
    shown: int  # those that the controller has seen, which may be more

    async def advance(self, task: Any) -> Candidate:
        """Wait for `streaming_step` more tokens, at least one, or cancel the generation if the controller asks."""
        wanted = self.shown + max(1, task.streaming_step or 0)
        if task.cancel_flag:
            await self.stream.__aexit__()
        while self.read < wanted and (delta := await anext(self.stream, None)) is not None:
            self.read += delta.completion_tokens
        candidate = self.stream.candidate
        self.shown, task.end_flag = candidate.tokens, bool(task.cancel_flag) or self.read < wanted
        return candidate


def _fill(task: Any, x: Candidate, candidate: Candidate, stops: str | Iterable[str]) -> str:
    """Write what `candidate` added to `x` into the task, and return its text."""
    text, count = candidate.text[len(x.text) :], candidate.tokens - x.tokens
    if candidate.finish_reason == "stop":  # the library leaves the stop string out
        text = min((text.removesuffix(stop) for stop in ([stops] if isinstance(stops, str) else stops)), default=text)
    ids = None if candidate.token_ids is None else list(candidate.token_ids[len(candidate.token_ids) - count :])
    logprobs = total = None
    if task.num_logprobs and count:
        if ids is None or candidate.logprobs is None:
            raise ConfigError("num_logprobs needs a worker that reports token ids, such as TorchWorker.")
        values = candidate.logprobs[-count:]
        logprobs = [{id_: SimpleNamespace(logprob=value, rank=None)} for id_, value in zip(ids, values, strict=True)]
        total = math.fsum(values)
    reason = _FINISH_REASONS.get(candidate.finish_reason, "stop") if getattr(task, "end_flag", True) else None
    if isinstance(getattr(type(task), "result", None), property):  # the older layout: outputs are views of `result`
        output = SimpleNamespace(
            text=text, token_ids=ids, logprobs=logprobs, cumulative_logprob=total, finish_reason=reason
        )
        task.result = SimpleNamespace(outputs=[output], context_logits=None, finished=reason is not None)
    else:
        task.output_str, task.output_tokens, task.logprobs, task.finish_reason = text, ids, logprobs, reason
    return text
