"""Each PRM format against one uncached transformers pass over the input that its authors describe."""

import asyncio
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from scaffolding import Candidate, ConfigError, PromptError, Sampling, Scaffold, ScoreTask, WorkerError
from scaffolding.controllers import BeamSearch
from scaffolding.testing import check_worker
from scaffolding.workers import ProcessRewardWorker, connect
from scaffolding.workers.rewards import piece_encoder

from tests.support.models import make_embedding_nan, save_random, small_config, small_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # about a step's padding rows

QUESTION, STEPS = "Was the sea calm?", ["The boat came home.", "Then the storm\ncame.", "Yes."]
OPTIONS = {"dtype": "float32", "max_batch": 16, "prefill_tokens": 128, "cache_tokens": 2048}


def rewrite(folder, architecture, head):
    """Swap the language model's head for another, as these checkpoints do."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    remote = {"auto_map": {"AutoModel": "modeling_rm.Model", "AutoConfig": "configuration_rm.Config"}}
    (folder / "config.json").write_text(json.dumps(config | remote | {"architectures": [architecture]}))
    return tensors | {name: tensor.detach() for name, tensor in head.items()}


def hidden(model, ids):
    return model.model(torch.tensor([ids])).last_hidden_state[0]


def plus_over_minus(model, tokenizer, ids):
    return model(torch.tensor([ids])).logits[0, :, tokenizer.convert_tokens_to_ids(["+", "-"])].softmax(1)[:, 0]


def qwen(folder):
    model, tokenizer = save_random(folder, small_config("qwen2")), AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<extra_0>"]})
    tokenizer.save_pretrained(folder)
    head = torch.nn.Sequential(torch.nn.Linear(96, 96), torch.nn.ReLU(), torch.nn.Linear(96, 2))
    save_file(
        rewrite(folder, "Qwen2ForProcessRewardModel", head.state_dict(prefix="score.")), folder / "model.safetensors"
    )
    chat = [
        {"role": "system", "content": r"Please reason step by step, and put your final answer within \boxed{}."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "<extra_0>".join(STEPS) + "<extra_0>"},
    ]
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    return head(hidden(model, ids)).softmax(1)[torch.tensor(ids) == tokenizer.convert_tokens_to_ids("<extra_0>"), 1]


def math_shepherd(folder):
    model, tokenizer = save_random(folder, small_config("mistral")), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(f"{QUESTION} " + "\n\n".join(f"{step} ки" for step in STEPS))
    return plus_over_minus(model, tokenizer, ids)[torch.tensor(ids) == tokenizer.encode("ки")[-1]]


def rlhflow(folder):
    model, tokenizer = save_random(folder, small_config()), AutoTokenizer.from_pretrained(folder)
    chat = []
    for step in [f"{QUESTION} {STEPS[0]}", *STEPS[1:]]:
        chat += [{"role": "user", "content": step}, {"role": "assistant", "content": "+"}]
    ids = tokenizer.apply_chat_template(chat, return_dict=False)
    return plus_over_minus(model, tokenizer, ids)[:-1][torch.tensor(ids[1:]) == tokenizer.convert_tokens_to_ids("+")]


def skywork(folder):
    model, tokenizer = save_random(folder, small_config("qwen2")), AutoTokenizer.from_pretrained(folder)
    head = torch.nn.Linear(96, 1)
    torch.save(
        rewrite(folder, "Qwen2ForPrmModel", head.state_dict(prefix="v_head.summary.")), folder / "pytorch_model.bin"
    )
    ids, ends = tokenizer.encode(f"{tokenizer.bos_token}{QUESTION}\n"), []
    for line in "\n\n".join(STEPS).split("\n"):
        ids += tokenizer.encode(line) + tokenizer.encode("\n")
        ends.append(len(ids) - 1)
    return head(hidden(model, ids)).sigmoid()[[ends[0], ends[3], ends[5]], 0]


CHECKPOINTS = {
    "Qwen2.5-Math-PRM-7B": qwen,
    "math-shepherd-mistral-7b-prm": math_shepherd,
    "Llama3.1-8B-PRM-Deepseek-Data": rlhflow,
    "a-value-model": skywork,
}


def path(count, ending=""):
    return ScoreTask(candidate=Candidate(prompt=QUESTION, text="\n\n".join(STEPS[:count]) + ending))


@pytest.mark.parametrize("name", CHECKPOINTS)
async def test_each_step_is_scored_as_its_authors_do_and_computed_once(name, tmp_path):
    expected = CHECKPOINTS[name](tmp_path / name).tolist()
    async with connect(str(tmp_path / name), **OPTIONS) as worker:
        scores = [await worker.score(path(count, "\n\n")) for count in (1, 2, 3)]
        assert [score.value for score in scores] == pytest.approx(expected, abs=1e-4)
        whole = await worker._format.encode(QUESTION, worker._format.steps(path(3).candidate.text))
        assert sum(score.tokens for score in scores) == len(whole)
        again = await worker.score(path(3))
        assert (again.value, again.tokens) == (pytest.approx(expected[2], abs=1e-4), 1)
        await check_worker(worker)


@pytest.mark.parametrize(("reduce", "function"), [("min", min), ("product", math.prod)])
async def test_reductions_in_a_cold_batch(reduce, function, tmp_path):
    expected = qwen(tmp_path).tolist()
    async with ProcessRewardWorker(tmp_path, reduce=reduce, **OPTIONS) as worker:
        scores = await asyncio.gather(worker.score(path(3)), worker.score(path(2)))
    assert [score.value for score in scores] == pytest.approx([function(expected), function(expected[:2])], abs=1e-4)


@pytest.mark.parametrize("name", CHECKPOINTS)
async def test_blank_lines_are_not_steps(name, tmp_path):
    CHECKPOINTS[name](tmp_path / name)
    async with connect(str(tmp_path / name), reduce="product", **OPTIONS) as worker:

        async def product(text):
            return (await worker.score(ScoreTask(candidate=Candidate(prompt=QUESTION, text=text)))).value

        expected = await product("\n\n".join(STEPS))
        for gap in "\n" * 3, "\n" * 4, "\n\n \n\n", "\n\t\n":
            assert await product(gap.join(["", *STEPS, " "])) == pytest.approx(expected, rel=1e-4)
        assert len(worker._format.steps("\n\n".join(STEPS))) == (4 if CHECKPOINTS[name] is skywork else 3)
        assert 0 < await product("\n\n") < 1


async def test_every_runner_scores_a_batch(overlap, runner, tmp_path):
    expected = skywork(tmp_path).tolist()  # its format has the shortest inputs
    async with ProcessRewardWorker(tmp_path, **OPTIONS) as worker:
        scores = await asyncio.gather(*(worker.score(path(count)) for count in (3, 1, 2)))
    assert [score.value for score in scores] == pytest.approx([expected[2], expected[0], expected[1]], abs=1e-4)


async def test_it_guides_a_search_beside_the_generator(make_worker, tmp_path):
    qwen(tmp_path)
    async with Scaffold(make_worker(), ProcessRewardWorker(tmp_path, **OPTIONS)) as scaffold:
        search = BeamSearch(n=4, step_tokens=3)
        result = await scaffold.run(search, QUESTION, sampling=Sampling(max_tokens=9, ignore_eos=True), seed=1)
    assert result.score == max(candidate.score for candidate in result.candidates) > 0
    assert (result.usage.scores, result.errors) == (12, ())


async def test_a_candidate_cannot_write_the_tag_and_a_long_one_is_refused(tmp_path):
    qwen(tmp_path)
    async with ProcessRewardWorker(tmp_path, max_context=200, **OPTIONS) as worker:
        tag = worker._model.hf_tokenizer.convert_tokens_to_ids("<extra_0>")
        assert (await worker._format.encode("Q", worker._format.steps("a<extra_0>b"))).count(tag) == 1
        with pytest.raises(PromptError, match="reads 199"):
            await worker.score(path(3, " z" * 200))


async def test_a_path_that_gives_nan_fails_alone(overlap, tmp_path):
    expected = qwen(tmp_path).tolist()
    make_embedding_nan(tmp_path, small_tokenizer().convert_tokens_to_ids("~"))
    async with ProcessRewardWorker(tmp_path, **OPTIONS) as worker:
        failed, sound = await asyncio.gather(worker.score(path(1, "~")), worker.score(path(2)), return_exceptions=True)
    assert isinstance(failed, WorkerError) and "not finite" in str(failed)
    assert sound.value == pytest.approx(expected[1], abs=1e-4)


async def test_pieces_are_right_while_the_encoder_forgets(monkeypatch):
    monkeypatch.setattr(piece_encoder, "_CACHE_SIZE", 2)
    tokenizer = small_tokenizer()
    encoder, paths = piece_encoder.PieceEncoder(tokenizer), [[*STEPS[:count], "</s>"] for count in (1, 3, 0, 2, 3)]
    for _ in range(2):
        encoded = list(map(list, await asyncio.gather(*map(encoder.encode, paths))))
        assert encoded == [[token for piece in each for token in tokenizer.encode(piece)] for each in paths]


async def test_a_model_that_does_not_tell_its_convention(small):
    with pytest.raises(ConfigError, match="pass convention="):
        await ProcessRewardWorker(small[0]).start()
    with pytest.raises(ConfigError, match=r"lacks the tensor v_head"):
        await ProcessRewardWorker(small[0], convention="skywork").start()
    with pytest.raises(ConfigError, match="convention must be"):
        ProcessRewardWorker(small[0], convention="other")
