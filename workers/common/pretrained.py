"""transformers' `from_pretrained`, with every tensor accounted for."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers.common import hub
from scaffolding.workers.common.checkpoint import CONSTANTS
from scaffolding.workers.common.hub_view import view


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
