"""McpTools against an HTTP server that does what the official SDK's would not."""

import json
from itertools import count

import pytest

from scaffolding import Scaffold
from scaffolding.controllers import Agent, MajorityVote
from scaffolding.testing import ScriptedWorker

from tests.support import need_module
from tests.tools.helpers import asking, call, replies, results, run

need_module("mcp")
need_module("aiohttp")
from aiohttp import web  # noqa: E402
from aiohttp.test_utils import TestServer  # noqa: E402

from scaffolding.workers import McpTools  # noqa: E402

TOOLS = [
    {"name": "echo", "inputSchema": {"properties": {"content": {}}}, "outputSchema": {}},
    {"name": "files.list", "inputSchema": {}},
    {"name": "größe messen", "description": 7},
    {"name": "php", "inputSchema": {"type": "object", "properties": [], "required": None}, "annotations": []},
    {"inputSchema": {}},
]


class LaxServer:
    """`echo` returns its arguments as the result, `php` is refused with 400, and the others return their names."""

    def __init__(self):
        self.sessions, self.ran, self.stale_status, self._ids = set(), [], 400, count()

    async def handle(self, request):
        message = await request.json()
        method, params = message["method"], message.get("params", {})

        def reply(status=200, headers=None, **fields):
            body = {"jsonrpc": "2.0", "id": message.get("id")} | fields
            return web.json_response(body, status=status, headers=headers)

        if method == "initialize":
            self.sessions.add(session := str(next(self._ids)))
            about = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "lax", "version": "1"}}
            return reply(headers={"Mcp-Session-Id": session}, result=about)
        if (session := request.headers.get("Mcp-Session-Id")) not in self.sessions:
            return reply(self.stale_status if session else 400, error={"code": -32000, "message": "No such session"})
        if "id" not in message:
            return web.Response(status=202)
        if method == "tools/list":
            return reply(result={"tools": TOOLS})
        self.ran.append(name := params["name"])
        if name == "php":
            return reply(400, error={"code": -32602, "message": "Bad arguments"})
        return reply(result=params["arguments"] if name == "echo" else {"content": text(name)})


def text(*blocks):
    return [{"type": "text", "text": block} for block in blocks]


@pytest.fixture
async def server():
    lax, app = LaxServer(), web.Application()
    app.router.add_post("/mcp", lax.handle)
    async with TestServer(app, host="127.0.0.1") as listening:
        lax.url = str(listening.make_url("/mcp"))
        yield lax


async def test_every_named_tool_is_offered_under_a_legal_name(server):
    worker = asking(call("files_list"), call("gr__e_messen"))
    result = await run(Agent(tools=[McpTools(server.url)], first_tool_choice="files.list"), worker)
    assert results(result.candidate.prompt) == ["files.list", "größe messen"]
    offered = worker.tasks[0].prompt.tools
    assert [tool.name for tool in offered] == ["echo", "files_list", "gr__e_messen", "php"]
    assert [json.loads(tool.parameters) for tool in offered[1:]] == [{"type": "object", "properties": {}}] * 3


async def test_structured_content_reaches_the_model_once(server):
    cases = [
        (text("Found 1 row."), {"rows": [7]}, 'Found 1 row.\n{"rows": [7]}'),
        (text(""), {"rows": [7]}, '{"rows": [7]}'),
        (text(), {"result": []}, '{"result": []}'),
        (text("Found.", '{ "rows":[7] }'), {"rows": [7]}, 'Found.\n{ "rows":[7] }'),
        (text("7"), {"result": "7"}, "7"),
        (text("7", "8"), {"result": [7, 8]}, "7\n8"),
    ]
    calls = [call("echo", content=blocks, structuredContent=data) for blocks, data, _ in cases]
    assert await replies([McpTools(server.url, only=["echo"])], *calls) == [shown for _, _, shown in cases]


@pytest.mark.parametrize("status", [400, 404, 410])
async def test_a_forgotten_session_is_replaced_and_no_call_is_lost_or_repeated(server, status):
    server.stale_status = status
    agent = Agent(tools=[McpTools(server.url)])
    worker = ScriptedWorker(lambda task: (results(task.prompt) or [call(task.prompt.question)])[0])
    async with Scaffold(worker) as scaffold:
        assert "Bad arguments" in (await scaffold.run(agent, "php")).text
        assert (server.ran, server.sessions) == (["php"], {"0"})  # A bad call does not end the session.
        server.sessions.clear()
        result = await scaffold.run(MajorityVote(agent, n=8), "files_list")
    assert [candidate.text for candidate in result.candidates] == ["files.list"] * 8
    assert (server.ran[1:], server.sessions) == (["files.list"] * 8, {"1"})
