"""Evaluations and recordings refuse to mix two models."""

import json
import shutil
from pathlib import Path

import pytest

from scaffolding import workers
from scaffolding.apps.cli.main import main

from tests.apps.evaluation.helpers import evaluate_fixture, right, stored  # noqa: F401
from tests.support import ROOT
from tests.support.identified import Identified
from tests.support.models import edit_weights

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def weights(monkeypatch):
    """Each worker spec has the weights that this dict gives it, or else weights of its own name."""
    held = {}
    monkeypatch.setattr(
        workers, "connect", lambda spec, **_: Identified(held.get(spec, spec), "Yes." if spec == "j" else right)
    )
    return held


@pytest.fixture
def ask(evaluate, capsys):
    def ask(*flags):
        return main(["ask", "What is 0 + 1?", "--controller", "vote(n=2)", *flags]), capsys.readouterr().err

    return ask


def rows(path="r.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_overwritten_weights_are_refused_and_moved_ones_resume(evaluate, ask, small):
    def resumed(folder, limit):
        return evaluate("--worker", folder, "--max-tokens", "2", "--limit", limit, "--record", "r.jsonl", script=None)

    shutil.copytree(small[0], "model")
    assert resumed("model", "1").status == 0
    moved = Path("model").rename("moved")
    assert (resumed("moved", "2").status, len(stored()), len(rows())) == (0, 2, 2)
    edit_weights(moved, lambda tensors: tensors["model.norm.weight"][0].add_(0.01))
    for limit in "2", "3":  # Even a finished folder must not report for weights that never ran.
        ended = resumed("moved", limit)
        assert (ended.status, len(stored())) == (2, 2)
        assert "the generator has changed (weights sha256:" in ended.err
    status, err = ask("--worker", "moved", "--record", "r.jsonl")
    assert (status, len(rows()), "holds another model's work: the generator" in err) == (2, 2, True)


@pytest.mark.parametrize(("spec", "role"), [("m", "generator"), ("j", "reward"), ("s", "strong")])
def test_each_role_is_held_to_its_model(evaluate, weights, spec, role):
    flags = "--worker", "m", "--reward", "judge:j", "--role", "strong=s", "--limit"
    options = {"script": None, "methods": ["best_of_n(n=2)"]}
    assert evaluate(*flags, "1", **options).status == 0
    weights[spec] = "retrained"
    ended = evaluate(*flags, "2", **options)
    assert (ended.status, len(stored())) == (2, 1)
    assert f"the {role} has changed (weights '{spec}' became 'retrained')" in ended.err

    settings = json.loads(Path("out/evaluation.json").read_text())
    del settings["models"][role]
    Path("out/evaluation.json").write_text(json.dumps(settings))
    assert evaluate(*flags, "2", **options).status == 0


def test_a_pool_of_two_models_is_refused(evaluate, ask, weights):
    pool = "--worker", "a", "--worker", "b"
    for err in ask(*pool)[1], evaluate(*pool, script=None).err:
        assert "The replicas of the generator run different models" in err
    weights["b"] = "a"
    assert ask(*pool)[0] == evaluate(*pool, script=None).status == 0


def test_a_second_model_is_not_recorded_even_if_it_has_no_identity(ask):
    for name, answer in ("a.py", 1), ("b.py", 2):
        Path(name).write_text(f"from scaffolding.testing import ScriptedWorker\nw = ScriptedWorker('{answer}')")
    statuses = [ask("--worker", f"{name}.py:w", "--record", "r.jsonl")[0] for name in "aba"]
    assert (statuses, len(rows())) == ([0, 2, 0], 2)


def test_scores_of_two_rewards_never_share_a_file(ask, weights):
    Path("r.py").write_text("def one(candidate): return 1\ndef two(candidate): return 2")
    flags = "--controller", "best_of_n(n=1)", "--record", "r.jsonl"
    assert ask(*flags, "--reward", "r.py:one")[0] == ask(*flags)[0] == 0
    assert "the reward has changed (name 'one' became 'two')" in ask(*flags, "--reward", "r.py:two")[1]
    assert [row["samples"][0].get("score") for row in rows()] == [1, None]


def test_files_of_the_first_release_take_the_first_model_that_adds_to_them(evaluate, ask, weights):
    shutil.copytree(FIXTURES / "evaluation-v1", "out")
    shutil.copy(FIXTURES / "recording-v1.jsonl", "r.jsonl")
    for limit, status in ("4", 0), ("5", 2):
        assert evaluate("--worker", "some/model", "--limit", limit, script=None).status == status
        assert ask("--worker", "some/model", "--record", "r.jsonl")[0] == status
        weights["some/model"] = "retrained"


def test_files_that_hold_identities_open_resume_and_replay(evaluate, weights):
    shutil.copytree(FIXTURES / "evaluation-v1-models", "out")
    shutil.copy(FIXTURES / "recording-v1-models.jsonl.gz", "r.jsonl.gz")
    options = {"script": None, "methods": ["vote(n=2)"]}
    flags = "--worker", "m", "--record", "r.jsonl.gz", "--limit"
    [run] = evaluate(*flags, "3", **options).runs
    assert (run["accuracy"], run["failed_tokens"], run["completion_tokens"]) == (1, 3, 21)
    replayed = evaluate("--worker", "replay:r.jsonl.gz", file="r.jsonl.gz", out="again", **options)
    assert (replayed.runs[0]["questions"], replayed.runs[0]["accuracy"]) == (3, 1)
    weights["m"] = "retrained"
    assert "weights 'm' became 'retrained'" in evaluate("--worker", "m", **options).err
    assert "weights 'm' became 'retrained'" in evaluate(*flags, "3", out="new", **options).err
