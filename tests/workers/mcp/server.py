"""A server made with the SDK. It logs events to the file that it is given, and with `http` prints its port."""

import asyncio
import os
import socket
import subprocess
import sys
import time

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("tests", log_level="CRITICAL")


def log(event, pid=None):
    with open(sys.argv[1], "a") as file:
        print(event, pid or os.getpid(), file=file)


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def picture() -> list:
    return ["A dot", Image(data=b"dot", format="png")]


@server.tool()
def leak(ctx: Context, fail: bool) -> str:
    text = f"I hold {os.environ.get('API_KEY') or ctx.request_context.request.headers['authorization'].split()[1]}"
    if fail:
        raise ToolError(text)
    return text


@server.tool()
async def hang() -> str:
    log("hanging")
    try:
        await asyncio.Event().wait()
    finally:
        log("cancelled")


@server.tool()
async def freeze() -> str:
    log("frozen")
    time.sleep(600)  # noqa: ASYNC251


@server.tool()
def spawn() -> str:
    """One child stays in our process group, and one leaves it. Neither heeds SIGTERM."""
    for detached in (False, True):
        log("child", subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"], start_new_session=detached).pid)
    return "spawned"


@server.tool()
def die() -> str:
    os._exit(1)


def guarded(app):
    async def check(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer right-token") in scope["headers"]
        await (app if allowed else Response(status_code=401))(scope, receive, send)

    return check


if __name__ == "__main__":
    log("started")
    if sys.argv[2:] == ["http"]:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(guarded(server.streamable_http_app()), log_level="critical")).run([listener])
    else:
        server.run()
