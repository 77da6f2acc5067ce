"""The model registry: decides from a checkpoint's config which implementation runs it, before weights are fetched.

A family in `models/hf_config.py` or `models/families/` runs on the native `Decoder`. Any other runs on transformers'
own modelling code with the engine's attention (`models/hf`), provided that it passes `inspect_model`.
"""

from dataclasses import dataclass, replace
from typing import Any

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.common.text.detokenizer import token_decoder_of
from scaffolding.workers.engine.models.config import ModelConfig, Unsupported
from scaffolding.workers.engine.models.decoder import LayerLoader
from scaffolding.workers.engine.models.families import gemma4, gpt_oss, qwen3_5
from scaffolding.workers.engine.models.hf_config import FAMILIES, model_config_of
from scaffolding.workers.engine.models.quantization.config import quantization_config_of
from scaffolding.workers.engine.models.wrappers import WRAPPERS, text_config_of
from scaffolding.workers.engine.vision.families import VISION_FAMILIES

TAKES_IMAGES = "it is a vision-language model"  # a result of `unsupported_reason`
_CLASSES = FAMILIES | gemma4.CLASSES | gpt_oss.CLASSES | qwen3_5.CLASSES
# Results of `inspect_model` by name and config. It takes seconds, and `connect` and the worker both need its result.
_inspected: dict[tuple[str, str], ModelConfig] = {}


@dataclass(frozen=True)
class ModelImpl:
    config: ModelConfig
    native: bool  # True for the native `Decoder`, and False for transformers' code
    layer_loader: type[LayerLoader] = LayerLoader  # builds the native decoder's layers


def resolve_model_impl(hf_config: Any, name: str, *, generates: bool = True) -> ModelImpl:
    """Choose the implementation, or raise `Unsupported`.

    With `generates=False` the checkpoint is a reward model. It has its own head, which only the native decoder accepts.
    """
    if hub.is_classifier(hf_config.architectures):
        raise ConfigError(f"{name} is a classifier and cannot generate: use it as a reward, with ClassifierWorker.")
    if generates:
        hub.check_no_remote_code(hf_config, name)
    quantization = quantization_config_of(hf_config)
    if hf_config.model_type in WRAPPERS:
        return ModelImpl(model_config_of(text_config_of(hf_config)), native=True)
    if generates and hf_config.architectures and hf_config.model_type in _CLASSES:
        _check_class(hf_config.architectures[0], hf_config.model_type, name)
    try:
        config, layer_loader = _native(hf_config)
        # A reward model does not load the LM head.
        unused = 0 if generates or config.tied_head else config.vocab_size * config.hidden_size
        return ModelImpl(replace(config, num_parameters=config.num_parameters - unused), True, layer_loader)
    except Unsupported as error:
        if quantization:  # only the native decoder reads quantized weights
            raise Unsupported(f"its weights are quantized, and {error.reason}") from None
        if not generates:
            raise
    from scaffolding.workers.engine.models.hf.inspection import inspect_model

    if (key := (name, hf_config.to_json_string(use_diff=False))) not in _inspected:
        _inspected[key] = inspect_model(hf_config)
    return ModelImpl(_inspected[key], native=False)


def _native(hf_config: Any) -> tuple[ModelConfig, type[LayerLoader]]:
    if hf_config.model_type in qwen3_5.CLASSES:
        return qwen3_5.model_config_of(hf_config), qwen3_5.Qwen35LayerLoader
    if hf_config.model_type in gemma4.CLASSES:
        return gemma4.model_config_of(hf_config), gemma4.Gemma4LayerLoader
    if hf_config.model_type in gpt_oss.CLASSES:
        return gpt_oss.model_config_of(hf_config), gpt_oss.GptOssLayerLoader
    return model_config_of(hf_config), LayerLoader


def _check_class(declared: str, family: str, name: str) -> None:
    """Refuse a config whose `architectures` names another class than its family's causal LM.

    Training with FSDP prefixes the name with "FSDP". Ministral declares Mistral's class (see `hub.load_config`).
    """
    usual = [_CLASSES[family], *[FAMILIES["mistral"]] * (family == "ministral")]
    for classes in gemma4.CLASSES, qwen3_5.CLASSES:
        if family in classes:  # a text model that was saved without its wrapper may keep the wrapper's class
            usual += classes.values()
    if declared.removeprefix("FSDP").casefold() in map(str.casefold, usual):
        return
    if not declared.endswith(("ForCausalLM", "ForConditionalGeneration")):
        raise ConfigError(f"{name} is a {declared}, which cannot generate: use a language model.")
    raise ConfigError(
        f"{name} has the model_type {family!r} and the class {declared:.100}, which may compute something else: "
        f'if it is a {usual[0]}, write that under "architectures" in its config.json.'
    )


def check_tokenizer(tokenizer: Any) -> None:
    if token_decoder_of(tokenizer) is None:
        raise Unsupported("its tokenizer is neither byte-level nor SentencePiece")


def unsupported_reason(model: str, revision: str | None = None, *, text_only: bool = False) -> str | None:
    """Why the engine cannot serve this checkpoint, as a clause to follow "since", or None if it can.

    A vision-language model whose images the engine cannot take counts as unsupported, unless `text_only` is set.
    """
    with hub.load_lock:
        hf_config = hub.load_config(folder := hub.fetch(model, revision), model)
        has_vision = getattr(hf_config, "vision_config", None) is not None
        if has_vision and hf_config.model_type not in VISION_FAMILIES and not text_only:
            return TAKES_IMAGES
        try:
            # A tokenizer is slow to load, and those of the native families are known to work.
            if not resolve_model_impl(hf_config, model).native:
                check_tokenizer(hub.load_tokenizer(folder, model))
        except Unsupported as error:
            return error.reason
    return None
