"""LoRA adapters against PEFT."""

import asyncio
import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Gemma3Config

from scaffolding import ConfigError, Prompt, Sampling, Scaffold
from scaffolding.controllers import Sample
from scaffolding.workers import TorchWorker, connect

from tests.support import until
from tests.support.models import assert_matches, random_ids, run_on, save_adapter, save_random, small_config

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton", "ignore:Setting `save_embedding_layers`")

OPTIONS = {
    "all": {"r": 16, "lora_alpha": 8, "target_modules": "all-linear"},
    "some": {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"], "use_rslora": True},
    "patterns": {
        "r": 4,
        "target_modules": ["k_proj", "o_proj", "down_proj"],
        "rank_pattern": {"down_proj": 9},
        "alpha_pattern": {r"layers\.1\..*o_proj": 1},
    },
}
PROJECTIONS = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
PROMPT = random_ids(50, 1)


@pytest.fixture(scope="module")
def adapters(small, tmp_path_factory):
    """For each name, its folder and PEFT's model. None is the base model."""
    root = tmp_path_factory.mktemp("adapters")
    made = {name: (root / name, save_adapter(root / name, small[0], **OPTIONS[name])) for name in OPTIONS}
    return made | {None: small}


@pytest.fixture
def folders(adapters):
    return {name: adapters[name][0] for name in OPTIONS}


async def answers(worker, names, prompt=PROMPT, **sampling):
    async def together(ctx, _):
        candidates = await asyncio.gather(*(ctx.generate(Prompt(token_ids=prompt), adapter=name) for name in names))
        return candidates[0].among(candidates)

    return await run_on(worker, together, **{"max_tokens": 3} | sampling)


async def test_a_mixed_batch_equals_peft_on_each_alone(runner, make_worker, adapters, folders, steps):
    names = [None, "all", "some", "patterns", "all", None]
    async with make_worker(adapters=folders, prefill_tokens=80) as worker:
        first, second = await answers(worker, names), await answers(worker, names[::-1], max_tokens=1)
    for name, candidate in zip(names + names[::-1], first.candidates + second.candidates, strict=True):
        assert_matches(adapters[name][1], PROMPT, candidate)
    assert len({each.token_ids for each in first.candidates}) == 4, "an adapter changed nothing, so this proves nothing"
    assert max(len({each.sampling.adapter for each in step.decode_batch.sequences}) for step in steps) == 4
    assert first.usage.cached_tokens == 2 * 49, "only those with the same adapter may share the prompt"
    assert second.usage.cached_tokens == 6 * 49


@pytest.mark.parametrize(
    ("family", "fields", "modules"),
    [
        ("qwen2", {"intermediate_size": 256}, "all-linear"),  # with biases, and a product that a GPU splits
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, ["q_proj", "o_proj"]),
        ("gpt2", {"num_key_value_heads": 6}, ["c_attn", "c_fc"]),  # on transformers' code, with transposed weights
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
async def test_on_other_families(family, fields, modules, runner, make_worker, tmp_path):
    save_random(tmp_path / "base", small_config(family, num_hidden_layers=1, **fields))
    model = save_adapter(tmp_path / "a", tmp_path / "base", target_modules=modules)
    result = await answers(make_worker(tmp_path / "base", adapters={"a": tmp_path / "a"}), ["a", None], [5, 6, 7])
    assert_matches(model, [5, 6, 7], result.candidates[0])
    assert_matches(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), [5, 6, 7], result.candidates[1])


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": PROJECTIONS, "layers_to_transform": [1], "exclude_modules": ["k_proj"]},
        {"target_modules": ["model.layers.1.mlp.up_proj", "self_attn.q_proj"], "layers_to_transform": 0},
        {"target_modules": r".*\.(up|k)_proj", "exclude_modules": r".*\.0\.mlp.*"},
    ],
)
async def test_each_way_to_choose_modules(options, make_worker, small, tmp_path):
    peft = save_adapter(tmp_path, small[0], **options)
    assert_matches(peft, PROMPT, (await answers(make_worker(adapters={"a": tmp_path}), ["a"])).candidate)


async def test_new_weights_under_one_name_share_no_cache_with_the_old(runner, make_worker, adapters, folders):
    async with make_worker(adapters={"policy": folders["all"]}) as worker:
        running = asyncio.create_task(answers(worker, ["policy"], max_tokens=4))
        await until(lambda: worker._callers)
        await worker.replace_adapter("policy", folders["patterns"])
        old, new = await running, await answers(worker, ["policy"], max_tokens=1)
    assert_matches(adapters["all"][1], PROMPT, old.candidate)
    assert_matches(adapters["patterns"][1], PROMPT, new.candidate)
    assert new.usage.cached_tokens == 0


