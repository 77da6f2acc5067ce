"""Limits on CPU time rather than on the clock, so that a busy machine reaches the same verdicts as an idle one."""

import faulthandler
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 0.05  # The interruption is repeated, in case it is caught.
_KILL_AFTER_SECONDS = 0.8  # past the limit; this timer also counts system time, which a busy machine has more of


class TooHard(BaseException):
    """The CPU time is spent. It is no `Exception`, because the libraries catch those and carry on."""


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Raise `TooHard` in the block after `seconds`. If it is stuck in C code, end the process a little later."""
    if sys.platform == "win32":  # Windows has no CPU timers.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
        return
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
    signal.setitimer(signal.ITIMER_PROF, seconds + _KILL_AFTER_SECONDS)  # SIGPROF's default action ends the process.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


def _interrupt(*_: object) -> None:
    raise TooHard
