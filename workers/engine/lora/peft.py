"""Reads a PEFT LoRA adapter. Variants that do more than add a low-rank update to linear layers are refused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.common.checkpoint import VISION_WEIGHTS, read_tensors, strip_language_model_prefix

# Config options that are safe: we implement them, or only training reads them, or they only select modules.
_KNOWN = frozenset(
    {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"}
    | {"auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version", "inference_mode"}
    | {"lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config", "unsloth_fixed"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
)
# Other initializations, such as PiSSA, also change the base weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_TENSOR = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.weight")


class LoRAWeights(NamedTuple):
    """The update of one module, which adds lora_b @ lora_a @ x to its output."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank], already multiplied by the adapter's scale


@dataclass(frozen=True)
class Adapter:
    source: str
    folder: Path
    updates: dict[str, LoRAWeights]  # by module name
    # Base weights by module name. PEFT saves that of an adapted LM head too, whether it was trained or not.
    bases: dict[str, Tensor]
    changes_vision: bool  # It also has updates for a vision tower, which the engine cannot apply.

    @property
    def parameters(self) -> int:
        return sum(lora_a.numel() + lora_b.numel() for lora_a, lora_b in self.updates.values())


def read_adapter(source: str) -> Adapter:
    """Read and validate the adapter in `source`, a folder or a hub id."""
    folder = hub.fetch_adapter(source)
    config = hub.read_json(folder / hub.ADAPTER_CONFIG)
    _check_options(config, source)
    found: dict[str, dict[str, Tensor]] = {"lora_A": {}, "lora_B": {}, "base_layer": {}}
    for name, read in read_tensors(folder, source, hub.ADAPTER_WEIGHTS).items():
        if (match := _TENSOR.fullmatch(name)) is None:
            raise _not_plain_lora(source, f"has the tensor {name:.200}")
        if (tensor := read()).dim() != 2 or not tensor.isfinite().all():
            raise ConfigError(f"The adapter {source} is damaged: {name:.200} is not a matrix of finite numbers.")
        found[match[2]][match[1]] = tensor
    a_matrices, b_matrices, bases = found.values()
    if not a_matrices or a_matrices.keys() != b_matrices.keys() or not bases.keys() <= a_matrices.keys():
        raise ConfigError(f"The adapter {source} is damaged: it needs a lora_A and a lora_B for each module.")
    # The config's patterns match the module names as they were saved, so this comes before any prefix is stripped.
    # PEFT would ignore these.
    if strays := [module for module in a_matrices if not _is_targeted(config, source, module)]:
        raise ConfigError(
            f"The adapter {source} has tensors for {min(strays):.200}, which its config leaves out: "
            f"remove them, or restore its {hub.ADAPTER_CONFIG}."
        )
    updates = {
        strip_language_model_prefix(m): _update(config, source, m, a_matrices[m], b_matrices[m])
        for m in a_matrices
        if not VISION_WEIGHTS.search(m)
    }
    if not updates:
        raise ConfigError(f"The adapter {source} changes only how images are read: merge it into its model.")
    bases = {strip_language_model_prefix(module): base for module, base in bases.items()}
    return Adapter(
        source, folder, updates, bases, any(VISION_WEIGHTS.search(m) and b.any() for m, b in b_matrices.items())
    )


def _check_options(config: dict[str, Any], source: str) -> None:
    if config.get("peft_type") != "LORA":
        raise _not_plain_lora(source, f"has the peft_type {config.get('peft_type')!r:.60}")
    options = [option for option, value in config.items() if value and option not in _KNOWN]
    options += ["bias"] * (config.get("bias", "none") != "none")
    options += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in _PLAIN_INITS)
    if options:
        raise _not_plain_lora(source, f"sets {options[0]:.60}={config[options[0]]!r:.60}")


def _is_targeted(config: dict[str, Any], source: str, module: str) -> bool:
    """Whether PEFT would adapt `module` under this config."""

    def among(names: Any) -> bool:
        if isinstance(names, str):
            return bool(re.fullmatch(names, module))
        return any(f".{module}".endswith(f".{name}") for name in names or ())

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    try:
        if among(config.get("exclude_modules")):
            return False
        if not targets or targets == "all-linear":  # PEFT derives these from the model
            return True
        if isinstance(targets, str) or module in targets or layers in (None, []):
            return among(targets)
        numbers = {str(layer) for layer in (layers if isinstance(layers, list) else [layers])}
        return among(targets) and not numbers.isdisjoint(module.split("."))
    except (TypeError, re.error) as error:
        raise ConfigError(f"The adapter {source} has no valid target_modules and exclude_modules ({error}).") from None


def _update(config: dict[str, Any], source: str, module: str, lora_a: Tensor, lora_b: Tensor) -> LoRAWeights:
    def option(usual: str, patterns: str) -> Any:
        given = (config.get(patterns) or {}).items()
        return next((value for key, value in given if re.fullmatch(rf"(.*\.)?({key})", module)), config[usual])

    try:
        rank, alpha = int(option("r", "rank_pattern")), float(option("lora_alpha", "alpha_pattern"))
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise ConfigError(f"The adapter {source} has no valid r and lora_alpha in its config ({error}).") from None
    if not 0 < rank == len(lora_a) == lora_b.shape[1]:
        raise ConfigError(f"The adapter {source} has rank {len(lora_a)} in {module:.200}, and its config says {rank}.")
    return LoRAWeights(
        lora_a.clone(), lora_b.float() * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    )


def _not_plain_lora(source: str, what: str) -> ConfigError:
    return ConfigError(
        f"The adapter {source} {what}, which is more than plain LoRA: "
        "merge it into its model with PEFT's merge_and_unload(), and load that."
    )
