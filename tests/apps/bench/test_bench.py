"""`scaffolding bench` on a tiny shape. These check what is counted and reported, and never a speed."""

import gc
import json
import random
import weakref
from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM

from scaffolding import ConfigError, workers
from scaffolding.apps.bench import workloads
from scaffolding.apps.bench.gpu_utilization import busy_fraction
from scaffolding.apps.bench.report import Percentiles
from scaffolding.apps.bench.shapes import SHAPES
from scaffolding.apps.bench.workloads import WORKLOADS, Workload, from_file
from scaffolding.apps.cli.main import main
from scaffolding.testing import ScriptedWorker
from scaffolding.workers.engine.runner.base import ModelRunner

from tests.support.models import CORPUS, set_overlap, small_tokenizer

TINY = {
    "vocab_size": 2048,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The benchmark calls `gc.collect` between engines. Freezing keeps it from walking the whole test process."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(workloads, "_TOKEN_IDS", range(1001, TINY["vocab_size"], 2))
    monkeypatch.setitem(SHAPES, "135M", SHAPES["135M"] | TINY)
    monkeypatch.setitem(WORKLOADS, "vote", Workload("vote", workloads._random_questions(2, 70, 6), samples=4))
    monkeypatch.setitem(
        WORKLOADS, "tree", Workload("tree", workloads._random_questions(2, 20, 12, text=True), samples=8, step_tokens=4)
    )


@pytest.fixture
def bench(tiny, capsys):
    def bench(*flags, status=0):
        local = [] if "--worker" in flags else ["--device", "cpu"]
        code, captured = main(["bench", "--repeats", "1", *local, *map(str, flags)]), capsys.readouterr()
        assert code == status, captured.err
        return captured.err if status else json.loads(captured.out) if "--json" in flags else captured.out

    return bench


def test_a_job_and_its_comparisons(bench):
    report = bench("--workload", "vote", "--compare", "floor", "generate", "unshared", "uncached", "--json")
    (vote,) = report["measurements"]
    # Each prompt is prefilled once without its last token, which each sample's first decode step feeds.
    computed = 2 * 69 + 8
    assert vote["usage"] == {
        "samples": 8,
        "prompt_tokens": 560,
        "cached_tokens": 560 - computed,
        "completion_tokens": 48,
        "speculated_tokens": 0,
        "reward_tokens": 0,
    }
    assert vote["tokens_per_second"] == pytest.approx(48 / vote["seconds"])
    assert 0 < vote["first_token"]["p50"] <= vote["latency"]["p99"] <= vote["seconds"]
    assert vote["compared"].keys() == {"floor", "generate", "unshared", "uncached"} and all(vote["compared"].values())
    assert report["peak_memory_bytes"] > vote["peak_cache_bytes"] > 0


def test_a_recording_is_forced_through_the_model_and_drafted_from_afresh(bench, monkeypatch, tmp_path, steps):
    set_overlap(monkeypatch, True)
    texts = [CORPUS[0], "Then the storm came. " + CORPUS[0], "Yes."]
    row = {"question": "The boat?", "samples": [{"text": text} for text in ["", *texts]]}
    (tmp_path / "sea.jsonl").write_text(json.dumps(row))
    (tokenizer := small_tokenizer()).save_pretrained(tmp_path)
    flags = "--recording", tmp_path / "sea.jsonl", "--tokenizer", tmp_path, "--compare", "unspeculated", "floor"
    (job,) = bench(*flags, "--speculation", "on", "--repeats", 3, "--json")["measurements"]
    prompt, *samples = tokenizer([row["question"], *texts], add_special_tokens=False)["input_ids"]
    sequences = {sequence for step in steps for sequence in step.decode_batch.sequences}
    written = [
        each.tokens[len(prompt) :].tolist() for each in sequences if each.tokens[: len(prompt)].tolist() == prompt
    ]
    assert sorted(written) == sorted(samples * 6)
    assert 0.1 < job["usage"]["speculated_tokens"] / job["usage"]["completion_tokens"] < 0.5
    unspeculated = steps[-len(samples[1]) :]
    assert [step.tokens.tolist() for step in unspeculated[-3:]] == [[token] for token in samples[1][-4:-1]]
    assert job["compared"]["unspeculated"] and job["compared"]["floor"] is None


def test_hidden_lengths_are_generated_exactly_and_the_scheduler_never_sees_them(bench, monkeypatch, steps):
    monkeypatch.setattr(workloads, "_RECORDED_LENGTHS", [range(5, 21), range(30, 14, -1)])
    (hidden,) = bench("--workload", "hidden", "--cache-tokens", 700, "--json")["measurements"]
    assert hidden["usage"]["completion_tokens"] == 200 + 360
    sequences = {sequence for step in steps for sequence in step.decode_batch.sequences}
    timed = [each for each in sequences if len(each.tokens) > 256 + 4]  # The warm-up writes 4 tokens.
    assert sorted(len(each.tokens) - 256 for each in timed) == sorted([*range(5, 21), *range(15, 31)])
    seen = {(each.max_length, each.sampling.max_tokens, each.sampling.ignore_eos) for each in timed}
    assert seen == {(700, 700, False)}


@pytest.mark.slow
def test_experts_with_fewer_layers_and_adapters(bench, monkeypatch, steps):
    experts = {"num_hidden_layers": 3, "head_dim": 16, "num_experts": 8, "moe_intermediate_size": 16}
    monkeypatch.setitem(SHAPES, "30B-A3B", SHAPES["30B-A3B"] | TINY | experts)
    flags = "--workload", "vote", "--shape", "30B-A3B", "--layers", 2, "--compare", "adapters", "generate", "floor"
    report = bench(*flags, "--json")
    compared = report["measurements"][0]["compared"]
    assert report["model"] == "random 30B-A3B with 2 layers"
    assert compared["adapters"] and compared["generate"] and compared["floor"] is None
    assert len({sequence.sampling.adapter for step in steps for sequence in step.decode_batch.sequences} - {None}) == 8


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["9B", "35B-A3B"])
def test_a_beam_search_on_a_hybrid_computes_each_token_once(shape, bench, monkeypatch):
    # This is seeded, since texts that happen to begin alike part where no state was kept, which costs a token.
    monkeypatch.setattr("scaffolding.apps.bench.runner.random", SimpleNamespace(Random=lambda: random.Random(0)))
    monkeypatch.setattr("scaffolding.scaffold.secrets", SimpleNamespace(randbits=lambda _: 0))
    heads = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_experts": 8}
    monkeypatch.setitem(SHAPES, shape, SHAPES[shape] | TINY | {key: heads[key] for key in heads.keys() & SHAPES[shape]})
    flags = "--workload", "vote", "tree", "--json"
    vote, tree = bench(*flags, "--shape", shape, "--layers", 4, "--compare", "floor")["measurements"]
    _, dense = bench(*flags)["measurements"]
    assert bool(vote["compared"]["floor"]) == (shape == "9B")
    assert vote["recomputed_tokens"] == tree["recomputed_tokens"] == 0
    assert tree["usage"]["cached_tokens"] == dense["usage"]["cached_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "flags"), [("20B", ["--weights-format", "mxfp4"]), ("26B-A4B", [])])
def test_the_shapes_with_windows_run_on_the_engine_beside_generate(shape, flags, bench, monkeypatch):
    sizes = {"head_dim": 16, "global_head_dim": 32, "num_experts": 8, "num_local_experts": 8, "sliding_window": 8}
    monkeypatch.setitem(SHAPES, shape, SHAPES[shape] | TINY | {key: sizes[key] for key in sizes.keys() & SHAPES[shape]})
    report = bench("--workload", "vote", "--shape", shape, *flags, "--compare", "generate", "floor", "--json")
    compared = report["measurements"][0]["compared"]
    assert compared["generate"] and compared["floor"] is None


@pytest.mark.slow
def test_fp8_flags_reach_the_engine_beside_a_cache_size(bench, monkeypatch):
    from scaffolding.workers.engine import client

    loaded, load = [], client.load
    monkeypatch.setattr(client, "load", lambda args, *rest: loaded.append(args.precision) or load(args, *rest))
    for more in [], ["--cache-tokens", "999"]:
        bench("--workload", "one", "--quantization", "fp8", "--kv-cache-dtype", "fp8", *more)
    assert loaded == [{"quantization": "fp8", "kv_cache_dtype": "fp8"}] * 2


def test_quantized_weights_beside_an_unquantized_baseline(bench):
    report = bench("--workload", "vote", "--weights-format", "int4", "--compare", "floor", "generate", "--json")
    assert report["model"] == "random 135M in int4" and all(report["measurements"][0]["compared"].values())
    assert "the 135M shape has none" in bench("--weights-format", "mxfp4", status=2)


def test_each_comparison_loads_only_once_the_engine_before_it_is_freed(bench, monkeypatch):
    alive, counts, start, load = weakref.WeakSet(), [], ModelRunner.__init__, AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        ModelRunner, "__init__", lambda self, *a: counts.append(len(alive)) or alive.add(self) or start(self, *a)
    )
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda *a, **k: counts.append(len(alive)) or load(*a, **k)
    )
    bench("--workload", "vote", "--compare", "adapters", "generate")
    assert counts == [0, 0, 0]


