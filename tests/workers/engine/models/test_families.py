"""Sliding windows, soft caps and mixtures of experts on every runner, against transformers."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, Gemma3Config

from scaffolding import ConfigError, WorkerError
from scaffolding.workers.engine.models.decoder import Decoder
from scaffolding.workers.engine.models.hf_config import model_config_of

from tests.support.models import (
    assert_follows,
    assert_matches,
    complete,
    make_embedding_nan,
    on_each_runner,
    random_ids,
    save_random,
    small_config,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")  # about the garbage in padding rows

ALTERNATING = ["sliding_attention", "full_attention"]
GEMMA = {"sliding_window": 24, "layer_types": ALTERNATING, "query_pre_attn_scalar": 48, "head_dim": 32}
GEMMA3_ROPES = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
FAMILIES = {
    "mistral": ("mistral", {"sliding_window": 24}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA3_ROPES, "tie_word_embeddings": False}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3-moe-some-dense": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False, "decoder_sparse_step": 2}),
}


def config_of(name):
    family, overrides = FAMILIES[name]
    return small_config(family, **overrides)


@on_each_runner("name", FAMILIES, interpreted=["gemma2", "gemma3", "qwen3-moe", "qwen3-moe-some-dense"])
async def test_past_the_window_with_cache_hits_and_continuation(name, runner, make_worker, tmp_path):
    model = save_random(tmp_path, config_of(name))
    async with make_worker(tmp_path, prefill_tokens=48) as worker:
        assert isinstance(worker.engine.runner.model, Decoder)
        await assert_follows(worker, model, tokens=2 if runner == "triton" and not torch.cuda.is_available() else 16)


@pytest.mark.parametrize("window", [1, 70])
async def test_windows_that_begin_before_in_and_after_a_shared_span(window, runner, make_worker, tmp_path):
    model = save_random(tmp_path, small_config("mistral", sliding_window=window, num_hidden_layers=1))
    trunk = random_ids(50, 1)
    prompts = [trunk + random_ids(length, length) for length in (1, 15, 30, 68, 69, 80)]
    result = await complete(make_worker(tmp_path, prefill_tokens=512), prompts, max_tokens=3)
    for prompt, candidate in zip(prompts, result.candidates, strict=True):
        assert_matches(model, prompt, candidate)


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
async def test_experts_that_were_saved_stacked(name, make_worker, tmp_path):
    model = save_random(tmp_path, config_of(name), save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(tmp_path / "model.safetensors"))
    prompt = random_ids(9, 1)
    assert_matches(model, prompt, (await complete(make_worker(tmp_path), [prompt])).candidates[0])


async def test_a_router_that_gives_nan_fails_its_task_and_corrupts_nothing(runner, make_worker, tmp_path):
    model = save_random(tmp_path, config_of("qwen3-moe"))
    make_embedding_nan(tmp_path, 1)
    async with make_worker(tmp_path) as worker:
        with pytest.raises(WorkerError, match="not finite"):
            await complete(worker, [[1] * 9], max_tokens=1)
        assert_matches(model, [5, 6], (await complete(worker, [[5, 6]], max_tokens=1)).candidates[0])


@pytest.mark.parametrize("original", [True, False])
async def test_the_text_model_of_a_gemma_3_that_also_sees(original, make_worker, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small_config("gemma3_text", **GEMMA, final_logit_softcapping=2.0).to_dict()  # which this class ignores
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 28}, mm_tokens_per_image=4)
    model = save_random(tmp_path, config, AutoModelForImageTextToText, save_original_format=original)
    prompt = random_ids(40, 1)
    assert_matches(model, prompt, (await complete(make_worker(tmp_path), [prompt])).candidates[0])
    config.tie_word_embeddings = False  # the text model's own config still says that they are
    config.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"lacks the tensor lm_head\.weight"):
        await make_worker(tmp_path).start()


@pytest.mark.parametrize("name", FAMILIES)
def test_parameters_are_counted_from_the_config(name, tmp_path):
    matrices = sum(weight.numel() for weight in save_random(tmp_path, config_of(name)).parameters() if weight.dim() > 1)
    assert model_config_of(config_of(name)).num_parameters == matrices
