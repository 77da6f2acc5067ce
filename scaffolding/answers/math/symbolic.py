"""Symbolic comparison by Math-Verify, in a child process, because SymPy can hang where no signal handler runs.

One daemon thread owns the child and serves a queue. Callers hold futures, so they can stop waiting at any time.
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

_WAIT_SECONDS = 1.8  # for a blocking caller, who was promised two
_FROZEN_SECONDS = 60.0  # the child limits its own processor time; this is for one that is not running at all
_CACHED_VERDICTS = 8192
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("symbolic_process.py")))


class _Unavailable(Exception):
    """The child cannot start."""


class Judge:
    """Compares formulas one pair at a time. Starts nothing until it is first asked."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[str, str, Future[bool]]] = SimpleQueue()
        self._started = threading.Lock()  # taken for good by the caller who starts the thread
        # Only the thread touches these.
        self._child: subprocess.Popen[bytes] | None = None
        self._available = True
        self._ask: Callable[..., bool] = lru_cache(maxsize=_CACHED_VERDICTS)(self._ask_child)

    def submit(self, a: str, b: str) -> Future[bool]:
        """Queue a comparison. Cancelling the future withdraws it."""
        verdict: Future[bool] = Future()
        self._jobs.put((min(a, b), max(a, b), verdict))  # one order, so one verdict for both directions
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
            # Each is first read alone, so a formula that hangs costs one restart and not one for every rival.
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
        """Whether one formula can be read, or two are equal. Running out of time counts as no."""
        if self._child is None or self._child.poll() is not None:
            self._start()
        child = self._child
        verdict = self._exchange(json.dumps(formulas).encode() + b"\n")
        # Only its limit on processor time is the formulas' own doing. Any other death would change a grade unseen.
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
                start_new_session=True,  # out of the terminal's reach: Ctrl-C is for the parent to handle
            )
        except OSError as error:
            raise _Unavailable(error) from error
        greeting = self._exchange(b"")
        if greeting is not True:
            self._stop()
            raise _Unavailable(greeting or "its process exited")

    def _exchange(self, request: bytes) -> object:
        """The child's next reply, or None if it died first."""
        child = self._child
        assert child and child.stdin and child.stdout
        watchdog = threading.Timer(_FROZEN_SECONDS, child.kill)  # a daemon, like the thread that makes it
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
            with contextlib.suppress(OSError), child:  # leaving closes the pipes and reaps it
                child.kill()


_judge = Judge()


def submit(a: str, b: str) -> Future[bool]:
    """The verdict on two formulas, however long the queue."""
    return _judge.submit(a, b)


def equal(a: str, b: str) -> bool:
    """The verdict on two formulas, or False if it is not ready in time."""
    verdict = submit(a, b)
    try:
        return verdict.result(_WAIT_SECONDS)
    except TimeoutError:
        verdict.cancel()
        logger.warning("Math-Verify gave no verdict within %s s; two answers are taken to differ.", _WAIT_SECONDS)
        return False


def _forget_parents_judge() -> None:
    """A fork inherits the queue and the pipes, but not the thread that serves them."""
    global _judge
    _judge = Judge()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_judge)
