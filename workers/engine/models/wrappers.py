"""Finds the text model inside a vision-language checkpoint, for those whose text model is a native family."""

import copy
from typing import Any

# Each of these passes a prompt without images to its text model unchanged, and has a plain LM head.
WRAPPERS = frozenset(
    {"gemma3", "idefics3", "internvl", "llava", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "smolvlm"}
)
# These differ from the family on the right only by multimodal RoPE, which for text is the usual RoPE.
_SAME_FOR_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}


def text_config_of(hf_config: Any) -> Any:
    """The config of a causal LM that computes what this model does for text."""
    from transformers import AutoConfig

    if hf_config.model_type not in WRAPPERS:
        return hf_config.get_text_config()
    text = copy.copy(hf_config.text_config)
    if family := _SAME_FOR_TEXT.get(text.model_type):
        fields = {name: value for name, value in text.to_dict().items() if name != "model_type"}
        rope = {name: value for name, value in text.rope_parameters.items() if not name.startswith("mrope")}
        text = AutoConfig.for_model(family, **fields | {"rope_parameters": rope})
    # The LM head is the outer model's, which has no logit softcap.
    text.final_logit_softcapping, text.tie_word_embeddings = None, hf_config.tie_word_embeddings
    return text
