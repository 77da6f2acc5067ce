"""Lets a GPU engine do the host's part of a step without losing the GIL at each NumPy and torch call.

A step has dozens of calls that release it for a moment. A busy thread takes it every time and keeps it for a switch
interval, so that a millisecond's work lasts twenty. Engines therefore take turns, and an event loop waits for a turn
to end where it would have waited for the GIL. This is a courtesy that guards nothing, and nobody waits for long.
"""

import threading
from contextlib import suppress
from time import monotonic

_LONGEST_WAIT = 0.01  # seconds

_turn = threading.RLock()  # it knows its owner, so ending a turn that one never got is harmless
_patient_from = 0.0


def take_turn() -> None:
    _turn.acquire(timeout=_LONGEST_WAIT)


def end_turn() -> None:
    with suppress(RuntimeError):
        _turn.release()


def give_way() -> None:
    """For an event loop, between tasks. It then runs for as long as it waited, and so always has half the time."""
    global _patient_from
    if (began := monotonic()) >= _patient_from:
        try:
            take_turn()
        finally:
            end_turn()
        _patient_from = 2 * monotonic() - began
