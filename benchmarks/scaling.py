"""How throughput grows with replicas on Ray and MQTT, and where one client saturates.

    python benchmarks/scaling.py [--transport ray mqtt] [--seconds 10]

Workers with a fixed latency stand in for GPUs, each in a process of its own on this machine. This script starts Ray and
Mosquitto on loopback. To measure saturation, the workers answer at once. On few cores they and the broker then compete
with the client, so tasks per client CPU-second is the better estimate for a client that has a core to itself.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from scaffolding import Sampling, Scaffold
from scaffolding.apps.user_code import load
from scaffolding.controllers import MajorityVote
from scaffolding.scheduling.cluster import Cluster

TESTS = Path(__file__).resolve().parents[1] / "tests"
FAULTS = TESTS / "support" / "faults.py"
VOTERS = 8


def steady(seconds: float, capacity: int) -> object:
    return load(f"{FAULTS}:SteadyWorker")(seconds, capacity)


@asynccontextmanager
async def on_ray(replicas: int, seconds: float, capacity: int) -> AsyncIterator[Cluster]:
    from scaffolding.workers import RayWorker

    async with RayWorker(partial(steady, seconds, capacity), replicas=replicas, cpus=0.1, gpus=0) as cluster:
        yield cluster


@asynccontextmanager
async def on_mqtt(replicas: int, seconds: float, capacity: int) -> AsyncIterator[Cluster]:
    sys.path.append(str(TESTS.parent))
    from scaffolding.workers import MqttWorker

    from tests.support.broker import Broker

    env = os.environ | {"FAULTS_SECONDS": str(seconds), "FAULTS_CAPACITY": str(capacity)}
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder)) as broker:
        command = [sys.executable, "-m", "scaffolding", "join", broker.url(), "--worker", f"{FAULTS}:worker"]
        members = [
            await asyncio.create_subprocess_exec(*command, env=env, stdout=subprocess.DEVNULL) for _ in range(replicas)
        ]
        try:
            async with MqttWorker(broker.url(), wait=120) as cluster:
                yield cluster
        finally:
            for member in members:
                if member.returncode is None:
                    member.kill()
                await member.wait()


async def votes(scaffold: Scaffold, seconds: float) -> tuple[float, float]:
    """Tasks per second and per CPU-second of this process, from the first question to the last result."""
    began, cpu, tasks = time.perf_counter(), time.process_time(), 0
    questions = (f"Question {index}" for index in takewhile(lambda _: time.perf_counter() < began + seconds, count()))
    async for result in scaffold.map(MajorityVote(n=VOTERS), questions, sampling=Sampling(max_tokens=8), kind="text"):
        if result.errors:
            raise result.errors[0]
        tasks += len(result.candidates)
    return tasks / (time.perf_counter() - began), tasks / (time.process_time() - cpu)


async def measure(transport: str, replicas: int, latency: float, capacity: int, seconds: float) -> tuple[float, float]:
    async with {"ray": on_ray, "mqtt": on_mqtt}[transport](replicas, latency, capacity) as cluster:
        await cluster.wait_for_members(replicas, seconds=120)
        async with Scaffold(cluster) as scaffold:
            await votes(scaffold, 0.5)  # This warms up every process.
            return await votes(scaffold, seconds)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--transport", nargs="+", choices=["ray", "mqtt"], default=["ray", "mqtt"])
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement")
    parser.add_argument("--latency", type=float, default=0.25, help="seconds that a task takes")
    parser.add_argument("--capacity", type=int, default=16, help="of a replica")
    parser.add_argument("--replicas", type=int, default=8)
    args = parser.parse_args()
    for transport in args.transport:
        one, _ = await measure(transport, 1, args.latency, args.capacity, args.seconds)
        many, _ = await measure(transport, args.replicas, args.latency, args.capacity, args.seconds)
        print(
            f"{transport}: 1 replica {one:,.0f} tasks/s (at most {args.capacity / args.latency:,.0f}), "
            f"{args.replicas} replicas {many:,.0f}, ratio {many / one:.2f}",
            flush=True,
        )
        wall, cpu = await measure(transport, 2, 0, 256, args.seconds)
        print(f"{transport}: one client saturates at {wall:,.0f} tasks/s, {cpu:,.0f} per client CPU-second", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
