"""`--trace`: a run's trace in a file, however the run ends."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from scaffolding.apps.terminal import say
from scaffolding.errors import ConfigError, ScaffoldingError
from scaffolding.runtime.context import Context, Controller
from scaffolding.tracing.files import checked_path
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


class TraceFile:
    """Refuses a bad path at once. A later failure to write waits in `fault`, so that the answer is not lost with it."""

    def __init__(self, path: str | None) -> None:
        if path is not None:
            checked_path(path)
        self._path = path
        self.fault: ScaffoldingError | None = None

    @contextmanager
    def following(self, controller: Controller) -> Iterator[Controller]:
        """A controller to run in place of `controller`. Its trace is written when the block ends."""
        if self._path is None:
            yield controller
            return
        contexts: list[Context] = []

        def follower(ctx: Context, prompt: Prompt | Candidate) -> Awaitable[Candidate]:
            contexts.append(ctx)  # a run that raises has no result to take the trace from
            return controller(ctx, prompt)  # `ctx.run` would add a level to the call tree, and so change every seed

        function = getattr(controller, "func", controller)
        follower.__name__ = getattr(function, "__name__", type(function).__name__)
        try:
            yield follower
        except BaseException:
            if contexts:
                self._write(contexts[0], self._path)
                say(str(self.fault or f"The trace so far is in {self._path}."))
            raise
        self._write(contexts[0], self._path)

    def _write(self, context: Context, path: str) -> None:
        try:
            context._run.trace.save(path)
        except ConfigError as error:
            self.fault = ScaffoldingError(str(error))
        except OSError as error:
            self.fault = ScaffoldingError(f"Cannot write the trace to {path}: {error.strerror}.")
