"""What a command may do only because it owns the process: handle Ctrl-C, keep stdout to itself, and leave at once."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TextIO, TypeVar

T = TypeVar("T")

INTERRUPTED = 130  # as shells report SIGINT
_GRACE = 2.0  # seconds that a cancelled run gets to close its workers


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process. A `KeyboardInterrupt` is not enough: imports swallow it and downloads outlast it."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, _interrupted)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`. Ctrl-C cancels `work`; the process ends once it has, or after the grace, or at a second Ctrl-C."""
    if signal.getsignal(signal.SIGINT) is not _interrupted:
        return asyncio.run(work)

    async def guarded() -> T:
        task = asyncio.create_task(work)
        deadline = threading.Timer(_GRACE, _interrupted)  # a thread, since a controller may be blocking the loop

        def cancel(*_: object) -> None:
            signal.signal(signal.SIGINT, _interrupted)
            deadline.start()
            task.get_loop().call_soon_threadsafe(task.cancel)

        signal.signal(signal.SIGINT, cancel)
        try:
            return await task
        finally:
            if signal.signal(signal.SIGINT, _interrupted) is not cancel:
                _interrupted()

    return asyncio.run(guarded())


def reserve_stdout() -> TextIO:
    """The only way left to stdout. What native code, child processes and exit hooks write there goes to stderr."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell; opening a file takes the lowest free descriptor
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding, closefd=False)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return out


def abandon_threads(status: int) -> None:
    """Exit now if other threads are at work. A normal exit would wait for a download, and abort in a model's load."""
    if threading.active_count() > 1:
        _exit(status)


def _interrupted(*_: object) -> NoReturn:
    _exit(INTERRUPTED, "\nInterrupted.\n")


def _exit(status: int, farewell: str = "") -> NoReturn:
    for stream, text in ((sys.__stdout__, ""), (sys.__stderr__, farewell)):
        if stream:
            with suppress(OSError, ValueError, RuntimeError):  # the last, if the signal came in the middle of a write
                stream.write(text)
                stream.flush()
    os._exit(status)
