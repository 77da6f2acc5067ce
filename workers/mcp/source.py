"""`McpTools`: an MCP server as a source of tools."""

import asyncio
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json

from scaffolding.errors import ConfigError, WorkerError, WorkerUnavailable
from scaffolding.extras import needs_extra
from scaffolding.tools.names import legal_names
from scaffolding.tools.source import CONCURRENCY, MAX_OUTPUT, TIMEOUT, PreparedCall, ToolSource
from scaffolding.types.base import check_seconds, check_type
from scaffolding.types.prompt import TOOL_NAME, ToolSpec
from scaffolding.workers.mcp.session import McpSession, StaleSession, describe_error
from scaffolding.workers.mcp.transports import HttpTransport, StdioTransport, Transport

with needs_extra("mcp", "McpTools"):
    from mcp import ConnectionClosedError, types


class McpTools(ToolSource):
    """The tools of an MCP server. `server` is a command to run over stdio, as a list, or a URL for streamable HTTP.

    The server starts on first use, serves all runs, and stops when the scaffold closes. If it dies, the next call
    starts it again. `only` selects tools and `repeatable` marks those that are safe to retry, both by the server's
    names. The model sees each name with `prefix` before it. The other options are those of `Tool`, except that
    `concurrency` applies to the whole server.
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
        self._transport = _make_transport(
            server, _checked_strings("env", env), cwd, _checked_strings("headers", headers)
        )
        self._only = None if only is None else _checked_names("only", only)
        self._prefix, self._repeatable, self._start_timeout = (
            prefix,
            _checked_names("repeatable", repeatable),
            start_timeout,
        )
        self._sessions: list[McpSession] = []  # The last is in use, and any others are still closing.
        self._server_names: dict[str, str] = {}  # keyed by the names in `specs`

    @property
    def name(self) -> str:
        return self._transport.name

    async def __aenter__(self) -> "McpTools":
        if self._sessions and self._sessions[-1].task.get_loop() is not asyncio.get_running_loop():
            raise ConfigError(f"{self!r} is in use on another event loop: close that scaffold, or make a second one.")
        return await super().__aenter__()

    async def start(self) -> None:
        session = self._current_session()
        await session.client()
        offered = [tool.name for tool in session.tools]
        if unknown := (self._repeatable | (self._only or set())) - set(offered):
            raise ConfigError(f"{self!r} has no tool named {min(unknown)!r}. It has: {offered!r:.1000}")
        tools = {self._prefix + t.name: t for t in session.tools if self._only is None or t.name in self._only}
        renamed = {old: new for old, new in legal_names(tools).items() if not re.fullmatch(TOOL_NAME, old)}
        self._server_names = {renamed.get(name, name): tool.name for name, tool in tools.items()}
        self.specs = tuple(self._spec(renamed.get(name, name), tool) for name, tool in tools.items())

    async def close(self) -> None:
        for session in self._sessions:
            session.close()
        if self._sessions:
            await asyncio.wait([session.task for session in self._sessions])
        self._sessions = [each for each in self._sessions if not each.task.done()]

    def may_repeat(self, name: str) -> bool:
        # Only the user decides this. The server's idempotency hints are not trusted.
        return self._server_names[name] in self._repeatable

    def prepare(self, name: str, arguments: str) -> PreparedCall:
        try:
            values = from_json(arguments.strip().encode() or b"{}", allow_inf_nan=False)
        except ValueError as error:
            raise WorkerError(f"Wrong arguments for {name}. Invalid JSON: {error}") from None
        if not isinstance(values, dict):
            raise WorkerError(f"Wrong arguments for {name}. Input should be an object")
        return partial(self._call, name, values)

    def _spec(self, name: str, tool: types.Tool) -> ToolSpec:
        try:
            return ToolSpec(name, tool.description or "", tool.input_schema)
        except ConfigError as error:
            raise ConfigError(f"Leave the tool {tool.name!r:.80} of {self!r} out with only=. {error}") from None

    async def _call(self, name: str, arguments: dict[str, Any], *, resend: bool = True) -> str:
        session, redact = self._current_session(), self._transport.redact
        client = await session.client()
        fault: WorkerError | None = None
        try:
            result = await session.call_tool(client, self._server_names[name], arguments)
        except StaleSession:
            fault = None if resend else WorkerUnavailable(f"The server of {name} keeps forgetting its sessions.")
        except ConnectionClosedError:
            # Over HTTP each call has its own connection, so losing one does not end the session.
            if isinstance(self._transport, StdioTransport):
                session.close()
            fault = WorkerUnavailable(f"The connection to the server of {name} was lost.")
        except Exception as error:
            fault = WorkerError(f"{name} failed with {redact(describe_error(error))}")
        else:
            if not result.is_error:
                return redact(_text(result))
            fault = WorkerError(redact(_text(result)) or f"{name} failed.")
        if fault is None:
            return await self._call(name, arguments, resend=False)
        # Raising outside `except` leaves the SDK's error, which holds the request's headers, out of the chain.
        raise fault

    def _current_session(self) -> McpSession:
        if not self._sessions or self._sessions[-1].ended:
            ending = [each for each in self._sessions if not each.task.done()]
            self._sessions = [*ending, McpSession(self._transport, self._start_timeout)]
        return self._sessions[-1]


def _text(result: types.CallToolResult) -> str:
    """The result's blocks, and then its structured content unless they already hold it."""
    texts, data = list(map(_block_text, result.content)), result.structured_content
    if data is None or _repeats(texts, data):
        return "\n".join(texts)
    return "\n".join([*filter(str.strip, texts), json.dumps(data, ensure_ascii=False)])


def _repeats(texts: list[str], data: object) -> bool:
    values = list(map(_parsed, texts))
    if isinstance(data, dict) and data.keys() == {"result"} and texts:
        # The SDK's servers wrap any value but an object in this way, and write a list as one block for each item.
        return data in values or data["result"] in (*texts, *values, texts, values)
    return data in values


def _parsed(text: str) -> object:
    try:
        return from_json(text)
    except (ValueError, TypeError):  # The second is for half of a surrogate pair.
        return text


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    if isinstance(block, types.ResourceLink):
        return f"[A link to {block.uri}]"
    return f"[Content of type {block.type} is left out: only text can be shown.]"


# The errors of these checks never quote a value, because it may be a secret.


def _make_transport(
    server: object, env: dict[str, str], cwd: str | os.PathLike[str] | None, headers: dict[str, str]
) -> Transport:
    if isinstance(server, str):
        transport = HttpTransport(server, headers)
        if env or cwd:
            raise ConfigError("env and cwd are for a server that is a command. A URL takes headers.")
        return transport
    if not (isinstance(server, list | tuple) and server and all(isinstance(s, str | os.PathLike) for s in server)):
        raise ConfigError('An MCP server is an http(s) URL, or a command as a list: ["python", "server.py"].')
    if headers:
        raise ConfigError("headers are for a server that is a URL. A command takes env.")
    return StdioTransport([os.fspath(part) for part in server], env, cwd)


def _checked_strings(option: str, given: Mapping[str, str] | None) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(part, str) for pair in given.items() for part in pair):
        raise ConfigError(f"{option} must map strings to strings. Is a value None, from a variable that is not set?")
    return dict(given)


def _checked_names(option: str, given: Collection[str]) -> set[str]:
    if isinstance(given, str) or not isinstance(given, Collection) or not all(isinstance(n, str) for n in given):
        raise ConfigError(f"{option} must be a list of the server's tool names, got {given!r:.60}")
    return set(given)
