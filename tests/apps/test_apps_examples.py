"""Every example, run as a script on a real model."""

import ast
import re
import runpy
import sys
from importlib import import_module

import pytest

from support import ROOT, SMOL

EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))
EASY = "What is 2 + 2?"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        """In this process, which spares each example the import of torch."""
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_help_a_test_and_only_public_names(name, run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(name, "--help")
    assert "--seed" in capsys.readouterr().out
    assert f"test_{name}" in globals()
    for node in ast.walk(ast.parse((ROOT / "examples" / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("scaffolding"):
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def test_vote(run):
    votes, answer, reuse = run("vote", EASY, "--model", SMOL, "-n", "4", "--max-tokens", "24").splitlines()
    votes = ast.literal_eval(votes.removeprefix("Votes: "))
    assert len(votes) == 4
    assert answer == f"Answer: {max(filter(None, votes), key=votes.count)}"
    reused, total = map(int, re.findall(r"\d+", reuse))
    assert reused > total / 2


def test_best_of_n(run):
    *samples, best = run("best_of_n", "--model", SMOL, "-n", "4", "--max-tokens", "20").splitlines()
    assert len(samples) == 4
    assert best == "Best: " + max(samples, key=lambda line: float(line.split()[0]))
    assert float(best.split()[1]) > 0


def test_search(run):
    out = run("search", "--model", SMOL, "-n", "4", "--step-tokens", "4", "--max-tokens", "12")
    reward, steps = re.search(r"Reward: (\S+) after (\d+) steps", out).groups()
    assert float(reward) > 0.9
    assert int(steps) > 4


def test_own_controller(run):
    out = run("own_controller", EASY, "--model", SMOL, "--max-tokens", "24")
    votes = ast.literal_eval(re.search(r"Votes: (.*)", out)[1])
    answer, samples = re.search(r"Answer: (.*), from (\d+) samples", out).groups()
    assert answer in votes
    assert (votes, samples) == ([answer, answer], "2") or (len(votes), samples) == (6, "8")


def test_own_worker(run):
    single, vote = map(int, re.findall(r"(\d+) of 100 right", run("own_worker")))
    assert 35 < single < 65 < vote
