"""The command line on checkpoints that go to transformers or TensorRT-LLM."""

import json

import pytest
from transformers import AutoConfig

from scaffolding import workers
from scaffolding.apps.cli.main import main
from scaffolding.apps.worker_flags import connect_models
from scaffolding.testing import ScriptedWorker

from tests.support.models import VOCAB, save_random


@pytest.fixture(scope="module")
def mamba(tmp_path_factory):
    """Its name would clear the screen."""
    folder = tmp_path_factory.mktemp("fallback") / "mamba\x1b[2J"
    save_random(folder, AutoConfig.for_model("mamba", vocab_size=VOCAB, hidden_size=16, num_hidden_layers=1))
    return str(folder)


def test_the_fallback_and_the_memory_are_each_said_once(mamba, capsys):
    for _ in range(2):
        assert main(["ask", "Q", "--worker", mamba, "--controller", "sample", "--max-tokens", "2", "--json"]) == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["usage"]["samples"] == 1
        assert err.count("mamba\\x1b[2J runs on transformers' generate, which is slower") == 1
        assert err.count("GiB of weights, of") == 1
        assert "\x1b" not in err


def test_transformers_takes_device_and_dtype_and_loads_once(mamba):
    spec = f"transformers:{mamba}"
    models = connect_models([spec], None, {"device": "cpu", "dtype": "float16", "role": [f"strong={spec}"]})
    assert str(models.generators[0]._options.dtype) == "torch.float16"
    assert models.roles["strong"][0] is models.generators[0]


def test_bench_times_a_fallback_from_outside(mamba, tmp_path, capsys):
    (tmp_path / "job.jsonl").write_text(json.dumps({"task_id": 0, "input_ids": [5, 6, 7], "output_tokens": 2}))
    command = ["bench", "--worker", mamba, "--dataset", str(tmp_path / "job.jsonl"), "--repeats", "1", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["hardware"] is None
    assert main([*command, "--cache-tokens", "100"]) == 2
    assert "need the embedded engine: drop them" in capsys.readouterr().err


def test_the_tensor_parallel_size_reaches_tensorrt_llm_alone(monkeypatch, capsys):
    given = {}
    monkeypatch.setattr(workers, "connect", lambda spec, **options: given.update(options) or ScriptedWorker("4"))
    assert main(["ask", "Q", "--worker", "trtllm:m", "--tensor-parallel-size", "4"]) == 0
    assert given == {"tensor_parallel_size": 4}
    for spec, size, message in ("m", "4", "applies only to trtllm:MODEL"), ("trtllm:m", "0", "at least 1"):
        assert main(["ask", "Q", "--worker", spec, "--tensor-parallel-size", size]) == 2
        assert message in capsys.readouterr().err
