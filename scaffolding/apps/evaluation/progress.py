"""Shows a method's progress and running accuracy on stderr."""

import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager

from rich.console import RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from scaffolding.apps.evaluation.outcome import Outcome
from scaffolding.apps.terminal import console_for, counted, printable, say
from scaffolding.apps.waiting import watching
from scaffolding.scaffold import Scaffold

_LOG_SECONDS = 30.0  # When stderr is not a terminal, a line is printed at most this often.


@asynccontextmanager
async def progress(
    scaffold: Scaffold, name: str, total: int, finished: Sequence[Outcome]
) -> AsyncIterator[Callable[[Outcome], None]]:
    """Yield a function to call with each new outcome. It updates a bar on a terminal, and prints lines elsewhere."""
    counts = Counter(map(_grade_label, finished))
    cut_off = sum(outcome.cut_off or 0 for outcome in finished)
    lost = sum(outcome.lost for outcome in finished)
    wait = ""
    uncounted = any(outcome.cut_off is None for outcome in finished)

    def state() -> str:
        cut = f", {'at least ' * uncounted}{counted(cut_off, 'sample')} cut off" if cut_off else ""
        return _described(counts, total) + cut + (f", {counted(lost, 'sample')} lost" if lost else "")

    if counts:
        say(f"{name}: resuming after {state()}")
    console = console_for(sys.stderr)

    class Bar(Progress):
        def get_renderables(self) -> Iterable[RenderableType]:
            yield from super().get_renderables()
            if wait:
                yield Text(wait)

    bar = Bar(
        TextColumn("{task.description}", markup=False, table_column=Column(max_width=30, no_wrap=True)),
        BarColumn(),
        TextColumn("{task.fields[state]}", markup=False),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not (sys.stderr.isatty() and console.is_interactive),
    )
    task = bar.add_task(printable(name), total=total, completed=counts.total(), state=state())
    logged = time.monotonic()

    def advance(outcome: Outcome) -> None:
        nonlocal logged, cut_off, lost
        lost += 0 if outcome.failed else outcome.lost
        cut_off += 0 if outcome.failed else outcome.cut_off or 0
        counts[_grade_label(outcome)] += 1
        if not bar.disable:
            bar.update(task, advance=1, state=state())
        elif time.monotonic() - logged >= _LOG_SECONDS and counts.total() < total:
            logged = time.monotonic()
            say(f"{name}: {state()}")

    def show(text: str) -> None:
        nonlocal wait
        wait = text

    if bar.disable:
        async with watching(scaffold, None):
            yield advance
    else:
        with bar:
            console.show_cursor()  # Rich hides the cursor, and an abrupt exit would leave it hidden.
            async with watching(scaffold, show):
                yield advance
    say(f"{name}: {state()}")


def _grade_label(outcome: Outcome) -> str:
    return "failed" if outcome.failed else {True: "right", False: "wrong", None: "ungraded"}[outcome.correct]


def _described(counts: Counter[str], total: int) -> str:
    parts = [f"{counts.total():,}/{total:,}"]
    if graded := counts["right"] + counts["wrong"]:
        parts.append(f"accuracy {counts['right'] / graded:.1%}")
    if counts["failed"]:
        parts.append(f"{counts['failed']:,} failed")
    return ", ".join(parts)
