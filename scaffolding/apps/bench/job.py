"""One timed job, through nothing but the public API."""

import asyncio
import time
from dataclasses import dataclass
from itertools import cycle

from scaffolding import Candidate, Context, Controller, Prompt, Result, Sampling, Scaffold, WorkerError
from scaffolding.apps.bench.workloads import Question, Workload
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


@dataclass(frozen=True)
class Timing:
    """All questions are asked at once, and every time counts from then."""

    seconds: float
    latencies: list[float]  # of each question
    first_tokens: list[float]
    usage: dict[str, int]


async def time_job(scaffold: Scaffold, workload: Workload, questions: list[Question], *, flat: bool = False) -> Timing:
    """With `flat`, a search is replaced by best-of-N with the same tokens."""
    latencies: list[float] = []
    first_tokens: list[float] = []
    adapters = cycle({"adapter": name} if name else {} for name in workload.adapters)

    async def answer(question: Question) -> Result:
        timed = False

        async def sample(ctx: Context, x: Prompt | Candidate) -> Candidate:
            nonlocal timed
            waiting, timed = not timed, True
            if not (waiting or workload.stream):
                return await ctx.generate(x, **next(adapters))
            async with ctx.stream(x, **next(adapters)) as stream:
                async for _ in stream:
                    if waiting:
                        first_tokens.append(time.perf_counter() - began)
                        waiting = False
            return stream.candidate

        sampling = Sampling.model_validate(SAMPLING | workload.sampling | {"max_tokens": question.new_tokens})
        result = await scaffold.run(_controller(workload, sample, flat), question.prompt, sampling=sampling)
        if result.errors:  # a job that did less than its work has no time worth reporting
            raise result.errors[0]
        latencies.append(time.perf_counter() - began)
        return result

    began, runs = time.perf_counter(), []
    try:
        for question in questions:
            runs.append(asyncio.create_task(answer(question)))
            await asyncio.sleep(0)
        results = await asyncio.gather(*runs)
    finally:
        for run in runs:
            run.cancel()
    seconds = time.perf_counter() - began

    names = ("samples", "prompt_tokens", "cached_tokens", "completion_tokens", "reward_tokens")
    usage = {name: sum(getattr(result.usage, name) for result in results) for name in names}
    if (expected := workload.samples * sum(each.new_tokens for each in questions)) != usage["completion_tokens"]:
        made = usage["completion_tokens"]
        raise WorkerError(f"{workload.name} asks for {expected} tokens and got {made}: is the context long enough?")
    return Timing(seconds, latencies, first_tokens, usage)


def _controller(workload: Workload, sample: Controller, flat: bool) -> Controller:
    if workload.step_tokens is None:
        return MajorityVote(sample, n=workload.samples) if workload.samples > 1 else sample
    if flat:
        return BestOfN(sample, n=workload.samples)
    return BeamSearch(sample, n=workload.samples, branching=4, step=None, step_tokens=workload.step_tokens)
