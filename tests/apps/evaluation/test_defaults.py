"""An evaluation goes on under the defaults that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from scaffolding import Sampling, workers
from scaffolding.testing import ScriptedWorker

from tests.apps.evaluation.helpers import right, sheet, stored
from tests.apps.mock_server import mock_server
from tests.support import ROOT, need_module
from tests.support.recordings import row, written

THEN = {"max_tokens": 1024, "temperature": 0.8, "top_p": 1.0, "top_k": 0}


def settings():
    return json.loads(Path("out/evaluation.json").read_text())


def old_folder(**flags):
    """The first release wrote this folder: a vote of two on two sums, where the second thought ran past its limit."""
    shutil.copytree(ROOT / "tests/fixtures/evaluation-v1-thinking", "out")
    content = settings()
    content["flags"] |= {"worker": ["some/model"], **flags}
    Path("out/evaluation.json").write_text(json.dumps(content))
    return {"methods": ["vote(n=2)"]}


def options_of(worker):
    return [{name: getattr(task.sampling, name) for name in task.sampling.model_fields_set} for task in worker.tasks]


@pytest.mark.parametrize(
    "typed", [(), ("--max-tokens", "1024", "--temperature", "0.8", "--top-p", "1", "--top-k", "0", "--min-p", "0")]
)
def test_an_old_folder_is_extended_under_the_old_defaults(evaluate, typed):
    methods, before = [*old_folder()["methods"], "sample"], settings()
    for limit, flags in ("3", typed), ("4", ()):
        done = evaluate("--worker", "some/model", "--limit", limit, *flags, methods=methods)
        assert done.status == 0
        assert {THEN.items() <= options.items() for options in options_of(done.worker)} == {True}
    assert "began with: --max-tokens 1024 --temperature 0.8 --top-p 1.0 --top-k 0." in done.err
    assert settings() == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--max-tokens", "32768"), "--max-tokens was 1024 and is now 32768"),
        (("--top-k", "20"), "--top-k was 0 and is now 20"),
        (("--no-thinking",), "--thinking was not set and is now False"),
    ],
)
def test_an_old_folder_refuses_other_values(evaluate, flags, cause):
    done = evaluate("--worker", "some/model", *flags, **old_folder())
    assert (done.status, done.worker.tasks) == (2, [])
    assert cause in done.err


def test_an_old_folder_keeps_the_values_that_it_was_given(evaluate):
    options = old_folder(temperature=0.3, max_tokens=50)
    assert "--temperature was 0.3 and is now not set" in evaluate("--worker", "some/model", **options).err
    done = evaluate("--worker", "some/model", "--temperature", "0.3", "--max-tokens", "50", **options)
    assert (THEN | {"temperature": 0.3, "max_tokens": 50}).items() <= options_of(done.worker)[0].items()


def test_the_cut_offs_of_an_old_folder_are_unknown_and_its_thoughts_are_shown_apart(evaluate):
    options, flags = old_folder(), ("--worker", "some/model", "--limit")
    assert evaluate(*flags, "2", **options).runs[0]["cut_off"] is None
    assert [(each["cut_off"], each["text"]) for each in sheet()] == [("", "It is 1"), ("", "")]
    assert sheet()[0]["thought"] == "Easy."
    assert "unknown" in evaluate(*flags, "2", as_json=False, **options).out
    assert "<td>unknown</td>" in Path("out/report.html").read_text(encoding="utf-8")

    done = evaluate(*flags, "3", as_json=False, script="so " * 2000, **options)
    assert "at least 2" in done.out
    assert "2 of 2 samples were cut off at a limit on tokens. Raise --max-tokens" in done.err
    assert "For 2 questions from an earlier release, cut-offs were not counted." in done.err
    assert [each["cut_off"] for each in sheet()] == ["", "", "2"]


@pytest.mark.parametrize(
    ("owner", "sent"),
    [
        ("vllm", THEN | {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("somebody", {"max_tokens": 1024, "temperature": 0.8, "top_p": None, "presence_penalty": None}),
    ],
)
def test_a_server_gets_what_the_first_release_sent_it(evaluate, owner, sent):
    need_module("aiohttp")
    with mock_server("It is 3", owned_by=owner) as server:
        done = evaluate("--worker", server.url, "--limit", "3", script=None, **old_folder(worker=[server.url]))
    assert done.status == 0
    assert {name: server.bodies[-1].get(name) for name in sent} == sent


def test_the_judge_of_an_old_folder_keeps_its_limit(evaluate):
    def script(task):
        return "Hm " * 3000 + "\nYes" if task.prompt.question.startswith("Judge") else right(task)

    old_folder(reward="judge")
    done = evaluate("--worker", "some/model", "--reward", "judge", "--limit", "1", script=script, methods=["best_of_n"])
    assert max(task.sampling.max_tokens for task in done.worker.tasks if "Judge" in task.prompt.question) == 1024


def test_a_replay_in_an_old_folder_stays_whole_beside_a_live_model_with_the_old_limit(evaluate, monkeypatch):
    samples = [{"text": f"It is {answer}", "tokens": 5000} for answer in (1, 2)]
    written(Path(), row(*samples, question="What is 0 + 1?"))
    live, connect = ScriptedWorker(right), workers.connect
    monkeypatch.setattr(workers, "connect", lambda spec: connect(spec) if spec.startswith("replay:") else live)
    old_folder(worker=["replay:samples.jsonl"])
    flags = "--worker", "replay:samples.jsonl", "--role", "strong=large", "--limit", "1"
    options = {"script": None, "methods": ["cascade(n=2)"]}
    assert "--max-tokens was not set and is now 1024" in evaluate(*flags, "--max-tokens", "1024", **options).err
    assert evaluate(*flags, **options).status == 0
    assert (stored()[-1]["cut_off"], stored()[-1]["usage"]["completion_tokens"] > 10_000) == (0, True)
    assert {task.sampling.max_tokens for task in live.tasks} == {1024}


@pytest.fixture
def models(monkeypatch):
    """Call it with each worker spec's defaults. It returns the workers."""

    def models(**defaults):
        made = {spec: ScriptedWorker(right) for spec in defaults}
        for spec, worker in made.items():
            worker.capabilities = worker.capabilities.model_copy(update={"defaults": Sampling(**defaults[spec])})
        monkeypatch.setattr(workers, "connect", made.__getitem__)
        return made

    return models


