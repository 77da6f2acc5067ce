"""Fault injection for the transports: many tasks on a deterministic worker, each of which must yield one result.

    run = FaultRun(cluster)                         # The cluster's members run `WORKER`.
    await run.check({200: kill_one, 500: add_one})  # Each fault is injected once that many results are in.

Another process loads the worker by the spec `WORKER`. There, FAULTS_SECONDS and FAULTS_CAPACITY set its latency and
capacity. This file imports nothing from the tests, so that it can be loaded on its own.
"""

import asyncio
import hashlib
import inspect
import os
from typing import ClassVar

from scaffolding import Capabilities, Delta, Sampling, Scaffold, Score, Worker
from scaffolding.controllers import Sample

TASKS = 800
WORKER = f"{os.path.abspath(__file__)}:worker"


class SteadyWorker(Worker):
    """Takes `seconds` for any task, at any load. Its text depends only on the prompt, the prefix and the seed."""

    capabilities = Capabilities(generate=True, score=True, continuation=True)

    def __init__(self, seconds=None, capacity=None):
        self.seconds = float(os.environ.get("FAULTS_SECONDS", 0.02)) if seconds is None else seconds
        self.capacity = int(os.environ.get("FAULTS_CAPACITY", 16)) if capacity is None else capacity
        self.in_flight = self.peak_in_flight = self.started = 0

    async def generate(self, task, emit):
        digest = _digest(task.prompt.question, task.prefix, task.seed)
        words = [f"{digest[index % 28 :][:4]} " for index in range(min(task.sampling.max_tokens, 256))]
        self.started += 1
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            if not task.stream:
                await asyncio.sleep(self.seconds)
                return Delta(text="".join(words), completion_tokens=len(words), finish_reason="length")
            for word in words:
                await asyncio.sleep(self.seconds / len(words))
                emit(Delta(text=word, completion_tokens=1))
            return Delta(finish_reason="length")
        finally:
            self.in_flight -= 1

    async def score(self, task):
        await asyncio.sleep(self.seconds)
        return Score(value=int(_digest(task.candidate.text)[:4], 16) / 2**16)


def _digest(*parts):
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


worker = SteadyWorker()


class FaultRun:
    """After `check`, `retried` counts the tasks that were retried, and `workers` names those that gave results."""

    _expected: ClassVar = {}  # The texts of a run without faults, by the number of tasks.

    def __init__(self, worker, tasks=TASKS):
        self.worker, self.tasks = worker, tasks
        self.done = self.retried = 0
        self.workers = set()

    async def check(self, faults=None):
        """`faults` maps a count of results to a function. If it is async, the run continues alongside it."""
        if self.tasks not in self._expected:
            self._expected[self.tasks] = [result.text async for result in self._results(SteadyWorker(0, 256))]
        expected = self._expected[self.tasks]
        assert len(set(expected)) == self.tasks, "equal answers would hide a mix-up"
        waiting, texts = dict(faults or {}), []
        async with asyncio.TaskGroup() as group:
            async for result in self._results(self.worker):
                assert (result.stop_reason, result.errors) == ("done", ()), result.errors
                (span,) = [span for span in result.trace.spans if span.kind == "generate"]
                texts.append(result.text)
                self.done += 1
                self.retried += span.attempts > 1
                self.workers.add(span.worker)
                if self.done in waiting and inspect.iscoroutine(pending := waiting.pop(self.done)()):
                    group.create_task(pending)
        assert not waiting, "a fault never came"
        assert texts == expected
        return self

    async def _results(self, worker):
        prompts = (f"Question {index}" for index in range(self.tasks))
        async with Scaffold(worker) as scaffold:
            async for result in scaffold.map(Sample(), prompts, sampling=Sampling(max_tokens=8), seed=7, kind="text"):
                yield result
