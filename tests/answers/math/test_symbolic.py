"""The life cycle of the Math-Verify child process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scaffolding.answers.math import symbolic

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


def test_a_stuck_child_is_replaced_and_its_verdict_remembered(verifier, caplog):
    assert verifier.submit("2x", "x+x").result()
    first = verifier._child
    assert not verifier.submit(*STUCK).result()
    assert not running(first.pid)
    assert not verifier.submit(*reversed(STUCK)).result()
    assert verifier._child is None
    assert not caplog.messages
    assert verifier.submit("3x", "x+2x").result()


def test_a_child_killed_while_idle_is_replaced(verifier):
    assert verifier.submit("2b", "b+b").result()
    verifier._child.kill()
    verifier._child.wait()
    assert verifier.submit("3b", "b+2b").result()


def test_a_blocking_caller_gives_up_and_the_late_verdict_is_still_right(verifier, monkeypatch, caplog):
    monkeypatch.setattr(symbolic, "_verifier", verifier)
    monkeypatch.setattr(symbolic, "_WAIT_SECONDS", 0.1)
    assert verifier.submit("2c", "c+c").result()
    verifier._child.send_signal(signal.SIGSTOP)
    assert not symbolic.equal("3c", "c+2c")
    assert "no verdict" in caplog.text
    verifier._child.send_signal(signal.SIGCONT)
    assert verifier.submit("3c", "c+2c").result()


def test_a_verdict_lost_to_the_machine_is_not_silent(verifier, monkeypatch, caplog):
    assert verifier.submit("2a", "a+a").result()
    monkeypatch.setattr(symbolic, "_FROZEN_SECONDS", 0.1)
    verifier._child.send_signal(signal.SIGSTOP)
    assert not verifier.submit("3a", "a+2a").result()
    assert "killed or froze on ('3a',)" in caplog.text


def test_without_math_verify_there_is_one_warning(tmp_path, monkeypatch, caplog):
    verifier = symbolic.MathVerifier()
    (tmp_path / "math_verify.py").write_text("raise ModuleNotFoundError(\"No module named 'math_verify'\")")
    monkeypatch.syspath_prepend(tmp_path)
    assert not verifier.submit("2x", "x+x").result()
    assert not verifier.submit("3x", "x+2x").result()
    [warning] = caplog.messages
    assert "No module named 'math_verify'" in warning
    assert "pip install math-verify" in warning


def test_sympy_cannot_evaluate_a_string_in_the_child(tmp_path):
    script = f"""
import runpy, sys
runpy.run_path({symbolic._COMMAND[-1]!r}, run_name="__main__")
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
