"""The life cycle of the Math-Verify child process."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from scaffolding.answers import Undecided, equivalent, track_undecided
from scaffolding.answers.grouping import group
from scaffolding.answers.kinds import resolve_kind
from scaffolding.answers.math import symbolic
from scaffolding.concurrency import in_thread
from scaffolding.errors import WorkerUnavailable

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX signals and /proc")]

# Equal, so no estimate tells them apart, and far too long to expand.
STUCK = ("(x+y+1)^{9000}(x+y-1)^{9000}", "((x+y)^2-1)^{9000}")


@pytest.fixture(scope="module")
def verifier():
    """Shared, because a child takes a second to start. It caches verdicts, so each test asks about its own formulas."""
    verifier = symbolic.MathVerifier()
    yield verifier
    verifier._stop()


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_formulas_that_are_too_hard_are_undecided_once_and_cost_no_restart(verifier, monkeypatch):
    monkeypatch.setattr(symbolic, "_verifier", verifier)
    assert equivalent("2x", "x+x")
    child = verifier._child
    with track_undecided() as undecided:
        assert not equivalent("2x", "3x")
        assert not undecided
        assert not equivalent(*STUCK)
    assert [each.reason for each in undecided] == ["too_hard"]
    asked = verifier._ask.cache_info().misses
    assert not equivalent(*reversed(STUCK))
    assert verifier._ask.cache_info().misses == asked
    assert equivalent("3x", "x+2x")
    assert verifier._child is child


def test_a_child_that_is_stuck_in_c_code_ends_itself(monkeypatch):
    script = """
from symbolic_process import __main__ as child
child.REQUESTS["equal"] = (lambda a, b: sum(range(10**15)), 0.01)
child.main()
"""
    monkeypatch.setattr(symbolic, "_COMMAND", (sys.executable, "-c", script))
    verifier = symbolic.MathVerifier()
    assert verifier.submit("2x", "x+x").result() == Undecided(("2x", "x+x"), "too_hard")
    assert verifier._child is None


def test_a_child_killed_while_idle_is_replaced(verifier):
    assert verifier.submit("2b", "b+b").result()
    verifier._child.kill()
    verifier._child.wait()
    assert verifier.submit("3b", "b+2b").result()


def test_a_grader_outwaits_a_starved_checker_and_the_votes_queued_before_it(verifier, monkeypatch):
    monkeypatch.setattr(symbolic, "_verifier", verifier)
    assert equivalent("2c", "c+c")
    verifier._child.send_signal(signal.SIGSTOP)
    threading.Timer(2.2, verifier._child.send_signal, [signal.SIGCONT]).start()
    votes = [verifier.submit(f"{n}c", "c+c") for n in range(4, 9)]
    with track_undecided() as undecided:
        assert equivalent("3c", "c+2c")
    assert [vote.result() for vote in votes] == [False] * 5
    assert not undecided


def test_a_request_that_is_lost_with_its_child_is_sent_again(verifier):
    assert verifier.submit("2a", "a+a").result()
    verifier._child.send_signal(signal.SIGSTOP)
    threading.Timer(0.2, verifier._child.kill).start()
    assert verifier.submit("3a", "a+2a").result() is True


def test_a_frozen_child_is_replaced(verifier, monkeypatch):
    assert verifier.submit("2d", "d+d").result()
    verifier._child.send_signal(signal.SIGSTOP)
    start, patience = verifier._start, symbolic._FROZEN_SECONDS
    monkeypatch.setattr(symbolic, "_FROZEN_SECONDS", 0.1)
    monkeypatch.setattr(verifier, "_start", lambda: (setattr(symbolic, "_FROZEN_SECONDS", patience), start()))
    assert verifier.submit("3d", "d+2d").result() is True


@pytest.mark.parametrize(
    "command",
    [
        ("/no/such/python",),
        (sys.executable, "-c", "pass"),
        (sys.executable, "-c", "print('true', flush=True); input()"),
    ],
    ids=["no process", "dies as it starts", "dies on the request"],
)
async def test_a_checker_that_keeps_crashing_is_an_error_and_is_tried_again_later(verifier, monkeypatch, command):
    monkeypatch.setattr(symbolic, "_verifier", verifier)
    verifier._stop()
    verifier._ask.cache_clear()

    def careless_grader():
        with suppress(Exception):
            return equivalent("2k", "k+k")

    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "_COMMAND", command)
        with track_undecided() as undecided:
            assert await in_thread(careless_grader) is None
        assert undecided == [Undecided(("2k",), "crashed")]
        with pytest.raises(WorkerUnavailable, match="failed 3 times"):
            equivalent("2k", "k+k")
        with pytest.raises(WorkerUnavailable, match="failed 3 times"):
            await group(resolve_kind("math"), ["2k", "k+k"])
    assert equivalent("2k", "k+k")


async def test_each_block_sees_only_its_own_undecided_comparisons(verifier, monkeypatch):
    monkeypatch.setattr(symbolic, "_verifier", verifier)

    async def grade(work):
        with track_undecided() as undecided:
            await work()
        return len(undecided)

    with track_undecided() as everything:
        counts = await asyncio.gather(
            grade(lambda: in_thread(lambda: equivalent(*STUCK))),
            grade(lambda: in_thread(lambda: equivalent("2x", "3x"))),
            grade(lambda: group(resolve_kind("math"), STUCK)),
        )
    assert (counts, len(everything)) == ([1, 0, 1], 2)


def test_without_math_verify_there_is_one_warning(tmp_path, monkeypatch, caplog):
    verifier = symbolic.MathVerifier()
    (tmp_path / "math_verify.py").write_text("raise ModuleNotFoundError(\"No module named 'math_verify'\")")
    monkeypatch.syspath_prepend(tmp_path)
    assert not verifier.submit("2x", "x+x").result()
    assert verifier.submit("3x", "x+2x").result().reason == "no_checker"
    [warning] = caplog.messages
    assert "No module named 'math_verify'" in warning
    assert "pip install math-verify" in warning


def test_sympy_cannot_evaluate_a_string_in_the_child(tmp_path):
    script = f"""
