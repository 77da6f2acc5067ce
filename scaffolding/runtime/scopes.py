"""The two blocks that every call on a context runs in. As classes, they cost less than `contextmanager`s."""

import asyncio
from typing import Any

from scaffolding.runtime.run import Run
from scaffolding.tracing.span import Span, SpanKind


class Callers:
    """The tasks that are inside a call on one context, so that no work outlives its controller."""

    __slots__ = ("closed", "tasks")

    def __init__(self) -> None:
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.closed = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        if self.closed or task is None:  # the call was handed to a task that the controller never waited for
            raise asyncio.CancelledError
        self.tasks[task] = None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit and (task := asyncio.current_task()):  # that comes when the loop is gone
            self.tasks.pop(task, None)


class Traced:
    """A span that ends with its block, in the way that the block ended."""

    __slots__ = ("_run", "_span")

    def __init__(self, run: Run, parent: int | None, kind: SpanKind, name: str, path: tuple[int, ...]) -> None:
        self._run, self._span = run, run.open_span(parent, kind, name, path)

    def __enter__(self) -> Span:
        return self._span

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run.close_span(self._span, error)
