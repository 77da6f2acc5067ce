"""`--json-schema`, `--regex` and the JSON kinds on the command line."""

import json
from pathlib import Path

import pytest

from scaffolding import workers
from scaffolding.apps.cli.main import main
from scaffolding.testing import ScriptedWorker

REPLIES = ['{"city": "Bonn", "n": 0}', '{"city": "Köln", "n": 1}', '{"n": 1.0, "city": "Köln"}']


@pytest.fixture
def worker(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("schema.json").write_text('{"type": "object"}', encoding="utf-8-sig")
    worker = ScriptedWorker(REPLIES)
    monkeypatch.setattr(workers, "connect", lambda spec, **_: worker)
    return worker


@pytest.mark.parametrize(
    ("flags", "answer", "grammar"),
    [
        (["--json-schema", "schema.json"], '{"city":"Köln","n":1}', ('{"type":"object"}', None)),
        (["--regex", ".+", "--kind", "json:city"], '"Köln"', (None, ".+")),
    ],
)
def test_ask(worker, capsys, flags, answer, grammar):
    assert main(["ask", "Where?", "--controller", "vote(n=3)", "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == answer
    assert {(task.sampling.json_schema, task.sampling.regex) for task in worker.tasks} == {grammar}


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "cannot read bad.json"), (b"\xff", "not UTF-8"), (b"{", "not JSON"), (b" " * 200_001, "limit of 200,000")],
    ids=["missing", "binary", "malformed", "long"],
)
def test_a_bad_schema_file(worker, capsys, content, words):
    if content:
        Path("bad.json").write_bytes(content)
    assert main(["ask", "Where?", "--json-schema", "bad.json"]) == 2
    error = capsys.readouterr().err
    assert (words in error, "--json-schema" in error, worker.tasks) == (True, True, [])


def test_eval_grades_a_field_and_notices_a_changed_schema(worker, capsys):
    Path("q.jsonl").write_text(json.dumps({"question": "Where?", "answer": "Köln"}))
    command = ["eval", "q.jsonl", "--out", "out", "--controller", "vote(n=3)", "--json"]
    command += ["--json-schema", "schema.json", "--kind", "json:city"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["accuracy"] == 1
    Path("schema.json").write_text("{}")
    assert main(command) == 2
    assert "--json-schema was" in capsys.readouterr().err
