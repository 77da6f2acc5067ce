"""A live line on stderr with the samples, tokens and seconds that a run has used so far."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from scaffolding.apps.terminal import console_for, counted
from scaffolding.apps.waiting import watching
from scaffolding.runtime.handle import RunHandle
from scaffolding.scaffold import Scaffold
from scaffolding.tracing.trace import Usage


@asynccontextmanager
async def show_progress(scaffold: Scaffold, handle: RunHandle) -> AsyncIterator[None]:
    """Show the run's usage until the block ends, if stderr is a terminal, and anywhere what it is waiting for."""
    if not sys.stderr.isatty():
        async with watching(scaffold, None):
            yield
        return
    wait = ""
    console = console_for(sys.stderr)
    spinner = Spinner("line" if console.options.ascii_only else "dots")

    def frame() -> Spinner:  # Rich calls this on its own thread, from which a handle may be read.
        spinner.update(text=Text(f"{_describe(handle.usage)}\n{wait}".rstrip()))
        return spinner

    def show(text: str) -> None:
        nonlocal wait
        wait = text

    with Live(console=console, get_renderable=frame, refresh_per_second=8, transient=True):
        console.show_cursor()  # Rich hides the cursor, and an abrupt exit would leave it hidden.
        async with watching(scaffold, show):
            yield


def _describe(usage: Usage) -> str:
    counts = {"sample": usage.samples, "token": usage.completion_tokens, "score": usage.scores}
    bound = {"token": "at least " * usage.lower_bound}
    parts = [bound.get(noun, "") + counted(count, noun) for noun, count in counts.items() if count]
    return ", ".join([*parts, f"{usage.seconds:.1f} s"])
