"""Symbolic comparison of formulas with Math-Verify.

SymPy can hang in C code, where Python cannot interrupt it, so it runs in a child process that can be killed. One daemon
thread owns that child and serves a queue of comparisons. Callers get futures, so they can stop waiting at any time.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue

logger = logging.getLogger("scaffolding.answers")

_WAIT_SECONDS = 1.8  # How long `equal` waits. `answers.equivalent` promises to return within two seconds.
# The child limits its own CPU time. This wall-clock limit is for a child that is not being scheduled at all.
_FROZEN_SECONDS = 60.0
_CACHED_VERDICTS = 8192
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("symbolic_process.py")))


class _Unavailable(Exception):
    """The child cannot start."""


class MathVerifier:
    """Compares formulas one pair at a time. The thread and the child process start at the first comparison."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[str, str, Future[bool]]] = SimpleQueue()
        # The first caller acquires this lock, starts the thread, and never releases it.
        self._started = threading.Lock()
        # Only the serving thread uses the fields below.
        self._child: subprocess.Popen[bytes] | None = None
        self._available = True
        self._ask: Callable[..., bool] = lru_cache(maxsize=_CACHED_VERDICTS)(self._ask_child)

    def submit(self, a: str, b: str) -> Future[bool]:
        """Queue a comparison. Cancelling the future withdraws it."""
        verdict: Future[bool] = Future()
        # Sorting the pair makes the verdict symmetric, and lets both orders share a cache entry.
        self._jobs.put((min(a, b), max(a, b), verdict))
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="scaffolding-math-verify", daemon=True).start()
        return verdict

    def _serve(self) -> None:
        while True:
            a, b, verdict = self._jobs.get()
            if verdict.set_running_or_notify_cancel():
                try:
                    verdict.set_result(self._compare(a, b))
                except Exception as error:
                    verdict.set_exception(error)

    def _compare(self, a: str, b: str) -> bool:
        try:
            # Each formula is first parsed alone and the result cached, so one that hangs costs a single restart rather
            # than one for every comparison.
            return self._available and self._ask(a) and self._ask(b) and self._ask(a, b)
        except _Unavailable as cause:
            self._available = False
            logger.warning(
                "Math-Verify cannot start (%s), so answers are compared as strings and rationals only. "
                "To compare formulas: pip install math-verify",
                cause,
            )
            return False

    def _ask_child(self, *formulas: str) -> bool:
        """Ask whether one formula can be parsed, or whether two are equal. A timeout counts as no."""
        if self._child is None or self._child.poll() is not None:
            self._start()
        child = self._child
        verdict = self._exchange(json.dumps(formulas).encode() + b"\n")
        # SIGPROF is the child's own CPU limit, which the formulas caused and which is repeatable. Any other death is
        # logged, because it could silently change a grade.
        if verdict is None and child and hasattr(signal, "SIGPROF") and child.returncode != -signal.SIGPROF:
            logger.warning("Math-Verify was killed or froze on %.200r, which is taken to differ.", formulas)
        return verdict is True

    def _start(self) -> None:
        self._stop()
        try:
            self._child = subprocess.Popen(
                _COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                # A new session keeps the terminal's Ctrl-C from the child. The parent handles it.
                start_new_session=True,
            )
        except OSError as error:
            raise _Unavailable(error) from error
        greeting = self._exchange(b"")
        if greeting is not True:
            self._stop()
            raise _Unavailable(greeting or "its process exited")

    def _exchange(self, request: bytes) -> object:
        """Send `request` and return the child's reply, or None if the child died first."""
        child = self._child
        assert child and child.stdin and child.stdout
        watchdog = threading.Timer(_FROZEN_SECONDS, child.kill)  # The timer inherits this thread's daemon flag.
        watchdog.start()
        try:
            child.stdin.write(request)
            child.stdin.flush()
            return json.loads(child.stdout.readline())
        except (OSError, ValueError):
            self._stop()
            return None
        finally:
            watchdog.cancel()

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError), child:  # Leaving the block closes the pipes and reaps the child.
                child.kill()


_verifier = MathVerifier()


def submit(a: str, b: str) -> Future[bool]:
    """Queue a comparison of two formulas. The future has no deadline, so the verdict does not depend on load."""
    return _verifier.submit(a, b)


def equal(a: str, b: str) -> bool:
    """Block until two formulas have been compared. Returns False if the verdict is not ready in time."""
    verdict = submit(a, b)
    try:
        return verdict.result(_WAIT_SECONDS)
    except TimeoutError:
        verdict.cancel()
        logger.warning("Math-Verify gave no verdict within %s s; two answers are taken to differ.", _WAIT_SECONDS)
        return False


def _reset_after_fork() -> None:
    """A forked process inherits the queue and the pipes but not the serving thread, so it needs a new verifier."""
    global _verifier
    _verifier = MathVerifier()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
