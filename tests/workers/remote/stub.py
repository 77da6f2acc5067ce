"""A scripted HTTP server on loopback, for faults and for the dialects of servers that need a GPU."""

import asyncio
import inspect
import json
from contextlib import asynccontextmanager

from tests.support import need_module

need_module("aiohttp")

from aiohttp import web  # noqa: E402

from scaffolding import GenerateTask, Prompt, Sampling  # noqa: E402
from scaffolding.workers import OpenAIWorker  # noqa: E402


class Stub:
    """`script(body)` gives a text, a JSON reply, an aiohttp response, or a list to stream.

    In a list, a dict is an event, bytes go out as they are, and a function is awaited with the request.
    """

    def __init__(self, script, cards):
        self.script, self.cards = script, cards
        self.requests, self.bodies = [], []
        self.in_flight = 0

    async def models(self, request):
        self.requests.append(request)
        if isinstance(self.cards, int):
            return web.Response(status=self.cards)
        return web.json_response({"data": self.cards})

    async def post(self, request):
        if request.path.endswith(("/render", "tokenize", "/apply-template", "/api/chat")):
            return web.Response(status=404)  # `templated.py` has the servers that show their prompts.
        body = await request.json()
        self.requests.append(request)
        self.bodies.append(body)
        self.in_flight += 1
        try:
            reply = self.script(body)
            reply = await reply if inspect.isawaitable(reply) else reply
            if isinstance(reply, list):
                return await _stream(request, reply)
            if isinstance(reply, str | dict):
                return web.json_response(whole(reply) if isinstance(reply, str) else reply)
            if type(reply) is web.Response:  # aiohttp sends a response only once, and a script may repeat one.
                return web.Response(body=reply.body, status=reply.status, headers=reply.headers)
            return reply
        finally:
            self.in_flight -= 1


async def _stream(request, parts):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for part in parts:
        if callable(part):
            await part(request)
        else:
            await response.write(part if isinstance(part, bytes) else encoded(part))
            await asyncio.sleep(0.001)  # The client then gets each part in a read of its own.
    return response


@asynccontextmanager
async def stub(script, *, owner="somebody", cards=None, version=None, ssl_context=None):
    server = Stub(script, [{"id": "m", "owned_by": owner}] if cards is None else cards)
    app = web.Application()
    app.router.add_get("/v1/models", server.models)
    if version:

        async def report_version(_):
            return web.json_response({"version": version})

        app.router.add_get("/version", report_version)
    app.router.add_post("/{path:.*}", server.post)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    server.origin = f"{'https' if ssl_context else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    server.url = f"{server.origin}/v1"
    try:
        yield server
    finally:
        await runner.cleanup()


def whole(text, finish_reason="stop", **choice):
    message = text if isinstance(text, dict) else {"content": text}
    return {
        "choices": [{"message": message, "finish_reason": finish_reason, **choice}],
        "usage": {"prompt_tokens": 7, "completion_tokens": 3},
    }


def piece(text=None, finish_reason=None, **choice):
    delta = text if isinstance(text, dict) else {"content": text}
    return {"choices": [{"delta": delta, "finish_reason": finish_reason, **choice}]}


def used(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def encoded(event):
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def refusal(status, message="no", headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def in_turn(*replies):
    remaining = iter(replies)
    return lambda _: next(remaining)


async def drop(request):
    request.transport.abort()


def task(prompt="Q?", *, stream=False, prefix="", prefix_ids=None, **sampling):
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    fields = {"stream": stream, "prefix": prefix, "prefix_ids": prefix_ids}
    return GenerateTask(prompt=prompt, sampling=Sampling(**sampling), seed=2**62 + 5, **fields)


async def pieces_of(worker, task):
    deltas = []
    last = await worker.generate(task, deltas.append)
    return [*deltas, last]


async def exchange(reply, task, *, owner="somebody", **options):
    """The deltas that one scripted reply becomes, and the request that was sent for it."""
    async with stub(lambda _: reply, owner=owner) as server, OpenAIWorker(server.url, **options) as worker:
        return await pieces_of(worker, task), server.bodies[-1]


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


def counts_of(deltas):
    names = ("prompt_tokens", "cached_tokens", "completion_tokens")
    return tuple(sum(getattr(delta, name) for delta in deltas) for name in names)
