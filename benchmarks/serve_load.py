"""Load `scaffolding serve` on loopback with clients of which some hang up, and check what is left afterwards.

The server runs in a subprocess on a worker that echoes a number, so this measures the server and not a model. It
prints one JSON object, and exits 1 if a request got a wrong reply, memory grew, or anything stayed in flight.
"""

import argparse
import asyncio
import json
import os
import random
import sys
import time
from collections import Counter
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from scaffolding import Capabilities, Delta, Emit, GenerateTask, Worker

MAX_GROWTH_MIB = 4.0  # The server's resident memory may grow this much after the first fifth of the requests.
DISCONNECT_EVERY = 10


class Echo(Worker):
    """Answers "N" with a sentence that holds N. It never finishes "hang", so only a cancellation frees that slot."""

    capabilities = Capabilities(generate=True)
    capacity = 64
    in_flight = 0

    async def generate(self, task: GenerateTask, emit: Emit) -> Delta:
        question = task.prompt.question
        if question == "status":
            return Delta(text=json.dumps({"generations": self.in_flight, "tasks": len(asyncio.all_tasks())}))
        self.in_flight += 1
        try:
            for word in ("The ", "answer ", "is "):
                await asyncio.sleep(0.002)
                emit(Delta(text=word, completion_tokens=1))
            if question == "hang":
                await asyncio.Event().wait()
            return Delta(text=question, completion_tokens=1)
        finally:
            self.in_flight -= 1


worker = Echo()


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def ask(self, question: str, model: str = "echo", stream: bool = False) -> str | int:
        """Return the response's text, or the HTTP status of a refusal."""
        body = {"model": model, "messages": [{"role": "user", "content": question}], "stream": stream}
        async with self._session.post("/v1/chat/completions", json=body) as response:
            if response.status != 200:
                await response.read()
                return response.status
            if not stream:
                return str((await response.json())["choices"][0]["message"]["content"])
            *chunks, done = [line[6:] async for line in response.content if line.startswith(b"data: ")]
            text = "".join(json.loads(chunk)["choices"][0]["delta"]["content"] for chunk in chunks)
            return text if done == b"[DONE]\n" else "a broken stream"

    async def hang_up(self, model: str, stream: bool, after: float) -> str:
        """Disconnect in the middle of a request, retrying until one is admitted."""
        while True:
            try:
                if await asyncio.wait_for(self.ask("hang", model, stream), after) != 429:
                    return "wrong"
            except TimeoutError:
                return "disconnected"

    async def in_flight_counts(self) -> dict[str, float]:
        """Return what the server, its event loop and its worker have in flight."""
        async with self._session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        gauges = {family.name: family.samples[0].value for family in families if family.name.endswith("_in_flight")}
        return gauges | json.loads(str(await self.ask("status")))


async def load(url: str, server: psutil.Process, requests: int, clients: int, seed: int) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    memory: list[float] = []  # This is the resident memory in MiB, after each tenth of the requests.
    numbers = iter(range(requests))

    async def one(client: Client, number: int) -> str:
        chance = random.Random(f"{seed}/{number}")
        model, stream = chance.choice(["echo", "echo", "vote(n=4)"]), chance.random() < 0.5
        if number % DISCONNECT_EVERY == 0:
            return await client.hang_up(model, stream, after=chance.uniform(0.01, 0.4))
        reply = await client.ask(str(number), model, stream)
        if reply == 429:
            await asyncio.sleep(0.05)
            return "refused"
        return "answered" if reply == f"The answer is {number}" else "wrong"

    async def visit() -> None:
        async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=60)) as session:
            for number in numbers:
                outcome = await one(Client(session), number)
                outcomes[outcome] += 1
                if outcomes.total() % (requests // 10) == 0:
                    memory.append(round(server.memory_info().rss / 2**20, 1))

    async with aiohttp.ClientSession(url) as session:
        observer = Client(session)
        idle = await observer.in_flight_counts()
        began = time.perf_counter()
        await asyncio.gather(*(visit() for _ in range(clients)))
        seconds = time.perf_counter() - began
        for _ in range(100):  # The last disconnects may not have reached the server yet.
            left = {name: count - idle[name] for name, count in (await observer.in_flight_counts()).items()}
            if not any(left.values()):
                break
            await asyncio.sleep(0.1)
    return {
        **{name: outcomes[name] for name in ("answered", "refused", "disconnected", "wrong")},
        "left_in_flight": left,
        "memory_mib": memory,
        "growth_mib": round(max(memory[1:]) - memory[1], 1),
        "seconds": round(seconds, 1),
    }


async def measure(requests: int, clients: int, seed: int) -> dict[str, Any]:
    # The queue is a little shorter than the clients can fill, so that refusals are part of the load.
    flags = ["--worker", f"{__file__}:worker", "--name", "echo", "--port", "0", "--max-queue", str(clients * 3 // 2)]
    env = {name: value for name, value in os.environ.items() if name != "SCAFFOLDING_SERVE_KEY"}
    server = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "scaffolding", "serve", *flags, stdout=asyncio.subprocess.PIPE, env=env
    )
    assert server.stdout
    try:
        url = (await server.stdout.readline()).decode().split()[-1].removesuffix("/v1")
        report = await load(url, psutil.Process(server.pid), requests, clients, seed)
    finally:
        server.terminate()
        await server.wait()
    return report | {"exit_status": server.returncode}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.requests < 10 or args.clients < 1:
        parser.error("it takes at least 10 requests and 1 client")
    report = asyncio.run(measure(args.requests, args.clients, args.seed))
    print(json.dumps(report))
    leaked = any(report["left_in_flight"].values()) or report["growth_mib"] > MAX_GROWTH_MIB
    return int(bool(report["wrong"] or not report["answered"] or leaked or report["exit_status"]))


if __name__ == "__main__":
    sys.exit(main())
