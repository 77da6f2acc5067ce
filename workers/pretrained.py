"""transformers' `from_pretrained`, with every tensor accounted for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from scaffolding.errors import ConfigError
from scaffolding.workers import hub
from scaffolding.workers.engine.weights import CONSTANTS


def load_whole(
    kind: Any, folder: Path, name: str, *, spare: Callable[[str], object] = CONSTANTS.search, **options: Any
) -> Any:
    """Hold `hub.loading`. `spare` says of a tensor's name whether the model may go without it."""
    from transformers import GenerationConfig

    try:
        with hub.quiet(), _without_adapter(folder) as plain:
            model, report = kind.from_pretrained(
                plain,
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


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers adds an adapter that lies beside the weights, if PEFT happens to be installed.

    It then also reports only the adapter's missing tensors, and not the model's.
    """
    if not (folder / hub.ADAPTER_CONFIG).is_file():
        yield folder
        return
    with TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path.name != hub.ADAPTER_CONFIG:
                Path(view, path.name).symlink_to(path.absolute())
        yield Path(view)
