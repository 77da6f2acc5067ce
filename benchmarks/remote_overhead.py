"""The client's overhead for each remote sample: votes through OpenAIWorker against bare aiohttp requests.

    python benchmarks/remote_overhead.py

The server answers at once, and runs in a process of its own. The two clients alternate in one run, with the same number
of requests in flight. Wall time is what a user sees, and the client's CPU time stays meaningful on a busy machine.

With --events, the server streams each reply in that many events if it is asked to, which the worker does by default and
the bare client does not. Each event is written by itself, and a client that falls behind reads several at once.
"""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import socket
import statistics
import time
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from scaffolding import Sampling, Scaffold
from scaffolding.controllers import MajorityVote
from scaffolding.workers import OpenAIWorker

QUESTION = "Tom has 10 apples. He eats 3 and then buys 6 more. How many apples does he have now?"
VOTERS = 8
TOKEN = b'data: {"id":"chatcmpl-1","model":"instant","choices":[{"index":0,"delta":{"content":"so "}}]}\n\n'


def serve(listener: socket.socket, events: int) -> None:
    numbers = itertools.count()

    async def chat(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        number = next(numbers)
        # Every text differs, so that a cache of extracted answers cannot make the vote look cheaper.
        text = f"Attempt {number}: he has 10 - 3 = 7, and then 7 + 6. The answer is {12 if number % 4 == 0 else 13}."
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        reply = {"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 28}}
        if not (events and body.get("stream")):
            return web.json_response(reply)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        for _ in range(events - 1):
            await stream.write(TOKEN)
            await asyncio.sleep(0)
        choice["delta"] = choice.pop("message")
        await stream.write(f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n".encode())
        return stream

    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, sock=listener, access_log=None, print=None)


async def bare(url: str, samples: int, in_flight: int) -> None:
    body = {"model": "instant", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0.8}
    texts, remaining = [], iter(range(samples))

    async def send_requests(session: aiohttp.ClientSession) -> None:
        for _ in remaining:
            async with session.post(f"{url}/chat/completions", json=body) as response:
                texts.append((await response.json())["choices"][0]["message"]["content"])

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(send_requests(session) for _ in range(in_flight)))
    assert len(texts) == samples


async def votes(url: str, samples: int, in_flight: int) -> None:
    async with Scaffold(OpenAIWorker(url, model="instant", profile="generic", capacity=in_flight)) as scaffold:
        counted = 0
        questions, sampling = [QUESTION] * (samples // VOTERS), Sampling(temperature=0.8, max_tokens=1024)
        async for result in scaffold.map(MajorityVote(n=VOTERS), questions, sampling=sampling):
            counted += sum(candidate.answer is not None for candidate in result.candidates)
    assert counted == samples


def rates(client: Callable[[str, int, int], Awaitable[None]], url: str, samples: int, in_flight: int) -> list[float]:
    """Samples per second of wall time, and of this process's CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    asyncio.run(client(url, samples, in_flight))
    return [samples / (time.perf_counter() - wall), samples / (time.process_time() - cpu)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--votes", type=int, default=500, help=f"in each round, of {VOTERS} samples each")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--in-flight", type=int, default=32)
    parser.add_argument("--events", type=int, default=0, help="in each streamed reply (default: it ignores stream)")
    args = parser.parse_args()
    if min(args.votes, args.rounds, args.in_flight) < 1:
        parser.error("--votes, --rounds and --in-flight must be at least 1")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, args.events), daemon=True)
        server.start()
        try:
            _warm_up, *rounds = (
                [rates(client, url, args.votes * VOTERS, args.in_flight) for client in (bare, votes)]
                for _ in range(args.rounds + 1)
            )
        finally:
            server.terminate()
            server.join()

    report = {}
    for index, clock in enumerate(("wall", "cpu")):
        ratios = [ours[index] / theirs[index] for theirs, ours in rounds]
        report[clock] = {
            "aiohttp_samples_per_second": round(statistics.median(theirs[index] for theirs, _ in rounds)),
            "scaffolding_samples_per_second": round(statistics.median(ours[index] for _, ours in rounds)),
            "ratio": round(statistics.median(ratios), 3),
            "ratio_range": [round(min(ratios), 2), round(max(ratios), 2)],
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
