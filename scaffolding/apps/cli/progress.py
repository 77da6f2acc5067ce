"""A line on stderr that shows what a run has used so far."""

import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from scaffolding.apps.terminal import console_for, counted
from scaffolding.runtime.context import Context, Controller
from scaffolding.tracing.trace import Usage
from scaffolding.types.candidate import Candidate
from scaffolding.types.prompt import Prompt


@contextmanager
def watched(controller: Controller) -> Iterator[Controller]:
    """A controller to run in place of `controller`. On a terminal, its progress shows until the block ends."""
    if not sys.stderr.isatty():
        yield controller
        return
    context: Context | None = None
    console = console_for(sys.stderr)
    spinner = Spinner("line" if console.options.ascii_only else "dots")

    def watcher(ctx: Context, prompt: Prompt | Candidate) -> Awaitable[Candidate]:
        nonlocal context
        context = ctx
        return controller(ctx, prompt)  # `ctx.run` would add a level to the call tree, and so change every seed

    def frame() -> Spinner:  # on rich's thread, which only reads counters
        spinner.update(text=Text(_describe(context.usage if context else Usage())))
        return spinner

    watcher.__name__ = getattr(controller, "__name__", type(controller).__name__)  # for errors and the trace
    with Live(console=console, get_renderable=frame, refresh_per_second=8, transient=True):
        console.show_cursor()  # rich hides it, and an abrupt exit would leave it hidden
        yield watcher


def _describe(usage: Usage) -> str:
    counts = {"sample": usage.samples, "token": usage.completion_tokens, "score": usage.scores}
    return ", ".join([*(counted(count, noun) for noun, count in counts.items() if count), f"{usage.seconds:.1f} s"])