import runpy, sys
sys.path.insert(0, {str(Path(symbolic.__file__).parent)!r})
runpy.run_module({symbolic._COMMAND[-1]!r}, run_name="__main__")
import sympy
sympy.sympify("open({str(tmp_path / "ran")!r}, 'w')")
"""
    child = subprocess.run([sys.executable, "-c", script], input="", capture_output=True, text=True)
    assert "only numerals" in child.stderr
    assert not (tmp_path / "ran").exists()


# The child only sees its stdin close, however the parent ended, so each ending is paired with one state of the child.
@pytest.mark.parametrize(("ending", "stuck"), [(signal.SIGKILL, False), (signal.SIGINT, True)])
def test_the_child_ends_quietly_with_its_parent(tmp_path, ending, stuck):
    # The script has no __main__ guard, so importing it again would print twice.
    script = tmp_path / "parent.py"
    script.write_text(f"""
import signal, time
from scaffolding.answers.math import symbolic
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    assert symbolic.submit("2x", "x+x").result()
    pid = symbolic._verifier._child.pid
    if {stuck}:
        symbolic.submit(*{STUCK!r})
        time.sleep(0.3)
    print(pid, flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    pass
""")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], text=True, start_new_session=True, **pipes) as parent:
        child = int(parent.stdout.readline())
        os.killpg(parent.pid, ending)  # the whole group, as a terminal does
        assert parent.communicate(timeout=30) == ("", "")
    deadline = time.monotonic() + 30
    while running(child) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not running(child)


def test_a_fork_gets_its_own_child():
    script = """
import os
from scaffolding.answers.math import symbolic
assert symbolic.submit("2x", "x+x").result()
if os.fork() == 0:
    print(symbolic.submit("3x", "x+2x").result(30), flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) == "True\n"