def test_a_new_folder_stores_its_defaults_and_restores_those_that_change(evaluate, models):
    def run(limit, *flags, **defaults):
        worker = models(m=defaults)["m"]
        done = evaluate("--worker", "m", "--limit", limit, *flags, script=None)
        assert done.status == 0, done.err
        return options_of(worker), done.err

    assert run("1", temperature=0.6, top_k=20)[0] == [{}]
    assert {"max_tokens": 32768, "temperature": 0.6, "top_k": 20}.items() <= settings()["defaults"]["generator"].items()
    assert "--max-tokens 32768 --temperature 0.6 --top-k 20" in Path("out/report.html").read_text(encoding="utf-8")
    assert run("2", temperature=0.6, top_k=20)[0] == [{}]
    sent, said = run("3", temperature=1.0, top_k=20, max_tokens=100)
    assert sent == [{"temperature": 0.6, "max_tokens": 32768}]
    assert "began with: --max-tokens 32768 --temperature 0.6." in said
    assert run("4", "--top-k", "20", temperature=0.6, top_k=20)[0] == [{"top_k": 20}]
    assert run("5", temperature=0.6, top_k=5)[0] == [{"top_k": 20}]
    assert "--temperature was 0.6 and is now 0.8" in evaluate("--worker", "m", "--temperature", "0.8").err


def test_a_checkpoint_whose_generation_config_changes_samples_as_before(evaluate):
    from tests.support.reciter import save_reciter

    folder = save_reciter(Path("model"), "It is 1", "So 2", generation={"do_sample": True, "temperature": 0.6})
    flags, options = ("--worker", "model", "--seed", "1", "--limit"), {"script": None, "methods": ["vote(n=16)"]}
    assert evaluate(*flags, "2", out="whole", **options).status == evaluate(*flags, "1", **options).status == 0
    assert settings()["defaults"]["generator"] == {"max_tokens": 8192, "temperature": 0.6, "top_p": 1, "top_k": 0}
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"top_p": 0.1}))
    assert "began with: --top-p 1.0." in evaluate(*flags, "2", **options).err
    [unbroken] = [line["correct_samples"] for line in stored("whole") if line["index"] == 1]
    assert 0 < stored()[1]["correct_samples"] == unbroken < 16


def test_a_changed_default_that_roles_did_not_share_is_refused(evaluate, models):
    flags = "--worker", "m", "--role", "strong=large", "--limit"
    models(m={"temperature": 0.6}, large={"temperature": 0.7})
    assert evaluate(*flags, "1", script=None).status == 0
    models(m={"temperature": 0.6}, large={"temperature": 1.0})
    done = evaluate(*flags, "2", script=None)
    assert (done.status, len(stored())) == (2, 1)
    assert "The default --temperature of the strong was 0.7" in done.err


@pytest.mark.parametrize(
    "flags",
    [
        ("--thinking",),
        ("--no-thinking",),
        ("--reasoning-effort", "low"),
        ("--chat-template-kwargs", '{"a": 1}'),
        ("--system", "Be brief."),
        ("--stop", r"\n\n"),
        ("--top-k", "3"),
        ("--min-p", "0.1"),
        ("--repetition-penalty", "1.1"),
        ("--presence-penalty", "1"),
        ("--frequency-penalty", "1"),
    ],
    ids=lambda flags: flags[0],
)
def test_each_control_must_stay_as_it_was(evaluate, flags):
    assert evaluate("--limit", "1", *flags).status == 0
    assert evaluate("--limit", "2", *flags).asked == [1]
    assert f"{flags[0].replace('no-', '')} was " in evaluate("--limit", "3").err
    assert len(stored()) == 2


def test_text_for_the_model_is_never_a_file_or_a_url(evaluate):
    texts = "--system", "See https://me:pw@host/a?b=<i>c</i>", "--stop", "missing.py:name", "--stop", "replay:\\n"
    assert evaluate("--limit", "1", *texts, "--chat-template-kwargs", '{"b": "x://y?z", "a": 1}').status == 0
    assert evaluate("--limit", "2", *texts, "--chat-template-kwargs", '{"a":1,"b":"x://y?z"}').asked == [1]
    assert settings()["files"] == {}
    assert (settings()["flags"]["system"], settings()["flags"]["stop"]) == (texts[1], ["missing.py:name", "replay:\n"])
    assert "https://me:pw@host/a?b=&lt;i&gt;c&lt;/i&gt;" in Path("out/report.html").read_text(encoding="utf-8")
