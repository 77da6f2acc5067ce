"""Settings of the interpreter that would otherwise leave a GPU waiting for its host."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Each torch call gives up the GIL, and a busy event loop keeps it for one switch interval. At Python's 5 ms, the dozen
# calls of a step would take ten times as long as the step itself. Much below this, the threads lose more in switching.
_SWITCH_SECONDS = 0.001
# Python collects after 700 new objects, and so walks each path's tokens again and again while they are still in
# use. That was a quarter of a beam search's time.
_OBJECTS_PER_COLLECTION = 100_000

_lock = threading.Lock()
_engines = 0
_usual_switch_seconds = 0.0
_usual_threshold = 0


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    """They are process-wide, so the last engine to stop puts them back."""
    global _engines, _usual_switch_seconds, _usual_threshold
    with _lock:
        if not _engines:
            _usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(_SWITCH_SECONDS, _usual_switch_seconds))
            _usual_threshold = gc.get_threshold()[0]
            gc.set_threshold(_usual_threshold and max(_OBJECTS_PER_COLLECTION, _usual_threshold))  # 0 means never
            gc.freeze()  # a full collection walks all that torch and transformers imported, and stops every thread
        _engines += 1
    try:
        yield
    finally:
        with _lock:
            _engines -= 1
            if not _engines:
                sys.setswitchinterval(_usual_switch_seconds)
                gc.set_threshold(_usual_threshold)
                gc.unfreeze()
