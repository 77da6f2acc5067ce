"""For how much of the time a GPU has a kernel running, by the profiler's own timestamps."""

import asyncio
import json
import tempfile
import warnings
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from scaffolding.concurrency import cancel_and_wait


async def busy_share(job: Coroutine[Any, Any, object], seconds: float) -> float:
    """Run a job that takes about `seconds`, and watch up to 3 s of it from a tenth of the way in."""
    with warnings.catch_warnings(action="ignore"):
        with profile(activities=[ProfilerActivity.CUDA]):  # the first use stalls the process
            pass
        running = asyncio.create_task(job)
        try:
            await asyncio.sleep(seconds / 10)
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                await asyncio.sleep(min(3, seconds * 0.7))
        finally:
            await cancel_and_wait([running])
    return covered(_kernel_times(profiler))


def _kernel_times(profiler: profile) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as folder:  # as a file, since `profiler.events()` is very slow with this many
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        kernels = [event for event in json.loads(path.read_bytes())["traceEvents"] if event.get("cat") == "kernel"]
    return [(kernel["ts"], kernel["ts"] + kernel["dur"]) for kernel in kernels]


def covered(intervals: list[tuple[float, float]]) -> float:
    """The share of the time from the first start to the last end that lies in some interval."""
    intervals = sorted(intervals)
    total, reach = 0.0, intervals[0][0]
    for start, end in intervals:
        total += max(0.0, end - max(start, reach))
        reach = max(reach, end)
    return total / (reach - intervals[0][0])
