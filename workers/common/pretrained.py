"""A checkpoint as a transformers model: its class, its quantization, and its kernels."""

import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.common.checkpoint import CONSTANTS, check_unquantized
from scaffolding.workers.common.hub_view import view

log = logging.getLogger("scaffolding")


def model_class(config: Any, name: str) -> tuple[Any, bool]:
    """The class that generates with this config, and whether it takes images."""
    import transformers as hf

    mappings: list[Any] = [
        hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING if config.is_encoder_decoder else hf.MODEL_FOR_CAUSAL_LM_MAPPING,
    ]
    found = [(mapping[type(config)], mapping is mappings[0]) for mapping in mappings if type(config) in mapping]
    declared = config.architectures or []
    # BERT has a class that generates, too, and would write noise with the weights of a masked model.
    masked = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    if not found or hub.is_classifier(declared) or (masked and not getattr(config, "is_decoder", False)):
        kind = declared[0] if declared else config.model_type
        raise ConfigError(f"{name} is a {kind}, which does not write text: give a language model.")
    hub.check_stock_code(config, name)
    return next((each for each in found if each[0].__name__ in declared), found[0])


def quantization_of(config: Any) -> dict[str, Any] | None:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def check_quantization(config: Any, name: str, device: torch.device) -> bool:
    """Whether the checkpoint is quantized. Raises if its method cannot run here."""
    from transformers.quantizers.auto import AutoHfQuantizer

    if not (fields := quantization_of(config)):
        return False
    method = fields.get("quant_method", "bitsandbytes" if "load_in_8bit" in fields else "an unnamed method")
    if importlib.util.find_spec("accelerate") is None:
        raise ConfigError(f"{name} is quantized with {method}, and loading it needs accelerate: pip install accelerate")
    try:
        # By itself, `from_pretrained` skips a method that it does not know, and reads the weights as plain numbers.
        AutoHfQuantizer.from_config(dict(fields), pre_quantized=True).validate_environment(device_map={"": device})
    except Exception as error:
        raise ConfigError(
            f"{name} is quantized with {method}, which cannot run here: {hub.first_line(error)}"
        ) from error
    return True


def load_model(
    kind: Any,
    folder: Path,
    config: Any,
    name: str,
    device: torch.device,
    dtype: torch.dtype | str,
    *,
    quantized: bool,
    spare: Callable[[str], object] = CONSTANTS.search,
) -> Any:
    """For `spare`, see `load_whole`."""
    from transformers import GenerationConfig

    if not quantized:
        check_unquantized(folder, name)
    if (folder / hub.ADAPTER_CONFIG).is_file():
        log.warning("%s also holds a LoRA adapter, which is not applied: merge it into the weights to use it.", name)
    # SDPA has no soft cap, and not every model class keeps away from it. Even None overrides the config's choice of
    # attention, which may be a kernel to download.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    model = load_whole(
        kind,
        folder,
        name,
        spare=spare,
        config=config,
        dtype=dtype,
        device_map={"": device} if quantized else None,
        attn_implementation="eager" if capped else None,
        experts_implementation=None,
    )
    model.generation_config = GenerationConfig()  # `generate` would take its defaults from the checkpoint's
    return (model if quantized else model.to(device)).eval()


def load_whole(
    kind: Any, folder: Path, name: str, *, spare: Callable[[str], object] = CONSTANTS.search, **options: Any
) -> Any:
    """Hold `hub.loading`. `spare` says of a tensor's name whether the model may go without it."""
    from transformers import GenerationConfig

    try:
        with hub.quiet():
            model, report = kind.from_pretrained(
                _without_adapter(folder),
                generation_config=GenerationConfig(),  # it refuses some of the checkpoint's, which we do not use
                ignore_mismatched_sizes=True,  # so that the report names them
                output_loading_info=True,
                trust_remote_code=False,
                **options,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ConfigError(f"Cannot load the weights of {name}: {hub.first_line(error)}") from error
    if missing := report["missing_keys"]:
        raise ConfigError(f"{name} lacks the tensor {min(missing)}, which its config calls for.")
    if mismatched := report["mismatched_keys"]:
        tensor, found, wanted = min(mismatched)
        raise ConfigError(f"{name} has {tensor} as {tuple(found)}, and its config calls for {tuple(wanted)}.")
    if left := [key for key in report["unexpected_keys"] if not spare(key)]:
        raise ConfigError(f"{name} has tensors that its config does not call for, such as {min(left)}.")
    return model


def _without_adapter(folder: Path) -> Path:
    """transformers adds an adapter that lies beside the weights, if PEFT happens to be installed.

    It then also reports only the adapter's missing tensors, and not the model's.
    """
    return view(folder, {hub.ADAPTER_CONFIG: None}) if (folder / hub.ADAPTER_CONFIG).is_file() else folder
