"""`scaffolding` as a real process: signals, terminals and pipes."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version

import pytest

from tests.support import SMOL

pty = pytest.importorskip("pty", reason="needs a POSIX system")

PRELUDE = """
import asyncio, os, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
from scaffolding import ConfigError, workers
from scaffolding.apps.cli.main import main
from scaffolding.testing import ScriptedWorker

def use(worker):
    workers.connect = lambda spec: worker

def ready(*_):
    os.write(2, b"READY")
"""


@contextmanager
def asking(setup, *flags, env=(), **streams):
    """Start `scaffolding ask` after running `setup`, which installs a worker or signals when a stage is reached."""
    command = [sys.executable, "-c", f"{PRELUDE}\n{setup}\nsys.exit(main())", "ask", "Count to a million.", *flags]
    environment = {"TERM": "xterm", **dict(env)}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    with subprocess.Popen(command, env=os.environ | environment, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, pattern):
    seen = b""
    while not re.search(pattern, seen):
        chunk = os.read(descriptor, 4096)
        assert chunk, seen
        seen += chunk
    return seen


@contextmanager
def terminal():
    ours, theirs = pty.openpty()
    try:
        yield ours, theirs
    finally:
        os.close(ours)
        os.close(theirs)


QUICK_EXITS = [
    (["--version"], 0, f"scaffolding {version('llm-scaffolding')}"),
    (["ask", "--help"], 0, "--budget-seconds"),
    ([], 2, "required: COMMAND"),
    (["ask", "Q", "--seed", "x"], 2, "invalid int value"),
    (["ask", "Q", "--controller", "vote(8)"], 2, "write n=8"),
]
RUN_EACH = """
import contextlib, io, json, sys
from scaffolding.apps.cli.main import main

for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
    imported = list(sys.modules.keys() & {"pydantic", "torch", "transformers"})
    print(json.dumps([status, (err if status else out).getvalue(), imported]))
"""


def test_help_and_mistakes_import_no_torch():
    commands = json.dumps([arguments for arguments, _, _ in QUICK_EXITS])
    lines = subprocess.check_output([sys.executable, "-c", RUN_EACH, commands], text=True).splitlines()
    for line, (arguments, status, text) in zip(lines, QUICK_EXITS, strict=True):
        returned, printed, imported = json.loads(line)
        assert (returned, text in printed, imported) == (status, True, ["pydantic"]), arguments


# The scripted stages never end by themselves, so a process that exits at all has obeyed Ctrl-C.
STAGES = {
    "importing torch": "sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'torch.nn' and ready())",
    "downloading": """
from concurrent.futures import ThreadPoolExecutor
def connect(spec):
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (ready(), time.sleep(3600))).result()
workers.connect = connect
""",
    "loading weights": """
from scaffolding.workers.engine import loader
decoder = loader.Decoder
loader.Decoder = lambda *arguments: ready() or decoder(*arguments)
""",
    "blocking the loop": "use(ScriptedWorker(lambda task: ready() or time.sleep(3600)))",
    "ignoring cancellation": """
async def stubborn(task):
    while True:
        try:
            ready()
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            pass
use(ScriptedWorker(stubborn))
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_ctrl_c(stage):
    setup = f"from scaffolding.apps.cli import process\nprocess._GRACE_SECONDS = 0.2\n{STAGES[stage]}"
    with asking(setup, "--worker", SMOL, "--controller", "sample") as process:
        read_until(process.stderr.fileno(), b"READY")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.replace(b"READY", b"")) == (130, b"", b"\nInterrupted.\n")


def test_ctrl_c_closes_the_workers():
    setup = """
class Closing(ScriptedWorker):
    async def close(self):
        print("closed")
use(Closing(lambda task: ready() or asyncio.sleep(3600)))
"""
    with asking(setup) as process:
        read_until(process.stderr.fileno(), b"READY")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith(b"closed\n\nInterrupted.\n")


@pytest.mark.slow
def test_live_progress_of_a_real_model_until_ctrl_c():
    flags = "--worker", SMOL, "--controller", "vote(n=16)", "--temperature", "5"
    with terminal() as (screen, stderr), asking("", *flags, stderr=stderr) as process:
        # Two frames with different counts, while no sample has finished.
        seen = read_until(screen, rb"(?s)16 samples, ([\d,]+) tokens.*16 samples, (?!\1 )[\d,]+ tokens")
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[0], process.returncode) == (b"", 130)
        seen += read_until(screen, b"Interrupted")
    assert seen.startswith(f"Loading {SMOL}".encode())
    assert b"Traceback" not in seen
    assert seen.rfind(b"\x1b[?25h") > seen.rfind(b"\x1b[?25l"), "the cursor was left hidden"


@pytest.mark.slow
def test_progress_and_tally_on_a_terminal_that_has_only_ascii():
    setup = "use(ScriptedWorker('Voil\\xe0 \\U0001f34e 13', delay=0.1))"
    with (
        terminal() as (screen, tty),
        asking(setup, env={"PYTHONIOENCODING": "ascii"}, stdout=tty, stderr=tty) as process,
    ):
        seen = read_until(screen, rb"seed \d").decode("ascii")
        assert process.wait(timeout=60) == 0
    assert r"Voil\xe0 \U0001f34e 13" in seen
    assert "########" in seen


@pytest.mark.slow
def test_a_mistake_does_not_wait_for_another_models_download():
    setup = """
def connect(spec):
    threading.Thread(target=time.sleep, args=[3600]).start()
    raise ConfigError("misspelt")
workers.connect = connect
"""
    with asking(setup) as process:
        assert process.communicate(timeout=60) == (b"", b"scaffolding ask: error: misspelt\n")
    assert process.returncode == 2


def test_nothing_else_reaches_stdout():
    setup = """
import atexit
atexit.register(print, "at exit")
def noisy(task):
    os.system("echo from a child")
    print("around the redirection", file=sys.__stdout__)
    return "13"
use(ScriptedWorker(noisy))
"""
    with asking(setup, "--json") as process:
        out, err = process.communicate(timeout=60)
    assert json.loads(out)["answer"] == "13"
    assert all(noise in err for noise in (b"at exit", b"from a child", b"around the redirection"))


@pytest.mark.parametrize(
    ("closed", "flags", "status"),
    [("stdout", [], 141), ("stdout", ["--json", "--seed", "1"], 141), ("stderr", ["--json"], 0)],
)
@pytest.mark.slow
def test_a_closed_pipe_is_no_crash(closed, flags, status):
    reader, writer = os.pipe()
    os.close(reader)
    with asking("use(ScriptedWorker('13'))", *flags, **{closed: writer}) as process:
        os.close(writer)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err or b"") == (status, b"")


@pytest.mark.slow
def test_streams_that_the_shell_closed_are_no_crash():
    done = subprocess.run(["sh", "-c", '"$0" -m scaffolding ask - <&- >&-', sys.executable], stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert b"prompt is empty" in done.stderr


def test_ctrl_c_leaves_no_temporary_folder(tmp_path):
    setup = """
from scaffolding.apps.cli import ask, process

def fill_a_folder(*_):
    with process.temporary_folder("weights-") as folder:
        (folder / "model.safetensors").touch()
        ready()
        time.sleep(1000)

ask.run = fill_a_folder
"""
    with asking(setup, env={"TMPDIR": str(tmp_path)}) as process:
        read_until(process.stderr.fileno(), b"READY")
        assert len(list(tmp_path.glob("weights-*/model.safetensors"))) == 1
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert list(tmp_path.glob("weights-*")) == []