async def test_a_replacement_that_does_not_fit_leaves_the_adapter_as_it_was(
    make_worker, adapters, folders, small, tmp_path
):
    save_adapter(tmp_path, small[0], r=5, target_modules=["k_proj"])
    async with make_worker(adapters={"a": folders["patterns"]}) as worker:
        for name, source, message in [
            ("a", folders["some"], "cannot be adapted"),
            ("a", tmp_path, "room for 4"),
            ("b", folders["patterns"], "no adapter 'b'"),
        ]:
            with pytest.raises(ConfigError, match=message):
                await worker.replace_adapter(name, source)
        assert_matches(adapters["patterns"][1], PROMPT, (await answers(worker, ["a"])).candidate)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
    ],
)
async def test_more_than_plain_lora_is_refused(options, message, make_worker, small, tmp_path):
    save_adapter(tmp_path, small[0], **{"target_modules": ["q_proj"]} | options)
    with pytest.raises(ConfigError, match=f"{message}.*merge it"):
        await make_worker(adapters={"a": tmp_path}).start()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"an_option_of_the_future": 1}, "an_option_of_the_future=1"),
        ({"bias": "all"}, "bias='all'"),
        ({"r": 8}, "has rank 16"),
        ({"target_modules": ["q_proj", "proj"]}, "down_proj, which its config leaves out"),
        ({"target_modules": r".*\.mlp\..*"}, "k_proj, which its config leaves out"),
        ({"target_modules": "("}, "no valid target_modules"),
        ({"exclude_modules": ["v_proj"]}, "v_proj, which its config leaves out"),
        ({"target_modules": PROJECTIONS, "layers_to_transform": 0}, r"layers\.1\..*, which its config leaves out"),
        ({"lora_alpha": None}, "no valid r and lora_alpha"),
    ],
)
async def test_a_config_that_says_otherwise(fields, message, make_worker, folders, tmp_path):
    config = shutil.copytree(folders["all"], tmp_path / "a") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    with pytest.raises(ConfigError, match=message):
        await make_worker(adapters={"a": config.parent}).start()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("all", {"intermediate_size": 64}, "is for another model"),
        ("all", {"num_hidden_layers": 1}, r"changes model\.layers\.1"),
        ("some", {"tie_word_embeddings": True}, "has its own lm_head"),
    ],
)
async def test_an_adapter_of_another_model(name, fields, message, make_worker, folders, tmp_path):
    save_random(tmp_path, small_config(**fields))
    with pytest.raises(ConfigError, match=message):
        await make_worker(tmp_path, adapters={name: folders[name]}).start()


async def test_mistakes_in_naming_one(make_worker, folders, small):
    with pytest.raises(ConfigError, match="must map names"):
        TorchWorker("any", adapters=["a"])
    with pytest.raises(ConfigError, match=r"no adapter_config\.json"):
        await make_worker(adapters={"a": small[0]}).start()
    with pytest.raises(ConfigError, match="is a LoRA adapter"):
        await make_worker(folders["all"]).start()
    async with Scaffold(make_worker(adapters=folders)) as scaffold:
        with pytest.raises(ConfigError, match="no adapter 'al': it has all, some, patterns"):
            await scaffold.run(Sample(), "Why?", sampling=Sampling(adapter="al"))


@pytest.mark.filterwarnings("ignore:Model (with|has) `tie_word_embeddings")
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "qwen2", "olmo2"])
async def test_an_adapted_head_that_is_tied_leaves_the_embedding_alone(family, make_worker, tmp_path):
    base = save_random(tmp_path / "base", small_config(family, tie_word_embeddings=True))
    peft = save_adapter(tmp_path / "a", tmp_path / "base", r=4, target_modules=["lm_head", "o_proj", "down_proj"])
    peft.set_attn_implementation("eager")  # in transformers 5.17 the default ignores Gemma 2's cap
    result = await answers(make_worker(tmp_path / "base", adapters={"a": tmp_path / "a"}), ["a", None])
    for model, candidate in zip([peft, base], result.candidates, strict=True):
        assert_matches(model, PROMPT, candidate)


@pytest.fixture(scope="module")
def gemma_that_sees(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small_config("gemma3_text").to_dict()
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4)
    save_random(folder, config, AutoModelForImageTextToText)
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"]},  # which names the vision tower's too
        {"target_modules": ["down_proj"], "alpha_pattern": {"model.language_model.layers.1.mlp.down_proj": 40}},
        {"target_modules": ["down_proj"], "rank_pattern": {"language_model.layers.0.mlp.down_proj": 2}},
    ],
)
async def test_an_adapter_of_a_gemma_3_that_also_sees(options, gemma_that_sees, make_worker, tmp_path):
    peft = save_adapter(tmp_path, gemma_that_sees, r=4, **options)
    result = await answers(make_worker(gemma_that_sees, adapters={"a": tmp_path}), ["a"])
    assert_matches(peft, PROMPT, result.candidate)


async def test_an_adapter_of_the_vision_tower_alone_is_refused(gemma_that_sees, make_worker, tmp_path):
    save_adapter(tmp_path, gemma_that_sees, r=4, target_modules=["fc1"])
    with pytest.raises(ConfigError, match="only how images are read"):
        await make_worker(gemma_that_sees, adapters={"a": tmp_path}).start()


def test_connect_keeps_a_gemma_3_with_adapters_on_the_engine(gemma_that_sees, caplog):
    assert isinstance(connect(str(gemma_that_sees), adapters={"a": "unread"}), TorchWorker)
    assert "takes no images" in caplog.text
