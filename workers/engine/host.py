"""Two settings of the interpreter that would otherwise leave a GPU waiting for its host."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Each torch call gives up the GIL, and a busy event loop keeps it for one switch interval. At Python's 5 ms, the dozen
# calls of a step would take ten times as long as the step itself.
_SWITCH_SECONDS = 0.0001

_lock = threading.Lock()
_engines = 0
_usual_switch_seconds = 0.0


@contextmanager
def responsive_host() -> Iterator[None]:
    """Both are process-wide, so the last engine to stop puts them back."""
    global _engines, _usual_switch_seconds
    with _lock:
        if not _engines:
            _usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(_SWITCH_SECONDS, _usual_switch_seconds))
            gc.freeze()  # a full collection walks all that torch and transformers imported, and stops every thread
        _engines += 1
    try:
        yield
    finally:
        with _lock:
            _engines -= 1
            if not _engines:
                sys.setswitchinterval(_usual_switch_seconds)
                gc.unfreeze()
