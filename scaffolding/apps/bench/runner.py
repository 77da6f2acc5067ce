"""Runs the workloads on one scaffold, warm, and the comparisons beside them."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from scaffolding import Scaffold
from scaffolding.apps.bench import gpu_utilization
from scaffolding.apps.bench.job import Timing, time_job
from scaffolding.apps.bench.report import Measurement, Percentiles
from scaffolding.apps.bench.workloads import Question, Workload, probe

if TYPE_CHECKING:
    from scaffolding.workers.engine.engine import Engine

_SWITCHES = {"unshared": "share_attention", "uncached": "enable_prefix_caching"}  # of the engine's scheduler


class Bench:
    """`engines` are the embedded ones, with the generator's first, or none if the generator is elsewhere."""

    def __init__(self, scaffold: Scaffold, engines: list["Engine"], repeats: int) -> None:
        self._scaffold, self._engines, self._repeats = scaffold, engines, repeats
        self._rng = random.Random()  # unseeded, since a server's cache outlives this process

    async def measure(self, workload: Workload, comparisons: list[str]) -> Measurement:
        await self._warm_up(workload)
        with self._readings() if "idle" in comparisons else nullcontext([]) as readings:
            runs = sorted([await self._counted(workload) for _ in self._runs(workload)], key=lambda run: run[0].seconds)
        timing, counts = runs[len(runs) // 2]
        found = Measurement(
            workload=workload.name,
            questions=len(timing.latencies),
            seconds=timing.seconds,
            all_seconds=[timing.seconds for timing, _ in runs],
            tokens_per_second=timing.usage["completion_tokens"] / timing.seconds,
            latency=Percentiles.of(timing.latencies),
            first_token=Percentiles.of(timing.first_tokens),
            usage=timing.usage,
            gpu_busy=gpu_utilization.busy_share(readings),
        ).model_copy(update=counts)
        if workload.step_tokens:
            found.compared["best_of_n"] = await self._median(workload, flat=True)
        for way in (way for way in comparisons if way in _SWITCHES):
            with self._without(_SWITCHES[way]):
                found.compared[way] = await self._median(workload)
        if "floor" in comparisons:
            from scaffolding.apps.bench.roofline import floor_seconds

            found.compared["floor"] = floor_seconds(
                self._engines[0].runner, workload.questions(self._rng), workload.samples
            )
        return found

    async def _time(self, workload: Workload, *, flat: bool = False) -> Timing:
        if not workload.fresh:
            for engine in self._engines:
                engine.scheduler.reset_prefix_cache()
        return await time_job(self._scaffold, workload, workload.questions(self._rng), flat=flat)

    def _readings(self) -> AbstractContextManager[list[str]]:
        import torch

        return gpu_utilization.readings(str(torch.cuda.get_device_properties(self._engines[0].runner.device).uuid))

    async def _warm_up(self, workload: Workload) -> None:
        """A little of the job, with its options. A dataset's prompts are left for the runs that are timed."""
        prompt = workload.questions(self._rng)[0].prompt if workload.fresh else probe()
        await time_job(self._scaffold, workload, [Question(prompt, 4)])

    def _runs(self, workload: Workload) -> range:
        """A second run of a dataset would find its prompts cached, unless the cache is ours to empty."""
        return range(self._repeats if workload.fresh or self._engines else 1)

    async def _counted(self, workload: Workload) -> tuple[Timing, dict[str, int]]:
        if not self._engines:
            return await self._time(workload), {}
        scheduler, runner = self._engines[0].scheduler, self._engines[0].runner
        stats = scheduler.stats = type(scheduler.stats)()
        timing = await self._time(workload)
        peak = stats.peak_cache_tokens * runner.config.kv_bytes(runner.dtype)
        return timing, {"recomputed_tokens": stats.recomputed_tokens, "peak_cache_bytes": peak}

    async def _median(self, workload: Workload, *, flat: bool = False) -> float:
        jobs = [await self._time(workload, flat=flat) for _ in self._runs(workload)]
        return sorted(job.seconds for job in jobs)[len(jobs) // 2]

    @contextmanager
    def _without(self, feature: str) -> Iterator[None]:
        usual = [(engine.scheduler, getattr(engine.scheduler, feature)) for engine in self._engines]
        for scheduler, _ in usual:
            setattr(scheduler, feature, False)
        try:
            yield
        finally:
            for scheduler, setting in usual:
                setattr(scheduler, feature, setting)
