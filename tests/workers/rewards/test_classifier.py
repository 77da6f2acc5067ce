"""`ClassifierWorker`, on a real sentiment model and on small random reward models."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from scaffolding import Candidate, ConfigError, Prompt, PromptError, ScoreTask, WorkerError
from scaffolding.testing import check_worker
from scaffolding.workers import ClassifierWorker, ProcessRewardWorker

from tests.support import SMOL, SST2
from tests.support.images import solid
from tests.support.models import VOCAB, save_random, small_config
from tests.workers.hf_generate.helpers import started

TEXTS = [
    "A calm sea.",
    "The storm was dreadful, and the boat was late.",
    "Fine, I suppose.",
    "It was a joy. " * 4,
    "No",
]


async def scores(worker, texts=TEXTS):
    tasks = [ScoreTask(candidate=Candidate(prompt="The sea?", text=text)) for text in texts]
    outcomes = await asyncio.gather(*map(worker.score, tasks), return_exceptions=True)
    return [getattr(outcome, "value", outcome) for outcome in outcomes]


@pytest.fixture(scope="module")
def sst2():
    with started(ClassifierWorker(SST2)) as worker:
        yield worker


async def test_sst2_in_batches_equals_its_pipeline_one_text_at_a_time(sst2, monkeypatch):
    classify = pipeline("text-classification", SST2, top_k=None, device="cpu")
    expected = [{each["label"]: each["score"] for each in classify([text])[0]}["POSITIVE"] for text in TEXTS]
    sizes, score = [], sst2._classifier.score
    monkeypatch.setattr(sst2._classifier, "score", lambda batch: sizes.append(len(batch)) or score(batch))
    assert await scores(sst2) == pytest.approx(expected, abs=1e-5)
    assert sum(sizes) == len(TEXTS) > len(sizes)
    await check_worker(sst2)
    async with ClassifierWorker(SST2, label="negative") as worker:
        assert await scores(worker) == pytest.approx([1 - each for each in expected], abs=1e-5)


SMALL = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_labels": 1}
REWARD_MODELS = {
    "llama without a pad token": (small_config(num_labels=1), "chat"),
    "qwen2 that pads with its end token": (small_config("qwen2", num_labels=1, pad_token_id=1), "chat"),
    "bert": (AutoConfig.for_model("bert", num_attention_heads=2, **SMALL), "pair"),
    "convbert, which padding leaks into": (
        AutoConfig.for_model("convbert", num_attention_heads=2, embedding_size=32, **SMALL),
        "pair",
    ),
}


@pytest.mark.parametrize("name", REWARD_MODELS)
async def test_a_score_depends_on_neither_padding_nor_batch(name, tmp_path):
    config, reads = REWARD_MODELS[name]
    model = save_random(tmp_path, config, AutoModelForSequenceClassification)
    if reads == "pair":
        (tmp_path / "chat_template.jinja").unlink()
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)

    def alone(text):
        chat = [{"role": "user", "content": "The sea?"}, {"role": "assistant", "content": text}]
        inputs = tokenizer.apply_chat_template(chat) if reads == "chat" else tokenizer("The sea?", text)
        return model(**{key: torch.tensor([ids]) for key, ids in inputs.items()}).logits.item()

    async with ClassifierWorker(tmp_path) as worker:
        assert await scores(worker) == pytest.approx([alone(text) for text in TEXTS], abs=1e-4)
        assert worker._classifier.pads_safely == ("leaks" not in name)


@pytest.mark.slow
async def test_a_candidate_that_is_too_long_fails_alone_unless_it_may_be_truncated(sst2):
    texts = ["Awful. " * 300 + "Wonderful! " * 300, "Wonderful!", "Long. " * 10**6]
    refused, scored, huge = await scores(sst2, texts)
    assert isinstance(refused, PromptError) and "reads 512" in str(refused) and scored > 0.9
    assert "6000000 characters" in str(huge)
    async with ClassifierWorker(SST2, truncate=True) as worker:
        assert (await scores(worker, texts))[0] > 0.9


async def test_a_failed_pass_reaches_every_waiter_and_the_worker_goes_on(sst2, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sst2._classifier, "score", lambda _: 1 / 0)
        assert {type(outcome) for outcome in await scores(sst2)} == {WorkerError}
    assert {type(outcome) for outcome in await scores(sst2, TEXTS[:2])} == {float}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SMOL, {}, "not a sequence classifier"),
        (SST2, {"label": "good"}, "NEGATIVE"),
        (SST2, {"reads": "chat"}, "no chat template"),
    ],
)
async def test_mistakes(model, options, message):
    with pytest.raises(ConfigError, match=message):
        await ClassifierWorker(model, **options).start()


async def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    save_random(tmp_path, small_config())
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("ForCausalLM", "ForSequenceClassification"))
    with pytest.raises(ConfigError, match="lacks the tensor score"):
        await ClassifierWorker(tmp_path).start()


def add_weight(folder, name):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(1)}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("fields", "extra", "message"),
    [
        ({"num_hidden_layers": 1}, None, "such as model.layers.1"),
        ({}, "model.layers.0.self_attn.q_proj.bias", "such as model.layers.0.self_attn.q_proj.bias"),
        ({}, "score.bias", "such as score.bias"),
        ({"intermediate_size": 8}, None, "model.layers.0.mlp.* as .*config calls for"),
        ({"quantization_config": {"quant_method": "mystery"}}, None, "quantized with mystery"),
        ({"architectures": ["OwnForSequenceClassification"], "auto_map": {"AutoModel": "own.Own"}}, None, "own code"),
    ],
)
async def test_a_checkpoint_that_would_score_otherwise_than_it_was_trained_is_refused(tmp_path, fields, extra, message):
    save_random(tmp_path, small_config(num_labels=1), AutoModelForSequenceClassification)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    if extra:
        add_weight(tmp_path, extra)
    with pytest.raises(ConfigError, match=message):
        await ClassifierWorker(tmp_path).start()


async def test_weights_left_from_the_base_model_change_no_score(tmp_path):
    save_random(tmp_path, small_config(num_labels=1), AutoModelForSequenceClassification)
    async with ClassifierWorker(tmp_path) as worker:
        expected = await scores(worker)
    for name in "lm_head.weight", "model.pooler.dense.weight", "model.visual.blocks.0.mlp.fc1.bias":
        add_weight(tmp_path, name)
    async with ClassifierWorker(tmp_path) as worker:
        assert await scores(worker) == pytest.approx(expected)


async def test_images_are_refused_unless_it_reads_the_answer_alone():
    task = ScoreTask(candidate=Candidate(prompt=Prompt("The sea?", images=[solid("blue")]), text=TEXTS[0]))
    async with ClassifierWorker(SST2, reads="text") as worker:
        assert [(await worker.score(task)).value] == pytest.approx(await scores(worker, TEXTS[:1]))
    async with ClassifierWorker(SST2, reads="pair") as worker:
        with pytest.raises(ConfigError, match="cannot see the prompt's images"):
            await worker.score(task)


@pytest.mark.parametrize(("family", "limit"), [("roberta", 512), ("xlm-roberta", 512), ("mpnet", 512), ("bert", 514)])
async def test_the_limit_is_the_positions_that_a_model_can_use(family, limit, tmp_path):
    config = AutoConfig.for_model(family, num_attention_heads=2, max_position_embeddings=514, pad_token_id=1, **SMALL)
    model, text = save_random(tmp_path, config, AutoModelForSequenceClassification), " ".join(TEXTS * 12)
    ids = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    async with ClassifierWorker(tmp_path, reads="text", truncate=True) as worker:
        expected = model(torch.tensor([ids[-limit:]])).logits.item()
        assert await scores(worker, [text]) == pytest.approx([expected], abs=1e-5)
    async with ClassifierWorker(tmp_path, reads="text") as worker:
        assert f"reads {limit} tokens" in str((await scores(worker, [text]))[0])


@pytest.mark.parametrize("kind", [ClassifierWorker, ProcessRewardWorker])
async def test_an_adapter_as_a_reward_is_to_be_merged(kind, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match="a reward takes none: merge it"):
        await kind(tmp_path).start()
