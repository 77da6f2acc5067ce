"""An MCP server's tools as a source for the scheduler."""

import asyncio
import json
import os
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json

from scaffolding.errors import ConfigError, WorkerError, WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.tools.source import CONCURRENCY, MAX_OUTPUT, TIMEOUT, Attempt, ToolSource
from scaffolding.types.base import check_seconds, check_type
from scaffolding.types.prompt import ToolSpec
from scaffolding.workers.mcp.session import Connection, describe
from scaffolding.workers.mcp.transports import Address, Endpoint, Program

with needs_extra("mcp", "McpTools"):
    from mcp import ConnectionClosedError, SessionNotFoundError, types


class McpTools(ToolSource):
    """The tools of an MCP server: a command to run over stdio, as a list, or a URL for streamable HTTP.

    It starts on first use, serves all runs and ends with the scaffold. A server that died is started again by the next
    call. `only` and `repeatable` list tools by the server's names, and the model sees each name after `prefix`. The
    other options are those of `Tool`, with `concurrency` for the whole server.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        prefix: str = "",
        repeatable: Collection[str] = (),
        timeout: float = TIMEOUT,
        start_timeout: float = 60.0,
        max_output: int = MAX_OUTPUT,
        concurrency: int = CONCURRENCY,
    ) -> None:
        super().__init__(timeout, max_output, concurrency)
        check_seconds("start_timeout", start_timeout)
        check_type("prefix", prefix, str)
        self._endpoint = _endpoint(server, _strings("env", env), cwd, _strings("headers", headers))
        self._only = None if only is None else _names("only", only)
        self._prefix, self._repeatable, self._start_timeout = prefix, _names("repeatable", repeatable), start_timeout
        self._connections: list[Connection] = []  # the last is in use, and any others are ending

    @property
    def name(self) -> str:
        return self._endpoint.name

    async def __aenter__(self) -> "McpTools":
        if self._connections and self._connections[-1].task.get_loop() is not asyncio.get_running_loop():
            raise ConfigError(f"{self!r} is in use on another event loop: close that scaffold, or make a second one.")
        return await super().__aenter__()

    async def start(self) -> None:
        connection = self._connection()
        await connection.client()
        offered = [tool.name for tool in connection.tools]
        if unknown := (self._repeatable | (self._only or set())) - set(offered):
            raise ConfigError(f"{self!r} has no tool named {min(unknown)!r}. It has: {offered!r:.1000}")
        self.specs = tuple(
            ToolSpec(name=self._prefix + tool.name, description=tool.description or "", parameters=tool.input_schema)
            for tool in connection.tools
            if self._only is None or tool.name in self._only
        )

    async def close(self) -> None:
        for connection in self._connections:
            connection.end()
        if self._connections:
            await asyncio.wait([connection.task for connection in self._connections])
        self._connections = [each for each in self._connections if not each.task.done()]

    def may_repeat(self, name: str) -> bool:
        return name.removeprefix(self._prefix) in self._repeatable  # the server's own hints are not ours to trust

    def prepare(self, name: str, arguments: str) -> Attempt:
        try:
            values = from_json(arguments.strip().encode() or b"{}", allow_inf_nan=False)
        except ValueError as error:
            raise WorkerError(f"Wrong arguments for {name}. Invalid JSON: {error}") from None
        if not isinstance(values, dict):
            raise WorkerError(f"Wrong arguments for {name}. Input should be an object")
        return partial(self._call, name, values)

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        connection, hidden = self._connection(), self._endpoint.hidden
        client = await connection.client()
        try:
            result = await client.call_tool(name.removeprefix(self._prefix), arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            # Over HTTP each call has its own connection, and the others may be well.
            if isinstance(self._endpoint, Program) or isinstance(error, SessionNotFoundError):
                connection.end()
            fault: WorkerError = WorkerUnavailable(f"The connection to the server of {name} was lost.")
        except Exception as error:
            fault = WorkerError(f"{name} failed with {hidden(describe(error))}")
        else:
            if not result.is_error:
                return hidden(_text(result))
            fault = WorkerError(hidden(_text(result)) or f"{name} failed.")
        raise fault  # out here it has no context: the SDK's errors hold the request, headers and all

    def _connection(self) -> Connection:
        if not self._connections or self._connections[-1].over:
            ending = [each for each in self._connections if not each.task.done()]
            self._connections = [*ending, Connection(self._endpoint, self._start_timeout)]
        return self._connections[-1]


def _text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    if isinstance(block, types.ResourceLink):
        return f"[A link to {block.uri}]"
    return f"[Content of type {block.type} is left out: only text can be shown.]"


# These checks never quote a value, which may be a secret.


def _endpoint(
    server: object, env: dict[str, str], cwd: str | os.PathLike[str] | None, headers: dict[str, str]
) -> Endpoint:
    if isinstance(server, str):
        address = Address(server, headers)
        if env or cwd:
            raise ConfigError("env and cwd are for a server that is a command. A URL takes headers.")
        return address
    if not (isinstance(server, list | tuple) and server and all(isinstance(s, str | os.PathLike) for s in server)):
        raise ConfigError('An MCP server is an http(s) URL, or a command as a list: ["python", "server.py"].')
    if headers:
        raise ConfigError("headers are for a server that is a URL. A command takes env.")
    return Program([os.fspath(part) for part in server], env, cwd)


def _strings(option: str, given: Mapping[str, str] | None) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(part, str) for pair in given.items() for part in pair):
        raise ConfigError(f"{option} must map strings to strings. Is a value None, from a variable that is not set?")
    return dict(given)


def _names(option: str, given: Collection[str]) -> set[str]:
    if isinstance(given, str) or not isinstance(given, Collection) or not all(isinstance(n, str) for n in given):
        raise ConfigError(f"{option} must be a list of the server's tool names, got {given!r:.60}")
    return set(given)
