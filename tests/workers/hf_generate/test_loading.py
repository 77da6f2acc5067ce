"""Loading checkpoints correctly or not at all, unusual tokenizers, and how `connect` falls back to this worker."""

import importlib.util
import json
import logging
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from scaffolding import ConfigError
from scaffolding.testing import check_worker
from scaffolding.workers import TorchWorker, TransformersWorker, connect

from tests.support.models import VOCAB, assert_matches, complete, random_ids, save_adapter, save_random, small_config
from tests.support.quantized import FORMATS, compressed, save_as_benchmark, save_quantized
from tests.workers.hf_generate.helpers import (
    answer,
    assert_matches_generate,
    save_family,
    task,
    together,
    worker_for,
)

PROMPT = random_ids(9, 0)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, change):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda weights: weights.update({"model.gate": torch.ones(2)}), "such as model.gate"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(2)}), r"model.norm.weight as \(2,\)"),
        (lambda weights: weights["model.norm.weight"].fill_(torch.nan), "not finite"),
    ],
)
async def test_weights_must_match_the_config(tmp_path, change, message):
    save_random(tmp_path, small_config())
    edit_weights(tmp_path, change)
    with pytest.raises(ConfigError, match=message):
        await worker_for(tmp_path).start()


@pytest.mark.slow
async def test_an_adapter_beside_the_weights_is_left_out_and_hides_no_fault(tmp_path, caplog):
    model = save_random(tmp_path, small_config())
    save_adapter(tmp_path / "a", tmp_path, target_modules=["q_proj", "v_proj"])
    shutil.copytree(tmp_path / "a", tmp_path, dirs_exist_ok=True)
    async with worker_for(tmp_path) as worker:
        assert_matches_generate(model, PROMPT, await answer(worker, task(PROMPT)))
    assert "also holds a LoRA adapter" in caplog.text
    edit_weights(tmp_path, lambda weights: weights.pop("model.layers.0.mlp.up_proj.weight"))
    with pytest.raises(ConfigError, match=r"lacks the tensor model\.layers\.0\.mlp\.up_proj"):
        await worker_for(tmp_path).start()


async def test_a_generation_config_gives_its_end_tokens_and_nothing_else(tmp_path):
    model = save_random(tmp_path, small_config())
    greedy = model.generate(torch.tensor([PROMPT]), max_new_tokens=4)[0, 9:].tolist()
    leaks = {"do_sample": True, "top_k": 2, "num_beams": 2, "repetition_penalty": 9.0, "suppress_tokens": greedy[:1]}
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1, greedy[3]], max_length=10, min_length=10, **leaks)
    async with worker_for(tmp_path) as worker:
        endless, ended = await together(worker, [task(PROMPT), task(PROMPT, ignore_eos=False)])
    assert_matches_generate(model, PROMPT, endless)
    assert len(endless.token_ids) == 8
    assert (ended.token_ids, ended.finish_reason) == (greedy[: greedy.index(greedy[3]) + 1], "end")


async def test_a_checkpoints_code_never_runs(tmp_path):
    model = save_random(tmp_path, small_config())
    (tmp_path / "custom_generate").mkdir()
    for name in "own.py", "custom_generate/generate.py":
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(tmp_path / "config.json", auto_map=classes, attn_implementation="not_one_of_ours")
    async with worker_for(tmp_path) as worker:
        assert_matches_generate(model, PROMPT, await answer(worker, task(PROMPT)))
    edit_json(tmp_path / "config.json", model_type="own")
    with pytest.raises(ConfigError, match="transformers does not know"):
        await worker_for(tmp_path).start()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("declared", ["BertForMaskedLM", "LlamaForSequenceClassification"])
async def test_a_model_that_writes_no_text_is_refused(tmp_path, declared):
    small_config("bert" if "Bert" in declared else "llama", architectures=[declared]).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"{declared}, which does not write text"):
        await worker_for(tmp_path).start()


