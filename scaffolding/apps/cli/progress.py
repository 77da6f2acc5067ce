"""A live line on stderr with the samples, tokens and seconds that a run has used so far."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from scaffolding.apps.terminal import console_for, counted
from scaffolding.runtime.handle import RunHandle
from scaffolding.tracing.trace import Usage


@contextmanager
def show_progress(handle: RunHandle) -> Iterator[None]:
    """Show the run's usage until the block ends, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    console = console_for(sys.stderr)
    spinner = Spinner("line" if console.options.ascii_only else "dots")

    def frame() -> Spinner:  # Rich calls this on its own thread, from which a handle may be read.
        spinner.update(text=Text(_describe(handle.usage)))
        return spinner

    with Live(console=console, get_renderable=frame, refresh_per_second=8, transient=True):
        console.show_cursor()  # Rich hides the cursor, and an abrupt exit would leave it hidden.
        yield


def _describe(usage: Usage) -> str:
    counts = {"sample": usage.samples, "token": usage.completion_tokens, "score": usage.scores}
    return ", ".join([*(counted(count, noun) for noun, count in counts.items() if count), f"{usage.seconds:.1f} s"])
