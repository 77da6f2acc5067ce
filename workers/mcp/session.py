"""One session with an MCP server."""

import asyncio
from contextlib import suppress
from typing import Any

from scaffolding.errors import WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.workers.mcp.listing import repair_listing
from scaffolding.workers.mcp.transports import REFUSALS, Transport

with needs_extra("mcp", "McpTools"):
    import anyio
    from mcp import Client, MCPError, SessionNotFoundError, types


class StaleSession(Exception):
    """The server has forgotten the session, so it did not run the call."""


class McpSession:
    """Connects, lists the server's tools, and stays connected until `close`.

    The SDK's client must be entered and exited by the same task, so the session runs in a task of its own.
    """

    def __init__(self, transport: Transport, start_timeout: float) -> None:
        self.tools: list[types.Tool] = []
        self._transport = transport
        self._stale = False
        self._calls = 0  # in flight
        self._failure = f"it did not answer within start_timeout={start_timeout:g} seconds"
        self._ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        # The SDK shields its clean-up from an anyio cancel scope, but not from `Task.cancel`.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self.task = asyncio.create_task(self._run())

    @property
    def ended(self) -> bool:
        return self._stale or self.task.done() or (self._ready.done() and self._scope.cancel_called)

    def close(self) -> None:
        """Begin to disconnect. `task` is done once the server's process or connection is gone."""
        self._scope.cancel()

    async def client(self) -> Client:
        """Wait until the server has started, and return the SDK's client."""
        ends: list[asyncio.Future[Any]] = [self._ready, self.task]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not self._ready.done():
            transport = self._transport
            raise WorkerUnavailable(
                f"The MCP server {transport.name} did not start: {self._failure}.{transport.failure_hint}"
            )
        return self._ready.result()

    async def call_tool(self, client: Client, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """A stale session closes only after its last call, so that each one learns that it may be sent again."""
        refusals: list[int] = []
        REFUSALS.set(refusals)
        self._calls += 1
        try:
            return await client.call_tool(name, arguments)
        except MCPError as error:
            if isinstance(error, SessionNotFoundError) or (refusals and await self._is_forgotten(client)):
                self._stale = True
                raise StaleSession from None
            raise
        finally:
            self._calls -= 1
            if self._stale and not self._calls:
                self.close()

    async def _is_forgotten(self, client: Client) -> bool:
        """Many servers answer a stale session with 400, as they do a bad call. A harmless request tells them apart."""
        with suppress(MCPError):
            await client.list_tools()
            return False
        return True

    async def _run(self) -> None:
        try:
            with self._scope:
                async with Client(self._transport.connect(), cache=None, middleware=[repair_listing]) as client:
                    page = await client.list_tools()
                    self.tools += page.tools
                    while page.next_cursor:
                        page = await client.list_tools(cursor=page.next_cursor)
                        self.tools += page.tools
                    self._scope.deadline = float("inf")
                    self._ready.set_result(client)
                    await anyio.sleep_forever()
        except Exception as error:
            self._failure = self._transport.redact(describe_error(error)).rstrip(".")


def describe_error(error: BaseException) -> str:
    """The type and message of an error, unwrapped from the exception groups of the SDK's task groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