async def test_an_fp8_checkpoint_computes_with_its_scales(tmp_path):
    model = save_random(tmp_path, small_config())

    def quantize(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            blocks = weights[name].unflatten(1, (-1, 16)).unflatten(0, (-1, 16))
            scales = blocks.abs().amax((1, 3), keepdim=True) / 448
            rounded = (blocks / scales).to(torch.float8_e4m3fn)
            weights[name], weights[f"{name}_scale_inv"] = rounded.view(weights[name].shape), scales[:, 0, :, 0].clone()
            model.get_parameter(name).data = (rounded.float() * scales).view(weights[name].shape)

    edit_weights(tmp_path, quantize)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    async with connect(str(tmp_path), device="cpu", dtype="float32") as worker:
        assert_matches_generate(model, PROMPT, await answer(worker, task(PROMPT)))


@pytest.mark.parametrize(
    ("family", "format", "tolerance"),
    [
        ("qwen3", lambda: compressed("W8A16", "pack-quantized"), 1e-3),
        ("olmo2", FORMATS["int4"], 1e-3),
        ("olmo2", lambda: compressed("NVFP4A16", "nvfp4-pack-quantized"), 0.1),  # which runs only in bfloat16
    ],
)
async def test_a_format_or_family_that_the_engine_lacks_falls_back(family, format, tolerance, tmp_path):
    model = save_quantized(tmp_path / "model", format(), family)
    worker = connect(str(tmp_path / "model"), device="cpu")
    assert isinstance(worker, TransformersWorker)
    assert_matches(model, PROMPT, (await complete(worker, [PROMPT])).candidate, greedy=False, tolerance=tolerance)


async def test_mxfp4_on_a_cpu_fetches_no_kernels(tmp_path):
    config = small_config("gpt_oss", intermediate_size=64, num_local_experts=3, num_experts_per_tok=2)
    model = save_as_benchmark(tmp_path, config, "mxfp4")
    result = await complete(TransformersWorker(tmp_path, device="cpu", dtype="float32"), [PROMPT])
    assert_matches(model, PROMPT, result.candidate, greedy=False, tolerance=0.03)  # 5.17's experts are bfloat16


@pytest.mark.parametrize(
    ("fields", "library", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes", "pip install.*bitsandbytes"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel", "gptqmodel"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "modelopt", "quantized with modelopt"),
        ({"quant_method": "homemade"}, "homemade", "quantized with homemade"),
    ],
)
async def test_a_missing_quantization_library_is_named_before_weights_are_read(tmp_path, fields, library, message):
    if importlib.util.find_spec(library):
        pytest.skip(f"{library} is installed")
    small_config(quantization_config=fields).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=message):
        await worker_for(tmp_path).start()


@pytest.mark.parametrize("kind", ["WordPiece", pytest.param("bytes in Python", marks=pytest.mark.slow)])
async def test_other_tokenizers_give_their_own_text(tmp_path, kind):
    save_random(tmp_path, small_config())
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        (tmp_path / name).unlink()
    if kind == "WordPiece":
        words = ["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", "the", "sea"]
        words += [f"{'##' * (n % 2)}w{n}" for n in range(VOCAB - len(words))]
        tokenizer = hf.BertTokenizer({word: index for index, word in enumerate(words)})
    else:
        tokenizer = hf.ByT5Tokenizer(extra_ids=0)
    tokenizer.save_pretrained(tmp_path)
    async with worker_for(tmp_path) as worker:
        whole = await answer(worker, task("the sea", max_tokens=24, temperature=1, stream=True))
        head = await answer(worker, task("the sea", max_tokens=9, temperature=1))
        tail = await answer(
            worker, task("the sea", max_tokens=15, temperature=1, prefix=head.text, prefix_ids=head.token_ids)
        )
        stop = whole.text[5:8]
        stopped = await answer(worker, task("the sea", max_tokens=24, temperature=1, stop=stop))
    known = [token for token in whole.token_ids if token < len(tokenizer)]
    assert whole.text == head.text + tail.text == tokenizer.decode(known, skip_special_tokens=True)
    assert stopped.text == whole.text[: whole.text.index(stop) + 3]


@pytest.mark.slow
async def test_flan_t5_writes_what_generate_does_and_keeps_the_contract():
    name, question = "google/flan-t5-small", "translate English to German: The house is small."
    async with TransformersWorker(name, device="cpu", dtype="float32", max_batch=4) as worker:
        got = await answer(worker, task(question, ignore_eos=False, max_tokens=20))
        await check_worker(worker)
    inputs = hf.AutoTokenizer.from_pretrained(name)(question, return_tensors="pt")
    assert_matches_generate(hf.AutoModelForSeq2SeqLM.from_pretrained(name), inputs, got)
    assert got.text.startswith("Das Haus ist klein") and got.finish_reason == "end"


def test_connect_falls_back_with_one_line(tmp_path, caplog):
    save_family(tmp_path, "mamba")
    caplog.clear()
    with caplog.at_level(logging.WARNING, "scaffolding"):
        worker = connect(str(tmp_path), max_batch=3)
    assert isinstance(worker, TransformersWorker) and worker.capacity == 3
    [line] = [record.getMessage() for record in caplog.records if record.name == "scaffolding"]
    assert "slower than the engine, since it" in line and "\n" not in line
    with pytest.raises(ConfigError, match=r"since it.*does not take adapters, cache_tokens"):
        connect(str(tmp_path), cache_tokens=100, adapters={})


def test_the_spec_chooses_this_worker_for_a_model_that_the_engine_runs(tmp_path, caplog):
    small_config().save_pretrained(tmp_path)
    assert isinstance(connect(str(tmp_path)), TorchWorker)
    assert isinstance(connect(f"transformers:{tmp_path}"), TransformersWorker)
    assert not caplog.records
    with pytest.raises(ConfigError, match="after the colon"):
        connect("transformers:")
    with pytest.raises(ConfigError, match="without transformers:"):
        connect(f"transformers:{tmp_path}", reward=True)
