"""A cooperative lock, the turn, that lets a GPU engine prepare a step without losing the GIL at every call.

A step makes dozens of NumPy and torch calls that release the GIL briefly. A busy thread takes it each time and keeps it
for a whole switch interval, so a millisecond of work can last twenty. An engine therefore holds the turn while it
prepares a step, and an event loop waits for the turn to end. The lock guards no data, and every wait has a timeout.
"""

import threading
from contextlib import suppress
from time import monotonic

_LONGEST_WAIT = 0.01  # seconds

_turn = threading.RLock()  # an RLock knows its owner, so `end_turn` is harmless after `take_turn` timed out
_next_wait_at = 0.0  # the `monotonic` time before which `yield_to_engine` does not wait again


def take_turn() -> None:
    _turn.acquire(timeout=_LONGEST_WAIT)


def end_turn() -> None:
    with suppress(RuntimeError):
        _turn.release()


def yield_to_engine() -> None:
    """Block the calling event loop until no engine holds the turn.

    The loop then runs undisturbed for as long as it waited, so it always gets at least half of the time.
    """
    global _next_wait_at
    if (began := monotonic()) >= _next_wait_at:
        try:
            take_turn()
        finally:
            end_turn()
        _next_wait_at = 2 * monotonic() - began