def test_a_tree_scores_each_token_once_and_its_weights_can_be_kept(bench, tmp_path):
    (tree,) = bench("--workload", "tree", "--weights-dir", tmp_path, "--json")["measurements"]
    usage = tree["usage"]
    assert (usage["samples"], usage["completion_tokens"], list(tree["compared"])) == (48, 192, ["best_of_n"])
    assert usage["prompt_tokens"] - usage["cached_tokens"] == 2 * 19 + 48
    # The PRM reads the steps, their tags and the questions.
    assert 192 * 0.9 < usage["reward_tokens"] < 192 + 48 * 2 + 2 * 60
    table = bench("--workload", "vote", "--worker", tmp_path / "random-135M", "--cache-tokens", 90)
    assert "random-135M" in table.replace("\n", "") and "tokens/s" in table


def test_power_smc_is_timed_beside_a_vote_and_its_forks_compute_nothing_again(bench, monkeypatch):
    smc = Workload("smc", workloads._random_questions(1, 20, 70), samples=4, power_smc=True)
    monkeypatch.setitem(WORKLOADS, "smc", smc)
    (measured,) = bench("--workload", "smc", "--json")["measurements"]
    usage = measured["usage"]
    assert (usage["samples"], usage["completion_tokens"], list(measured["compared"])) == (8, 280, ["vote"])
    assert usage["prompt_tokens"] - usage["cached_tokens"] == 19 + 8


