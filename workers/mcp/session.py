"""One session with a server. The SDK's client must be entered and left by one task, so it has a task of its own."""

import asyncio
from typing import Any

from scaffolding.errors import WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.workers.mcp.transports import Endpoint

with needs_extra("mcp", "McpTools"):
    import anyio
    from mcp import Client, types


class Connection:
    def __init__(self, endpoint: Endpoint, start_timeout: float) -> None:
        self.tools: list[types.Tool] = []
        self._endpoint = endpoint
        self._fault = f"it did not answer within start_timeout={start_timeout:g} seconds"
        self._ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        # The SDK shields its clean-up from this kind of cancellation, and not from a task's.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self.task = asyncio.create_task(self._hold())

    @property
    def over(self) -> bool:
        return self.task.done() or (self._ready.done() and self._scope.cancel_called)

    def end(self) -> None:
        self._scope.cancel()

    async def client(self) -> Client:
        ends: list[asyncio.Future[Any]] = [self._ready, self.task]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            endpoint = self._endpoint
            raise WorkerUnavailable(f"The MCP server {endpoint.name} did not start: {self._fault}.{endpoint.clue}")
        return self._ready.result()

    async def _hold(self) -> None:
        try:
            with self._scope:
                async with Client(self._endpoint.transport(), cache=None) as client:
                    page = await client.list_tools()
                    self.tools += page.tools
                    while page.next_cursor:
                        page = await client.list_tools(cursor=page.next_cursor)
                        self.tools += page.tools
                    self._scope.deadline = float("inf")
                    self._ready.set_result(client)
                    await anyio.sleep_forever()
        except Exception as error:
            self._fault = self._endpoint.hidden(describe(error)).rstrip(".")


def describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
