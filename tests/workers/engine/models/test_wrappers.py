"""The text models of vision-language checkpoints on the engine, against the whole model in transformers."""

import pytest
from transformers import AutoConfig, AutoModelForImageTextToText

from scaffolding.workers import TorchWorker, connect
from scaffolding.workers.engine.models.quantization.config import quantization_config_of
from scaffolding.workers.engine.models.quantization.footprint import narrow_weights
from scaffolding.workers.engine.models.wrappers import WRAPPERS

from tests.support.models import assert_matches, complete, random_ids, save_random, small_config

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 96}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
FAMILIES = {  # each wrapper's text family, its options, and the tower
    "idefics3": ("llama", {"pad_token_id": 1}, TOWER),
    "internvl": ("qwen2", {}, TOWER),
    "llava": ("llama", {}, TOWER),
    "mistral3": ("mistral", {}, TOWER | {"head_dim": 8}),
    "qwen2_vl": ("qwen2_vl_text", MROPE, {"depth": 1, "embed_dim": 16, "hidden_size": 96, "num_heads": 2}),
    "qwen2_5_vl": ("qwen2_5_vl_text", MROPE, QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", MROPE, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "smolvlm": ("llama", {"pad_token_id": 1}, TOWER),
}


def config_of(wrapper, **outer):
    family, options, tower = FAMILIES[wrapper]
    text = small_config(family, **options).to_dict()
    return AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower), **outer)


@pytest.mark.parametrize("published", [True, False])
@pytest.mark.parametrize("wrapper", sorted(WRAPPERS - {"gemma3"}))  # Gemma 3 is in test_families.py
async def test_text_runs_on_the_engine(wrapper, published, tmp_path):
    config = config_of(wrapper, tie_word_embeddings=published)
    model = save_random(tmp_path, config, AutoModelForImageTextToText, save_original_format=published)
    worker, prompt = connect(str(tmp_path), dtype="float32", max_batch=2, cache_tokens=64), random_ids(40, 1)
    assert type(worker) is TorchWorker  # it was saved without a processor, so it could take no images anyway
    assert_matches(model, prompt, (await complete(worker, [prompt])).candidate)


def test_the_quantized_weights_of_a_text_model_without_a_class_of_its_own_are_counted():
    config = config_of("qwen3_vl")
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    assert narrow_weights(config, quantization_config_of(config)).parameters == 2 * 96 * (2 * 96 + 2 * 32 + 3 * 80)
