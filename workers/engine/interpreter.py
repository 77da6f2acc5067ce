"""Tunes the thread switch interval and the garbage collector, whose defaults leave a GPU waiting for its host."""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Each torch call releases the GIL, and a busy event loop then keeps it for one switch interval. At Python's default of
# 5 ms, the dozen calls of a step would take ten times as long as the step. Far below 1 ms, switching costs more than it
# saves.
_SWITCH_SECONDS = 0.001
# By default Python collects after 700 allocations, and so traverses the token tuples of live candidates over and over.
# That took a quarter of a beam search's time.
_OBJECTS_PER_COLLECTION = 100_000

_lock = threading.Lock()
_engines = 0
_usual_switch_seconds = 0.0
_usual_threshold = 0


@contextmanager
def tuned_interpreter() -> Iterator[None]:
    """Apply the settings while an engine runs. They are process-wide, so the last engine to stop restores them."""
    global _engines, _usual_switch_seconds, _usual_threshold
    with _lock:
        if not _engines:
            _usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(_SWITCH_SECONDS, _usual_switch_seconds))
            _usual_threshold = gc.get_threshold()[0]
            # 0 disables the collector.
            gc.set_threshold(_usual_threshold and max(_OBJECTS_PER_COLLECTION, _usual_threshold))
            # Without this, a full collection would traverse all that torch and transformers imported, while every
            # thread waits.
            gc.freeze()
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