def test_any_worker_can_be_timed_but_not_compared(bench, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(
        "from scaffolding.testing import ScriptedWorker\nfull, short = ScriptedWorker('a ' * 9), ScriptedWorker('a')"
    )
    report = bench("--workload", "vote", "--worker", f"{script}:full", "--json")
    assert (report["model"], report["hardware"]) == ("ScriptedWorker", None)
    assert "asks for" in bench("--workload", "vote", "--worker", f"{script}:short", status=1)
    assert "embedded engine" in bench("--worker", f"{script}:full", "--compare", "floor", status=2)


@pytest.mark.parametrize(
    "flags", [["--repeats", 0], ["--compare", "idle"], ["--worker", "x", "--shape", "8B"], ["--dataset", "absent"]]
)
def test_mistakes(bench, flags):
    assert "Traceback" not in bench(*flags, status=2)


ROWS = [
    {"task_id": 0, "prompt": "ignored", "input_ids": [5, 6], "output_tokens": 3},
    {"task_id": 1, "logits": [7], "output_tokens": 1},
    {"task_id": 2, "prompt": "caf\u00e9\u2028", "output_tokens": 2},
]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n")])
def test_a_dataset_as_people_save_it(encoding, newline, tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes("".join(json.dumps(row, ensure_ascii=False) + newline for row in ROWS).encode(encoding))
    read = [
        (prompt.token_ids or prompt.text, tokens) for prompt, tokens, *_ in from_file(path).questions(random.Random())
    ]
    assert read == [((5, 6), 3), ((7,), 1), ("caf\u00e9\u2028", 2)]


def test_each_run_of_a_dataset_begins_with_an_empty_cache(bench, tmp_path):
    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (job,) = bench("--dataset", path, "--repeats", 3, "--json")["measurements"]
    assert (job["usage"]["completion_tokens"], job["usage"]["cached_tokens"], len(job["all_seconds"])) == (6, 0, 3)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{", "Expecting"),
        ("[1]", "JSON object"),
        ('{"prompt": "a"}', "output_tokens"),
        ('{"output_tokens": 1}', "input_ids or a prompt"),
        ('{"input_ids": ["a"], "output_tokens": 1}', "token_ids"),
        ('{"prompt": "a", "output_tokens": 1, "media_paths": ["a.png"]}', "media_paths"),
    ],
)
def test_a_bad_row_is_named_by_its_line(row, message, tmp_path):
    (path := tmp_path / "data.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{row}\n")
    with pytest.raises(ConfigError, match=f"line 3: .*{message}"):
        from_file(path)


def test_every_shape_has_the_workloads_token_ids_and_a_word_for_each_token():
    sizes = [shape["vocab_size"] for shape in SHAPES.values()]
    assert max(workloads._TOKEN_IDS) < min(sizes)
    assert len(set(map(workloads.word, range(max(sizes))))) == max(sizes)


def test_percentiles_and_gpu_utilization():
    assert Percentiles.of(list(range(200, 0, -1))) == Percentiles(p50=100, p90=180, p99=198)
    assert busy_fraction(["0"] * 10 + ["100", "80", "[N/A]"]) == 0.9
    assert busy_fraction(["100"] * 10) is None


def test_the_work_does_not_depend_on_a_workers_defaults(bench, monkeypatch):
    worker = ScriptedWorker("word " * 20)
    monkeypatch.setattr(workers, "connect", lambda spec: worker)
    bench("--worker", "replay:any", "--workload", "vote")
    work = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_tokens": 6}
    assert work.items() <= worker.tasks[-1].sampling.model_dump(exclude_unset=True).items()
