"""`Tool`, which wraps a Python function for a model to call, and the conversion of users' `tools=[...]` lists."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from pydantic_core import to_json

from scaffolding.concurrency import ThreadLimiter
from scaffolding.errors import ConfigError, WorkerError, WorkerUnavailable
from scaffolding.tools.names import LEGAL_NAME
from scaffolding.tools.signature import ToolSignature
from scaffolding.tools.source import CONCURRENCY, MAX_OUTPUT, TIMEOUT, PreparedCall, ToolSource
from scaffolding.types.base import check_type
from scaffolding.types.prompt import ToolSpec

ToolLike: TypeAlias = ToolSource | Callable[..., Any]


class Tool(ToolSource):
    """A typed function, sync or async, as a tool. A bare function in a list of tools gets these defaults.

    `timeout` is in seconds and `max_output` in characters. `concurrency` limits its simultaneous calls over all runs. A
    call is retried only if the tool is `repeatable` and raised `ConnectionError`, `TimeoutError` or
    `WorkerUnavailable`.
    """

    needs_start = False

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float = TIMEOUT,
        max_output: int = MAX_OUTPUT,
        concurrency: int = CONCURRENCY,
        repeatable: bool = False,
    ) -> None:
        super().__init__(timeout, max_output, concurrency)
        if not callable(function):
            raise ConfigError(f"A tool is a function, a Tool or an McpTools, got a {type(function).__name__}.")
        check_type("repeatable", repeatable, bool)
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__) if name is None else name
        if not (isinstance(name, str) and LEGAL_NAME.fullmatch(name)):
            raise ConfigError(f"A tool's name is 1 to 64 letters, digits, _ or -, got {name!r:.80}: use Tool(name=).")
        self._function, self._repeatable, self._signature = function, repeatable, ToolSignature(name, function)
        self._is_async = inspect.iscoroutinefunction(inner) or inspect.iscoroutinefunction(type(inner).__call__)
        # A call that times out frees its scheduler slot while its thread runs on, so threads have their own limit.
        self._threads = ThreadLimiter(concurrency)
        description = inspect.getdoc(inner) or "" if description is None else description
        self.specs = (ToolSpec(name=name, description=description, parameters=self._signature.schema),)

    @property
    def name(self) -> str:
        return self.specs[0].name

    def may_repeat(self, name: str) -> bool:
        return self._repeatable

    def prepare(self, name: str, arguments: str) -> PreparedCall:
        return partial(self._run, self._signature.bind(self._function, arguments))

    async def _run(self, call: Callable[[], Any]) -> str:
        try:
            value = call() if self._is_async else await self._threads.run(call)
            if inspect.isawaitable(value):
                value = await value
            return value if isinstance(value, str) else to_json(value, fallback=str).decode()
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Our own task was not cancelled, so the function awaited something that was. That is the tool's failure.
            raise WorkerError(f"{self.name} was cancelled.") from None
        # SystemExit is caught so that a library that exits on bad input cannot stop the event loop.
        except (Exception, SystemExit) as error:
            message = f"{self.name} raised {type(error).__name__}: {error}"
            if isinstance(error, ConnectionError | TimeoutError | WorkerUnavailable):
                raise WorkerUnavailable(message, retry_after=getattr(error, "retry_after", None)) from error
            raise WorkerError(message) from error


def as_sources(tools: Sequence[ToolLike]) -> tuple[ToolSource, ...]:
    """Wrap each bare function of a user's list in a `Tool`."""
    if not isinstance(tools, list | tuple):
        raise ConfigError(f"tools must be a list, such as tools=[calculator], got a {type(tools).__name__}.")
    return tuple(tool if isinstance(tool, ToolSource) else _as_tool(tool) for tool in tools)


def sources_by_tool_name(sources: Iterable[ToolSource]) -> dict[str, ToolSource]:
    """Map each tool's name to the source that offers it. Raises `ConfigError` for a duplicate name."""
    owners: dict[str, ToolSource] = {}
    for source in sources:
        for spec in source.specs:
            if spec.name in owners:
                raise ConfigError(
                    f"Two tools are named {spec.name!r}, from {owners[spec.name]!r} and {source!r}: "
                    "rename one with Tool(name=...) or McpTools(prefix=...)."
                )
            owners[spec.name] = source
    return owners


def _as_tool(function: Callable[..., Any]) -> Tool:
    try:
        hash(function)
    except TypeError:
        return Tool(function)
    return _shared_tool(function)


# Every list that names the same function gets the same `Tool`, and so shares its schema and concurrency limit.
_shared_tool = lru_cache(maxsize=256)(Tool)
