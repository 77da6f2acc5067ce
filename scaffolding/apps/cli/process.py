"""Process-wide behaviour of the command line: Ctrl-C, exclusive use of stdout, and immediate exit."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO, TypeVar

T = TypeVar("T")

INTERRUPTED = 130  # Shells report SIGINT as 128 + 2.
_GRACE_SECONDS = 2.0  # A cancelled run gets this long to close its workers.
_temporary_folders: set[str] = set()


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process.

    `KeyboardInterrupt` is not enough, because some imports swallow it and download threads keep running after it.
    """
    # A shell's background job ignores SIGINT, and should go on ignoring it.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupted)


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` like `asyncio.run`, and cancel it on Ctrl-C.

    The process then exits when the cancellation completes, the grace period ends, or a second Ctrl-C arrives.
    """
    if signal.getsignal(signal.SIGINT) is not _interrupted:
        return asyncio.run(work)

    async def guarded() -> T:
        task = asyncio.create_task(work)
        # The timer is a thread, because a controller may be blocking the event loop.
        deadline = threading.Timer(_GRACE_SECONDS, _interrupted)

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
    """Return a private stream to the real stdout, and point file descriptor 1 at stderr.

    Native code, child processes and exit hooks then cannot corrupt the report.
    """
    for name in ("stdin", "stdout", "stderr"):
        # The shell closed this stream. Opening a file takes the lowest free descriptor, which refills it.
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    out = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding=sys.stdout.encoding, closefd=False)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return out


def abandon_threads(status: int) -> None:
    """Exit at once if other threads are still running.

    A normal exit would wait for a download to finish, and can abort the interpreter while a model is loading.
    """
    if threading.active_count() > 1:
        _exit(status)


@contextmanager
def temporary_folder(prefix: str) -> Iterator[Path]:
    """A folder that is removed when the block ends, and also when Ctrl-C ends the process without unwinding."""
    with tempfile.TemporaryDirectory(prefix=prefix) as folder:
        _temporary_folders.add(folder)
        yield Path(folder)
    _temporary_folders.discard(folder)


def _interrupted(*_: object) -> NoReturn:
    _exit(INTERRUPTED, "\nInterrupted.\n")


def _exit(status: int, message: str = "") -> NoReturn:
    for stream, text in ((sys.__stdout__, ""), (sys.__stderr__, message)):
        if stream:
            # A write raises RuntimeError if the signal interrupted another write to the same stream.
            with suppress(OSError, ValueError, RuntimeError):
                stream.write(text)
                stream.flush()
    for folder in list(_temporary_folders):
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)
