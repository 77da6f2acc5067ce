"""An adapter that runs controllers written for `tensorrt_llm.scaffolding` on any of our workers.

Such a controller is a Python generator. It yields either a list of tasks for us to fill in, or a `ParallelProcess` that
holds more generators. We recognise the library's classes by their names and attributes, so it is never imported.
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
from scaffolding.types.stop_strings import trailing_stop

# Task fields that are passed on as sampling options of the same name, if they are set.
_UNSET_IF_NONE = ("max_tokens", "temperature", "top_p", "top_k")
_UNSET_IF_FALSY = ("stop", "presence_penalty", "frequency_penalty", "ignore_eos")
# Task fields that we do not support. Each maps to its no-op values, which are accepted, and the advice for any other.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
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
_FINISH_REASONS: dict[str | None, str] = {"length": "length", "pruned": "cancelled"}  # Any other becomes "stop".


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
        answers = [driver.answers[path] for path in sorted(driver.answers)]
        sampled = (candidate for candidate, written in answers if written == text)
        return next(sampled, start.append(text)).among(candidate for candidate, _ in answers)


class _Driver:
    """Runs one controller's generator to its end.

    A `path` locates a task in the tree of yields. It does not depend on timing, so it gives tasks a stable order.
    """

    def __init__(self, start: Candidate, exits: AsyncExitStack) -> None:
        # The generations whose input was the run's own prompt, each with the `output_str` that the controller saw.
        self.answers: dict[tuple[int, ...], tuple[Candidate, str]] = {}
        self._start = start
        self._exits = exits
        self._readers: dict[tuple[int, ...], _StreamReader] = {}

    async def drive(self, steps: Iterable[Any], path: tuple[int, ...], ctx: Context, _: object) -> Candidate:
        for turn, step in enumerate(steps):
            # A `ParallelProcess`. Each branch gets its own context, so its seeds do not depend on the others' timing.
            if hasattr(step, "sub_gens"):
                branches = [partial(self.drive, each, (*path, turn, at)) for at, each in enumerate(step.sub_gens)]
                await gather_or_cancel([ctx.run(branch, self._start) for branch in branches])
            elif isinstance(step, list | tuple):
                await gather_or_cancel([self._perform(task, (*path, turn, at), ctx) for at, task in enumerate(step)])
            else:
                raise ConfigError(f"A controller must yield a list of tasks or a ParallelProcess, got {step!r:.60}")
        return self._start

    async def _perform(self, task: Any, path: tuple[int, ...], ctx: Context) -> None:
        # Match the exact class, as the library's workers do, because a subclass needs a handler of its own.
        kind = type(task).__name__
        if kind not in ("GenerationTask", "StreamGenerationTask"):
            raise ConfigError(f"A {kind} has no equivalent on our workers: rewrite that step with ctx.")
        x, options = self._input(task), _options(task)
        if kind == "GenerationTask":
            candidate = await ctx.generate(x, **options)
        else:
            if task.request_handle is None:
                stream = await self._exits.enter_async_context(ctx.stream(x, **options))
                self._readers[path] = _StreamReader(stream, read=x.tokens, shown=x.tokens)
                # The handle is a plain value, because controllers deep-copy their tasks.
                task.request_handle = path
            path = task.request_handle
            candidate = await self._readers[path].advance(task)
        written = _fill(task, x, candidate, options.get("stop", ()))
        if x is self._start:
            self.answers[path] = candidate, written

    def _input(self, task: Any) -> Candidate:
        """Convert the task's input to the form of the run's prompt, so that a chat still gets its chat template."""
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
    """The keyword arguments of `ctx.generate` that a task asks for."""
    for name, (neutral, advice) in _UNSUPPORTED.items():
        if (value := getattr(task, name, None)) is not None and value not in neutral:
            raise ConfigError(f"A task's {name}={value!r:.40} has no equivalent on our workers: {advice}.")
    options = {name: value for name in _UNSET_IF_NONE if (value := getattr(task, name)) is not None}
    options |= {name: value for name in _UNSET_IF_FALSY if (value := getattr(task, name, None))}
    if task.num_logprobs is not None:  # 0 asks for the sampled token's alone.
        options["logprobs"] = True
    tag = task.worker_tag.value if isinstance(task.worker_tag, Enum) else task.worker_tag
    return options | {"role": "generator" if tag in (None, "generation") else str(tag)}


@dataclass
class _StreamReader:
    """The stream behind a `StreamGenerationTask`. The controller yields that task repeatedly to read more of it."""

    stream: Stream
    read: int  # The turn's token count as of the last delta taken from the stream.
    shown: int  # The token count that the controller has seen. It exceeds `read` if unread deltas had arrived.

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
    if candidate.finish_reason == "stop":  # We keep the stop string in the text, and the library does not.
        text = text.removesuffix(trailing_stop(text, [stops] if isinstance(stops, str) else stops) or "")
    ids = None if candidate.token_ids is None else list(candidate.token_ids[len(candidate.token_ids) - count :])
    logprobs = None
    if task.num_logprobs is not None and count:
        if ids is None or candidate.logprobs is None:
            raise ConfigError("num_logprobs needs a worker that reports token ids, such as TorchWorker.")
        values = candidate.logprobs[-count:]
        logprobs = [{id_: SimpleNamespace(logprob=value, rank=None)} for id_, value in zip(ids, values, strict=True)]
    reason = _FINISH_REASONS.get(candidate.finish_reason, "stop") if getattr(task, "end_flag", True) else None
    # In older versions of the library, a task's outputs are properties that read from `result`.
    if isinstance(getattr(type(task), "result", None), property):
        task.result = _Result(text, ids, logprobs, reason)
    else:
        task.output_str, task.output_tokens, task.logprobs, task.finish_reason = text, ids, logprobs, reason
        _ResultOfFields.add_to(type(task))
    return text


class _Result:
    """What controllers read of the library's `GenerationResult`."""

    def __init__(self, text: str | None, ids: list[int] | None, logprobs: Any, reason: str | None) -> None:
        total = None
        if ids and logprobs:
            total = math.fsum(table[id_].logprob for id_, table in zip(ids, logprobs, strict=False) if id_ in table)
        output = SimpleNamespace(
            text=text, token_ids=ids, logprobs=logprobs, cumulative_logprob=total, finish_reason=reason
        )
        self.outputs, self.context_logits, self.finished = [output], None, reason is not None


class _ResultOfFields:
    """A `result` attribute for the newer tasks, whose outputs are fields.

    The library's own vote and best-of-N still pick a winner with `task.result = winner.result`, though these tasks have
    no `result`. The task that they assign to is never yielded to us, so the attribute has to be on the class.
    """

    @classmethod
    def add_to(cls, task_class: type) -> None:
        for base in task_class.__mro__:
            if base.__name__ == "GenerationTask" and "result" not in vars(base):
                base.result = cls()  # type: ignore[attr-defined]

    def __get__(self, task: Any, owner: type) -> Any:
        if task is None:
            return self
        if "result" in vars(task):
            return vars(task)["result"]
        return _Result(task.output_str, task.output_tokens, task.logprobs, getattr(task, "finish_reason", None))

    def __set__(self, task: Any, result: Any) -> None:
        if not isinstance(result, _Result):  # A controller keeps a value of its own under this name.
            vars(task)["result"] = result
            return
        vars(task).pop("result", None)
        output = result.outputs[0]
        task.output_str, task.output_tokens = output.text, output.token_ids
        task.logprobs, task.finish_reason = output.logprobs, output.finish_reason
