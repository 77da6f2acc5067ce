"""The two context managers around every call on a `Context`. They are classes because `contextmanager` is slower."""

import asyncio
from typing import Any

from scaffolding.runtime.run import Run
from scaffolding.tracing.span import Span, SpanKind


class Callers:
    """The asyncio tasks that are inside a call on one context. They are cancelled when its controller returns."""

    __slots__ = ("closed", "tasks")

    def __init__(self) -> None:
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.closed = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        if self.closed or task is None:  # The controller returned before this call's task first ran.
            raise asyncio.CancelledError
        self.tasks[task] = None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The garbage collector raises `GeneratorExit` when the event loop is gone, and then there is no current task.
        if kind is not GeneratorExit and (task := asyncio.current_task()):
            self.tasks.pop(task, None)


class Traced:
    """Opens a span, and closes it with the outcome of the block."""

    __slots__ = ("_run", "_span")

    def __init__(self, run: Run, parent: int | None, kind: SpanKind, name: str, path: tuple[int, ...]) -> None:
        self._run, self._span = run, run.open_span(parent, kind, name, path)

    def __enter__(self) -> Span:
        return self._span

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._run.close_span(self._span, error)
