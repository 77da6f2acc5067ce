"""A handle on a run that is under way."""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any

from scaffolding.concurrency import cancel_once
from scaffolding.errors import ConfigError
from scaffolding.runtime.result import Result, result_of
from scaffolding.runtime.run import Run
from scaffolding.tracing.trace import Trace, Usage


class RunHandle:
    """What `Scaffold.start` returns. Await it for the `Result`; cancelling that wait cancels the run.

    `usage` and `trace` can be read at any time and from any thread, also after the run has failed or been cancelled.
    """

    def __init__(self, run: Run, task: asyncio.Task[Result], block_on: Callable[[Coroutine[Any, Any, Any]], Any]):
        self._run = run
        self._task = task
        self._block_on = block_on

    @property
    def seed(self) -> int:
        return self._run.seed

    @property
    def usage(self) -> Usage:
        """What the run has used so far. Tokens count when a worker reports them, which may be at a sample's end."""
        return self._run.usage

    @property
    def trace(self) -> Trace:
        """The calls so far. Spans whose status is "running" go on changing."""
        return self._run.trace

    def failure(self, cause: Exception) -> Result:
        """What a run that failed or was cancelled has left, in the form in which `map` reports a failed run."""
        return result_of(self._run, cause)

    def done(self) -> bool:
        return self._task.done()

    def cancel(self) -> None:
        """Ask the run to stop, from any thread. Waiting for it then raises `asyncio.CancelledError`."""
        with suppress(RuntimeError):  # The event loop has closed, so the run is over.
            self._task.get_loop().call_soon_threadsafe(cancel_once, self._task)

    def result_sync(self) -> Result:
        """Block until a run from `Scaffold.start_sync` ends. Ctrl-C cancels it."""
        if not self._task.done():
            try:
                self._block_on(asyncio.wait([self._task]))
            except KeyboardInterrupt:
                self.cancel()
                raise
        return self._task.result()

    def __await__(self) -> Generator[Any, None, Result]:
        if not self._task.done() and self._task.get_loop() is not asyncio.get_running_loop():
            raise ConfigError("This run is on another event loop: after start_sync, wait with result_sync().")
        return self._task.__await__()
