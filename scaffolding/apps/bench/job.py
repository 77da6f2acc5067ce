"""Times one run of a workload, using only the public API."""

import asyncio
import time
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from scaffolding import Candidate, Context, Controller, Prompt, Result, Sampling, Scaffold, WorkerError
from scaffolding.apps.bench.workloads import BenchRequest, Workload
from scaffolding.controllers import BeamSearch, BestOfN, MajorityVote, PowerSMC

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
# These are given too, so that no default of a checkpoint or a server changes the work.
_NEUTRAL = {"top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True)
class Timing:
    """All the questions are submitted together, and every time is in seconds from that moment."""

    seconds: float
    latencies: list[float]  # The end-to-end latency of each question.
    first_tokens: list[float]  # The time to first token (TTFT) of each question.
    usage: dict[str, int]


async def time_job(
    scaffold: Scaffold, workload: Workload, questions: list[BenchRequest], *, best_of_n: bool = False
) -> Timing:
    """With `best_of_n`, a beam search is replaced by best-of-N that generates as many tokens."""
    latencies: list[float] = []
    first_tokens: list[float] = []
    adapters = cycle({"adapter": name} if name else {} for name in workload.adapters)

    async def answer(question: BenchRequest) -> Result:
        first_sample_started, lengths = False, iter(question.lengths)

        async def sample(ctx: Context, x: Prompt | Candidate) -> Candidate:
            nonlocal first_sample_started
            awaiting_first_token, first_sample_started = not first_sample_started, True
            options: dict[str, Any] = next(adapters) | ({"max_tokens": next(lengths)} if question.lengths else {})
            if not (awaiting_first_token or workload.stream):
                return await ctx.generate(x, **options)
            async with ctx.stream(x, **options) as stream:
                async for _ in stream:
                    if awaiting_first_token:
                        first_tokens.append(time.perf_counter() - began)
                        awaiting_first_token = False
            return stream.candidate

        sampling = Sampling(**_NEUTRAL | SAMPLING | workload.sampling, max_tokens=question.new_tokens)
        # Without a kind, random words would pass for prose, and the vote would compare whole texts instead of answers.
        controller = _controller(workload, sample, best_of_n)
        result = await scaffold.run(controller, question.prompt, sampling=sampling, kind="math")
        if result.errors:  # A run that skipped some of its work would look faster than it is.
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

    names = ("samples", "prompt_tokens", "cached_tokens", "completion_tokens", "speculated_tokens", "reward_tokens")
    usage = {name: sum(getattr(result.usage, name) for result in results) for name in names}
    expected = sum(sum(each.sample_lengths(workload.samples)) for each in questions)
    if expected != (generated := usage["completion_tokens"]):
        raise WorkerError(
            f"{workload.name} asks for {expected} tokens and got {generated}: is the context long enough?"
        )
    return Timing(seconds, latencies, first_tokens, usage)


def _controller(workload: Workload, sample: Controller, best_of_n: bool) -> Controller:
    if workload.power_smc:
        return PowerSMC(sample, n=workload.samples)
    if workload.step_tokens is None:
        return MajorityVote(sample, n=workload.samples) if workload.samples > 1 else sample
    if best_of_n:
        return BestOfN(sample, n=workload.samples)
    return BeamSearch(sample, n=workload.samples, branching=4, step=None, step_tokens=workload.step_tokens)
