"""`--trace`: saves a run's trace to a file, even if the run fails or is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager

from scaffolding.apps.terminal import say
from scaffolding.errors import ConfigError, ScaffoldingError
from scaffolding.runtime.handle import RunHandle
from scaffolding.tracing.files import writable_trace_path
from scaffolding.tracing.trace import Trace


class TraceFile:
    """Refuses a bad path at once. A later failure to write is kept in `error`, so that the answer is still printed."""

    def __init__(self, path: str | None) -> None:
        if path is not None:
            writable_trace_path(path)
        self._path = path
        self.error: ScaffoldingError | None = None

    @contextmanager
    def saving(self, handle: RunHandle) -> Iterator[None]:
        """Save the run's trace when the block ends."""
        if self._path is None:
            yield
            return
        try:
            yield
        except BaseException:
            if handle.trace.spans:
                self._save(handle.trace, self._path)
                say(str(self.error or f"The trace so far is in {self._path}."))
            raise
        self._save(handle.trace, self._path)

    def _save(self, trace: Trace, path: str) -> None:
        try:
            trace.save(path)
        except ConfigError as error:
            self.error = ScaffoldingError(str(error))
        except OSError as error:
            self.error = ScaffoldingError(f"Cannot write the trace to {path}: {error.strerror}.")
