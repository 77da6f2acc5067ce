"""The flags that name workers."""

import argparse
import json
import sys

import pytest

from scaffolding import Capabilities, Score, workers
from scaffolding.apps import options
from scaffolding.apps.cli.main import main
from scaffolding.apps.terminal import without_credentials
from scaffolding.controllers.reasoning.cascade import Cascade
from scaffolding.testing import ScriptedWorker

URL = "http://127.0.0.1:8000/v1"


class Late(ScriptedWorker):
    """Like a remote worker, it knows what it can do only once it has started."""

    capabilities = Capabilities()

    def __init__(self, **able):
        super().__init__("It is 4")
        self._able = able

    async def start(self):
        self.capabilities = Capabilities(**self._able)

    async def score(self, task):
        return Score(value=1)


def test_each_flag_reaches_only_the_workers_that_take_it(monkeypatch):
    connected = {}

    def connect(spec, **options):
        connected[spec] = options
        return Late(generate=True, score=True) if ":" in spec else ScriptedWorker("It is 4")

    monkeypatch.setattr(workers, "connect", connect)
    specs = f"--worker local --worker {URL} --worker trtllm:m --worker triton://127.0.0.1/m --reward {URL}/r"
    flags = "--device cpu --dtype float16 --model m --profile vllm --reward-model r --controller best_of_n"
    assert main(["ask", "Q", *specs.split(), *flags.split()]) == 0
    assert connected == {
        "local": {"device": "cpu", "dtype": "float16"},
        URL: {"model": "m", "profile": "vllm"},
        "trtllm:m": {"dtype": "float16"},
        "triton://127.0.0.1/m": {},
        f"{URL}/r": {"reward": True, "model": "r"},
    }


@pytest.mark.parametrize(
    "flags",
    [
        "--model m",
        "--profile vllm",
        f"--model m --reward {URL}",
        f"--reward-model r --worker {URL}",
        f"--device cpu --worker {URL}",
        "--dtype float16 --worker a.py:b",
    ],
)
def test_a_flag_that_applies_to_no_worker_is_refused(monkeypatch, capsys, flags):
    monkeypatch.setattr(workers, "connect", lambda *_, **__: pytest.fail("a worker was made"))
    assert main(["ask", "Q", *flags.split()]) == 2
    assert f"{flags.split()[0]} applies only to" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["ask", "Q"], ["serve", "--port", "0"]])
@pytest.mark.parametrize(("able", "advice"), [("score", "cannot generate"), ("generate", "cannot score")])
def test_a_remote_workers_role_is_checked_after_it_starts(monkeypatch, capsys, command, able, advice):
    monkeypatch.setattr(workers, "connect", lambda *_, **__: Late(**{able: True}))
    assert main([*command, "--worker", URL, "--reward", URL]) == 2
    assert advice in capsys.readouterr().err


def test_a_worker_from_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = tmp_path / "mine.py"
    file.write_text("from scaffolding.testing import ScriptedWorker\nworker = ScriptedWorker('It is 4')")
    assert main(["ask", "Q", "--json", "--worker", f"{file}:worker"]) == 0
    assert json.loads(capsys.readouterr().out)["answer"] == "4"
    assert main(["ask", "Q", "--worker", f"{file}:ScriptedWorker"]) == 2
    assert "must be an instance of Worker" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["http://me:hunter2@{}", "http://me:a/b@hunter2@{}", "http://{}?key=hunter2"])
def test_credentials_in_a_url_are_never_printed(monkeypatch, capsys, url):
    url = url.format("127.0.0.1:8000/v1")
    assert without_credentials(f"Loading {url} now") == f"Loading {URL} now"
    monkeypatch.setattr(workers, "connect", lambda spec: ScriptedWorker("It is 4"))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["ask", "Q", "--worker", url]) == 0
    with pytest.raises(SystemExit):
        main(["ask", "Q", url])
    printed = "".join(capsys.readouterr())
    assert (printed.count(URL), "hunter2" in printed) == (2, False)


@pytest.fixture
def connected(monkeypatch):
    """Every `connect`, in order. The worker "big" says 9, "wise" prefers 2, and the others count up."""
    calls = []

    def connect(spec, **options):
        calls.append((spec, options))

        def script(task):
            if task.prompt.question != "Q":
                return "Yes" if ("is 2" if spec == "wise" else "is 1") in task.prompt.question else "No"
            return "It is 9" if spec == "big" else f"It is {task.path[0]}"

        return ScriptedWorker(script)

    monkeypatch.setattr(workers, "connect", connect)
    return calls


def models(flags):
    parser = argparse.ArgumentParser()
    options.add_worker_flags(parser)
    return options.models_from(parser.parse_args(flags.split()))


@pytest.mark.parametrize(
    ("reward", "answer", "loads"), [("judge", "1", 1), ("judge:small", "1", 1), ("judge:wise", "2", 2)]
)
def test_a_judge_as_the_reward(connected, capsys, reward, answer, loads):
    assert main(["ask", "Q", "--json", "--worker", "small", "--reward", reward, "--controller", "best_of_n(n=3)"]) == 0
    assert (json.loads(capsys.readouterr().out)["answer"], len(connected)) == (answer, loads)


def test_a_role_reaches_the_controller(connected):
    with models("--worker small --role strong=big").scaffold() as scaffold:
        assert scaffold.run_sync(Cascade(n=2), "Q").answer == "9"


def test_roles_and_judges_get_their_own_flags(connected):
    roles = f"--role a={URL}?k=v --role-model a=x --role b=big --role b=trtllm:m --role c=big"
    made = models(f"--worker {URL} --model m --profile vllm --reward judge:{URL} --reward-model r {roles} --device cpu")
    assert connected == [
        (URL, {"model": "m", "profile": "vllm"}),
        (URL, {"model": "r"}),
        (f"{URL}?k=v", {"model": "x"}),
        ("big", {"device": "cpu"}),
        ("trtllm:m", {}),
    ]
    assert {name: len(pool) for name, pool in made.roles.items()} == {"a": 1, "b": 2, "c": 1}


@pytest.mark.parametrize("spec", ["replay:x.jsonl", "replay:runs.py:old", "replay:x.py"])
def test_a_recording_is_not_taken_for_a_users_file(connected, spec):
    models(f"--worker {spec} --reward {spec}")
    assert connected == [(spec, {"reward": True}), (spec, {})]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--role big", "NAME=SPEC"),
        (f"--role {URL}?key=hunter2", "NAME=SPEC"),
        ("--role strong=", "NAME=SPEC"),
        ("--role reward=big", "set with --reward"),
        ("--role strong=big --role-model strong=m", "applies only to"),
        (f"--role strong={URL} --model m", "applies only to"),
        ("--reward judge:", "after the colon"),
        ("--reward judge --reward-model m", "applies only to"),
    ],
)
def test_mistakes_in_roles_and_judges_are_named_before_loading(connected, capsys, flags, advice):
    assert main(["ask", "Q", *flags.split()]) == 2
    message = capsys.readouterr().err
    assert (advice in message, "hunter2" in message, connected) == (True, False, [])
