"""What the core costs: a vote on a worker that answers at once, against bare asyncio tasks through a semaphore."""

import asyncio
import statistics
import time
import tracemalloc

from scaffolding import Capabilities, Delta, Emit, GenerateTask, Scaffold, Worker
from scaffolding.controllers import MajorityVote

SAMPLES, SLOTS = 32, 64


class Instant(Worker):
    capabilities = Capabilities(generate=True)
    capacity = SLOTS

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        await asyncio.sleep(0)
        return Delta(text="The answer is 42.", completion_tokens=5)


async def bare(questions: int) -> None:
    slots = asyncio.Semaphore(SLOTS)

    async def sample() -> None:
        async with slots:
            await asyncio.sleep(0)

    for _ in range(questions):
        await asyncio.gather(*(sample() for _ in range(SAMPLES)))


async def ours(questions: int) -> None:
    async with Scaffold(Instant()) as scaffold:
        async for result in scaffold.map(MajorityVote(n=SAMPLES), (f"Question {i}" for i in range(questions)), seed=1):
            assert result.answer == "42" and len(result.trace.spans) == 1 + 2 * SAMPLES


def cpu_seconds(job, questions: int, repeats: int) -> float:
    began = time.process_time()
    for _ in range(repeats):
        asyncio.run(job(questions))
    return (time.process_time() - began) / repeats


def peak_bytes(questions: int) -> int:
    tracemalloc.start()
    asyncio.run(ours(questions))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


if __name__ == "__main__":
    # Each is timed for about as long, since a short run is likelier to fall wholly into a host's quiet moment.
    rounds = [(cpu_seconds(bare, 1000, 10), cpu_seconds(ours, 100, 10), cpu_seconds(ours, 1000, 1)) for _ in range(7)]
    floor, small, large = map(statistics.median, zip(*rounds, strict=True))
    tasks = 1000 * SAMPLES
    print(f"tasks per CPU-second: bare {tasks / floor:,.0f}, ours {tasks / large:,.0f}, ratio {floor / large:.3f}")
    print(f"ten times the questions: {large / small:.1f} times as long")
    print(f"peak memory: {peak_bytes(100) / 2**20:.1f} MiB for 100 questions, {peak_bytes(1000) / 2**20:.1f} for 1,000")
