"""Reads a checkpoint's tensors, and makes sure that every one of them is accounted for."""

import json
import pickle
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.common.hub import first_line, named_weights

_FILES = "model.safetensors", "pytorch_model.bin"
VISION = re.compile(r"^(model\.)?(vision_tower|multi_modal_projector)\.")  # Gemma 3's, which no text passes through
CONSTANTS = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$")  # old checkpoints saved them
_SPARE = re.compile(rf"(rotary_emb\.inv_freq|lm_head\.weight)$|{VISION.pattern}")


class Weights:
    def __init__(self, folder: Path, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self._name, self._device, self._dtype = name, device, dtype
        tensors = read_tensors(folder, name, _files(folder))
        self._unread = {text_name(key): read for key, read in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor, on the model's device and in its dtype."""
        if name not in self._unread:
            raise ConfigError(f"{self._name} lacks the tensor {name}, which its config calls for.")
        tensor = self._unread.pop(name)()
        _check_real(tensor, name, self._name)
        if tensor.shape != shape:
            raise ConfigError(f"{self._name} has {name} as {tuple(tensor.shape)}, and its config calls for {shape}.")
        return tensor.to(self._device, self._dtype)

    def check_all_taken(self) -> None:
        """A tensor that we did not use belongs to something that we would not compute, with a few known exceptions."""
        if left := sorted(name for name in self._unread if not _SPARE.search(name)):
            raise ConfigError(f"{self._name} has tensors that its config does not call for, such as {left[0]}.")


def read_tensors(folder: Path, name: str, files: Sequence[str]) -> dict[str, Callable[[], Tensor]]:
    """Those of the first of `files` that is there, whole or in shards."""
    try:
        return {key: read for file in _shards(folder, files) for key, read in _open(file).items()}
    except (OSError, SafetensorError, ValueError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        raise ConfigError(f"{name} has no whole weights: fetch or save it again. ({first_line(error)})") from error


def check_unquantized(folder: Path, name: str) -> None:
    """For a config that names no quantization, since transformers would take integers for the weights themselves."""
    try:
        tensors = read_tensors(folder, name, _files(folder))
    except ConfigError:  # transformers also reads formats that are older than quantization, and explains damage
        return
    for key, read in tensors.items():
        if key.endswith(("weight", "_proj")):  # masks and positions are rightly integers
            _check_real(read(), key, name)


def _check_real(tensor: Tensor, key: str, name: str) -> None:
    if not tensor.is_floating_point():
        raise ConfigError(
            f"{name} has {key} as {str(tensor.dtype).removeprefix('torch.')}, and no quantization_config to say how "
            "to read it: restore that in config.json, or use the unquantized checkpoint."
        )


def text_name(name: str) -> str:
    """Gemma 3's larger checkpoints keep their text model beside one for vision, in either of two layouts."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.")


def _files(folder: Path) -> Sequence[str]:
    return [named.removesuffix(".index.json")] if (named := named_weights(folder)) else _FILES


def _shards(folder: Path, files: Sequence[str]) -> list[Path]:
    for name in files:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError(f"there is no {files[0]}")


def _open(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".safetensors":
        shard = safe_open(file, framework="pt")
        return {name: partial(shard.get_tensor, name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)  # tensors only: it runs no code
    return {name: tensor.detach for name, tensor in tensors.items()}
