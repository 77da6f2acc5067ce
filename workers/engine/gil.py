"""The launch lock, which lets a GPU engine prepare and launch a step without losing the GIL at every call.

A step makes dozens of NumPy and torch calls that release the GIL briefly. A busy thread takes it each time and keeps it
for a whole switch interval, so a millisecond of work can last twenty. An engine therefore holds the launch lock while
it prepares a step, and an event loop waits for its release. The lock guards no data, and every wait has a timeout.
"""

import threading
from contextlib import suppress
from time import monotonic

_LONGEST_WAIT = 0.01  # seconds

# An RLock knows its owner, so releasing it is harmless after an acquire that timed out.
_lock = threading.RLock()
_next_wait_at = 0.0  # the `monotonic` time before which `yield_to_engine` does not wait again


def acquire_launch_lock() -> None:
    _lock.acquire(timeout=_LONGEST_WAIT)


def release_launch_lock() -> None:
    with suppress(RuntimeError):
        _lock.release()


def yield_to_engine() -> None:
    """Block the calling event loop until no engine holds the launch lock.

    The loop then runs undisturbed for as long as it waited, so it always gets at least half of the time.
    """
    global _next_wait_at
    if (began := monotonic()) >= _next_wait_at:
        try:
            acquire_launch_lock()
        finally:
            release_launch_lock()
        _next_wait_at = 2 * monotonic() - began
