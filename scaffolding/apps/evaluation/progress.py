"""Shows a method's progress and running accuracy on stderr."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column

from scaffolding.apps.evaluation.outcome import Outcome
from scaffolding.apps.terminal import console_for, counted, printable, say

_LOG_SECONDS = 30.0  # When stderr is not a terminal, a line is printed at most this often.


@contextmanager
def progress(name: str, total: int, finished: Sequence[Outcome]) -> Iterator[Callable[[Outcome], None]]:
    """Yield a function to call with each new outcome. It updates a bar on a terminal, and prints lines elsewhere."""
    counts = Counter(map(_grade_label, finished))
    cut_off = sum(outcome.cut_off or 0 for outcome in finished)
    uncounted = any(outcome.cut_off is None for outcome in finished)

    def state() -> str:
        cut = f", {'at least ' * uncounted}{counted(cut_off, 'sample')} cut off" if cut_off else ""
        return _described(counts, total) + cut

    if counts:
        say(f"{name}: resuming after {state()}")
    console = console_for(sys.stderr)
    bar = Progress(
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
        nonlocal logged, cut_off
        cut_off += 0 if outcome.failed else outcome.cut_off or 0
        counts[_grade_label(outcome)] += 1
        if not bar.disable:
            bar.update(task, advance=1, state=state())
        elif time.monotonic() - logged >= _LOG_SECONDS and counts.total() < total:
            logged = time.monotonic()
            say(f"{name}: {state()}")

    if bar.disable:
        yield advance
    else:
        with bar:
            console.show_cursor()  # Rich hides the cursor, and an abrupt exit would leave it hidden.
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
