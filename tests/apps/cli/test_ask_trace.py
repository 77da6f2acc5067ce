"""`scaffolding ask --trace` and `--record`."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scaffolding import Trace, WorkerError, workers
from scaffolding.apps.cli.main import main
from scaffolding.testing import ScriptedWorker

from tests.support import SMOL
from tests.support.browser import browse


@pytest.fixture
def ask(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def ask(script, *flags):
        with monkeypatch.context() as patch:
            if script is not None:
                patch.setattr(workers, "connect", lambda spec: ScriptedWorker(script))
            return main(["ask", "How many?", "--seed", "3", *flags]), *capsys.readouterr()

    return ask


def stored(path="run.json"):
    return Trace.model_validate_json(Path(path).read_bytes())


def statuses(trace):
    return [span.status for span in trace.spans if span.kind == "generate"]


def test_tracing_changes_no_sample_and_leaves_one_file(ask, tmp_path):
    def script(task):
        return f"It is {task.seed % 1000}"

    plain, traced = (json.loads(ask(script, "--json", *flags)[1]) for flags in ([], ["--trace", "run.JSON"]))
    assert plain["candidates"] == traced["candidates"]
    trace = stored("run.JSON")
    assert (trace.question, trace.seed, trace.spans[0].name) == ("How many?", 3, "MajorityVote")
    assert trace.spans[trace.spans[0].source].text == traced["text"]
    assert [path.name for path in tmp_path.iterdir()] == ["run.JSON"]


@pytest.mark.parametrize(
    ("script", "flags", "status", "expected"),
    [
        ([WorkerError("no memory")], [], 1, ["failed", "failed"]),
        ("1 2 3 4", ["--budget-tokens", "4", "--max-tokens", "4"], 0, ["ok", "budget"]),
        ("4", ["--budget-seconds", "1e-9"], 1, ["budget", "budget"]),
    ],
)
def test_a_run_that_goes_wrong_is_written(ask, script, flags, status, expected):
    outcome = ask(script, "--controller", "vote(n=2)", "--trace", "run.json", *flags)
    assert (outcome[0], statuses(stored())) == (status, expected)
    assert ("The trace so far is in run.json." in outcome[2]) == bool(status)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--trace", "run.txt"], "ends in .html or .json"),
        (["--trace", ""], "ends in .html or .json"),
        (["--trace", "nowhere/run.html"], "its folder does not exist"),
        (["--trace", "folder.html"], "not a writable file"),
        (["--trace", "x" * 300 + ".html"], "too long"),
        (["--record", "nowhere/samples.jsonl"], "its folder does not exist"),
        (["--trace", "same.json", "--record", "./same.json"], "give each its own"),
    ],
)
def test_a_bad_path_is_refused_before_any_worker_is_made(ask, monkeypatch, tmp_path, flags, cause):
    (tmp_path / "folder.html").mkdir()
    monkeypatch.setattr(workers, "connect", lambda spec: pytest.fail("a worker was made"))
    status, out, err = ask(None, *flags)
    assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize("flag", ["--trace", "--record"])
def test_the_answer_survives_a_file_that_cannot_be_written(ask, tmp_path, flag):
    (tmp_path / "gone").mkdir()

    def script(task):
        (tmp_path / "gone").rmdir()
        return "It is 4"

    status, out, err = ask(script, "--controller", "sample", flag, "gone/run.json")
    assert status == 1 and "Answer: 4" in out and "gone/run.json" in err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_leaves_the_trace_so_far(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import asyncio\n"
        "from scaffolding.testing import ScriptedWorker\n"
        "async def script(task):\n"
        "    if task.prefix:\n"
        "        print('waiting', flush=True)\n"
        "        await asyncio.Event().wait()\n"
        "    return 'First;'\n"
        "worker = ScriptedWorker(script)\n"
    )
    command = [sys.executable, "-m", "scaffolding", "ask", "Q", "--worker", "mine.py:worker", "--trace", "run.json"]
    with subprocess.Popen(
        [*command, "--controller", "beam(n=1, step=';')"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert "The trace so far" in process.stderr.read()
    assert (process.returncode, statuses(stored(tmp_path / "run.json"))) == (130, ["ok", "cancelled"])


def test_a_recorded_run_replays(ask):
    flags = ("--controller", "vote(n=3)", "--instruction", "Be brief.", "--json")
    live = json.loads(ask(["It is 3", "It is 4", "So 4"], *flags, "--record", "samples.jsonl")[1])
    replayed = json.loads(ask(None, *flags, "--worker", "replay:samples.jsonl")[1])
    assert replayed["candidates"] == live["candidates"] and replayed["answer"] == "4"


@pytest.mark.slow
def test_a_real_beam_search_shows_its_winners_path(ask):
    beam = "beam(n=4, branching=2, step=None, step_tokens=3)"
    flags = ("--worker", SMOL, "--controller", beam, "--max-tokens", "9", "--trace", "run.html", "--json")
    result = json.loads(ask(None, *flags)[1])
    with browse("run.html") as page:
        assert page.locator(".row.generate").count() == result["usage"]["samples"]
        assert page.locator(".row[data-state=pruned]").count() > 0
        assert f"({result['usage']['cached_tokens']} cached)" in page.inner_text("#totals")
        page.click("#to-winner")
        assert page.locator(".row.generate.winning").count() > 1
        assert page.text_content("#details .prose") == result["text"]


KILLED_WHILE_WRITING = """
import resource, signal
from scaffolding.testing import ScriptedWorker

signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
worker = ScriptedWorker("It is 1")
"""


@pytest.mark.parametrize("name", ["t.json", "t.html"])
def test_a_kill_while_a_trace_is_written_leaves_the_old_one(tmp_path, name):
    (tmp_path / "w.py").write_text(KILLED_WHILE_WRITING)
    (tmp_path / name).write_text("the old trace")
    command = [sys.executable, "-B", "-m", "scaffolding", "ask", "Q?", "--worker", "w.py:worker", "--trace", name]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == -signal.SIGXFSZ
    assert (tmp_path / name).read_text() == "the old trace"
