"""The benchmarks use private names, so a change elsewhere can break one. These run at a size that measures nothing."""

import runpy
import sys
from xml.etree import ElementTree

import pytest

from scaffolding.apps.bench.shapes import SHAPES

from tests.support import ROOT, SMOL

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
NAMES = {path.stem for path in (ROOT / "benchmarks").glob("*.py")}


def load(name):
    return runpy.run_path(str(ROOT / "benchmarks" / f"{name}.py"))


@pytest.mark.parametrize("name", sorted(NAMES - {"families"}))  # Loading that one takes the process offline.
def test_its_imports_still_exist(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")  # as when it is run as a script
    assert load(name)["__doc__"]


def test_the_simulated_job_takes_its_lower_bound_when_everything_fits():
    admission, job = load("admission"), [[300, 500], [400, 20]]
    seconds, _, recomputed, _ = admission["simulate"](job, 10_000).split(", ")
    assert float(seconds.removesuffix(" s")) == pytest.approx(admission["lower_bound"](job, 10_000), abs=0.06)
    assert recomputed == "0.0% recomputed"


@pytest.mark.slow
def test_early_stop_compares_the_two_votes(monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "135M", SHAPES["135M"] | TINY | HEADS)
    flags = "--shape 135M --device cpu --questions 2 --n 8 --tokens 1"
    monkeypatch.setattr(sys, "argv", ["early_stop", *flags.split()])
    load("early_stop")["main"]()
    adaptive, vote, ratios = capsys.readouterr().out.splitlines()[-3:]
    assert adaptive.endswith("4.0 samples read") and vote.endswith("8.0 samples read")
    assert ratios.startswith("time ratio")


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "family"), [("135M", "llama"), ("30B-A3B", "qwen3_moe")])
def test_structured_writes_a_checkpoint_of_the_shapes_family(shape, family, monkeypatch, tmp_path):
    experts = {"num_experts": 8, "moe_intermediate_size": 8, "vocab_size": 1}
    monkeypatch.setitem(SHAPES, shape, SHAPES[shape] | TINY | HEADS | experts)
    load("structured")["save_random"](str(tmp_path), shape, SMOL, fill=True)
    assert f'"model_type": "{family}"' in (tmp_path / "config.json").read_text()


def test_the_chart_draws_each_time_over_the_floor():
    jobs = [
        {"workload": "one", "seconds": 3.0, "compared": {"floor": 2.0, "unshared": 4.0}},
        {"workload": "tree", "seconds": 1.0, "compared": {}},
    ]
    svg = ElementTree.fromstring(load("chart")["chart"]([{"model": "random <8B>", "measurements": jobs}]))
    assert [text.text for text in svg.findall("{*}text")][:3] == ["<8B> one", "1.50 (2.00)", "the floor"]
    assert [bar.get("width") for bar in svg.findall("{*}rect[@height='18']")] == ["220", "165", "110"]
