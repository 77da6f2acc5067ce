"""Times a running llama-server on one of the bench command's CPU workloads, as a baseline for the embedded engine.

Each prompt is one request for all its samples, which is llama.cpp's fastest way to share the prompt.
"""

import argparse
import asyncio
import random
import time

import aiohttp

from scaffolding.apps.bench.job import SAMPLING
from scaffolding.apps.bench.workloads import WORKLOADS, BenchRequest, Workload


async def seconds(url: str, workload: Workload, questions: list[BenchRequest]) -> float:
    async def ask(question: BenchRequest) -> None:
        body = {"prompt": question.prompt.token_ids, "n": workload.samples, "max_tokens": question.new_tokens}
        async with session.post(f"{url}/completions", json=body | SAMPLING | workload.sampling) as response:
            if not response.ok:
                raise RuntimeError(f"The server answered {response.status}: {await response.text()!r:.300}")
            reasons = [choice["finish_reason"] for choice in (await response.json())["choices"]]
        if reasons != ["length"] * workload.samples:
            raise SystemExit(f"The server did less than the job: {reasons}")

    async with aiohttp.ClientSession() as session:
        began = time.perf_counter()
        await asyncio.gather(*map(ask, questions))
        return time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8080/v1")
    parser.add_argument("workload", choices=["cpu-a", "cpu-b"])
    arguments = parser.parse_args()
    job, rng = WORKLOADS[arguments.workload], random.Random()
    asyncio.run(seconds(arguments.url, job, [BenchRequest(job.questions(rng)[0].prompt, 2)]))  # Warm up.
    print(f"{job.name}: {asyncio.run(seconds(arguments.url, job, job.questions(rng))):.2f} s")
