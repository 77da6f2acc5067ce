"""Symbolic comparison of formulas with Math-Verify.

SymPy can hang in C code, where Python cannot interrupt it, so it runs in a child process that can be killed. One daemon
thread owns that child and serves a queue of requests. Callers get futures, so they can stop waiting at any time.

An outcome depends only on the formulas. The child limits its own CPU time, nothing here gives up by the clock, and a
request that is lost with its process is sent again.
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
from functools import lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from scaffolding.answers.undecided import Undecided, report
from scaffolding.errors import WorkerUnavailable

logger = logging.getLogger("scaffolding.answers")

T = TypeVar("T")

_FROZEN_SECONDS = 60.0  # A child that is silent for this long is not being scheduled at all, and is replaced.
_ATTEMPTS = 3  # processes for one request
_CACHED_REPLIES = 16384
_COMMAND = (sys.executable, "-P", "-m", "symbolic_process")
_OUT_OF_TIME = 1 if sys.platform == "win32" else -signal.SIGPROF  # the exit status of a child that ended itself


class Fingerprint(NamedTuple):
    """Two formulas can be equal only if one seeks a label of the other. See `symbolic_process.fingerprint`."""

    labels: frozenset[str]
    sought: frozenset[str]

    def meets(self, other: "Fingerprint") -> bool:
        return not (self.sought.isdisjoint(other.labels) and other.sought.isdisjoint(self.labels))


_READABLE = frozenset({"readable"})  # Every formula that can be parsed has this label.
_MEETS_ALL = Fingerprint(_READABLE, _READABLE)
_MEETS_NONE = Fingerprint(frozenset(), frozenset())


class _Died(Exception):
    """The child ended without a reply. The argument is its exit status."""


class _Crashed(WorkerUnavailable):
    def __init__(self, message: str, formulas: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.formulas = formulas


class MathVerifier:
    """Serves one request at a time. The thread and the child process start at the first."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        # The first caller acquires this lock, starts the thread, and never releases it.
        self._started = threading.Lock()
        # Only the serving thread uses the fields below.
        self._child: subprocess.Popen[bytes] | None = None
        self._installed = True
        self._ask: Callable[..., Any] = lru_cache(maxsize=_CACHED_REPLIES)(self._ask_child)

    def submit(self, a: str, b: str) -> Future[bool | Undecided]:
        """Queue a comparison. Cancelling the future withdraws it."""
        # Sorting the pair makes the verdict symmetric, and lets both orders share a cache entry.
        return self._queue(partial(self._compare, min(a, b), max(a, b)))

    def fingerprint(self, formula: str) -> Future[Fingerprint | Undecided]:
        return self._queue(partial(self._fingerprint, formula))

    def _queue(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="scaffolding-math-verify", daemon=True).start()
        return future

    def _serve(self) -> None:
        while True:
            job, future = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)

    def _compare(self, a: str, b: str) -> bool | Undecided:
        # A vote never compares formulas whose fingerprints differ. Doing the same here makes the two agree exactly.
        if isinstance(first := self._fingerprint(a), Undecided):
            return first
        if isinstance(second := self._fingerprint(b), Undecided):
            return second
        verdict: bool | Undecided = first.meets(second) and self._ask("equal", a, b)
        return verdict

    def _fingerprint(self, formula: str) -> Fingerprint | Undecided:
        # Parsing is a request of its own, so a formula that hangs the parser does so once and not in every comparison.
        if isinstance(readable := self._ask("readable", formula), Undecided):
            return readable
        if not readable:
            return _MEETS_NONE
        found = self._ask("fingerprint", formula)
        return Fingerprint(_READABLE.union(found[0]), frozenset(found[1])) if found else _MEETS_ALL

    def _ask_child(self, request: str, *formulas: str) -> object:
        """The child's reply, or `Undecided`. Crashes end in an exception, so that the cache does not keep them."""
        for _ in range(_ATTEMPTS):
            try:
                if self._installed and (self._child is None or self._child.poll() is not None):
                    self._start()
                if not self._installed:
                    return Undecided(formulas, "no_checker")
                reply = self._exchange(json.dumps([request, *formulas]).encode() + b"\n")
                return Undecided(formulas, "too_hard") if reply is None else reply
            except _Died as death:
                if death.args[0] == _OUT_OF_TIME:
                    return Undecided(formulas, "too_hard")
                cause = f"its process froze or ended, with exit status {death}"
            except OSError as error:
                cause = f"its process did not start: {error}"
        raise _Crashed(f"Math-Verify failed {_ATTEMPTS} times on {formulas!r:.200}: {cause}.", formulas)

    def _start(self) -> None:
        self._stop()
        path = [str(Path(__file__).parent), *filter(None, map(str, sys.path))]
        self._child = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            # A new session keeps the terminal's Ctrl-C from the child. The parent handles it.
            start_new_session=True,
        )
        if (greeting := self._exchange(b"")) is not True:
            self._stop()
            self._installed = False
            logger.warning(
                "Math-Verify cannot start (%s), so answers are compared as strings and rationals only. "
                "To compare formulas: pip install math-verify",
                greeting,
            )

    def _exchange(self, request: bytes) -> object:
        """Send `request` and return the child's reply."""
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
            raise _Died(child.returncode) from None
        finally:
            watchdog.cancel()

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError), child:  # Leaving the block closes the pipes and reaps the child.
                child.kill()


_verifier = MathVerifier()


def submit(a: str, b: str) -> Future[bool | Undecided]:
    """Queue a comparison of two formulas. Read the future with `outcome`."""
    return _verifier.submit(a, b)


def fingerprint(formula: str) -> Future[Fingerprint | Undecided]:
    """Queue a request for a formula's fingerprint. Read the future with `outcome`."""
    return _verifier.fingerprint(formula)


def outcome(future: Future[T | Undecided]) -> T | None:
    """Block until the result is there. If it is undecided, report that in the caller's context and return None."""
    try:
        result = future.result()
    except _Crashed as crash:
        report(Undecided(crash.formulas, "crashed"))
        raise WorkerUnavailable(str(crash)) from None
    if isinstance(result, Undecided):
        report(result)
        return None
    return result


def equal(a: str, b: str) -> bool:
    """Block until two formulas have been compared, however busy the queue and the machine are."""
    return bool(outcome(submit(a, b)))


def _reset_after_fork() -> None:
    """A forked process inherits the queue and the pipes but not the serving thread, so it needs a new verifier."""
    global _verifier
    _verifier = MathVerifier()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
