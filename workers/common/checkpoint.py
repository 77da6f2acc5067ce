"""Reads tensors from safetensors and PyTorch checkpoints, and checks that none is missing or unexpected."""

import pickle
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.common.hub import first_line, shards, weight_names

# A multimodal model's vision and audio towers and their projectors, which text never uses.
VISION_WEIGHTS = re.compile(
    r"^(model\.)?(vision_tower|vision_model|vision_embedder|visual|audio_tower"
    r"|connector|multi_modal_projector|embed_vision|embed_audio)\."
)
# Buffers that old checkpoints saved with their weights, and that models now compute.
LEGACY_BUFFERS = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$")
# "mtp" is a draft head, for speculative decoding.
_UNUSED_OK = re.compile(rf"(rotary_emb\.inv_freq|lm_head\.weight)$|^mtp\.|{VISION_WEIGHTS.pattern}")


class Weights:
    """A checkpoint's tensors by name. Each is read lazily, and can be taken once."""

    def __init__(self, folder: Path, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self._name, self._device, self._dtype = name, device, dtype
        tensors = read_tensors(folder, name, weight_names(folder))
        self._unread = {strip_language_model_prefix(key): read for key, read in tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Read a tensor, check its shape, and return it on the model's device and by default in its dtype."""
        tensor = self._pop(name)
        self._check_dtype(tensor, name)
        self._check_shape(tensor, name, shape)
        return tensor.to(self._device, dtype or self._dtype)

    def discard(self, *prefixes: str) -> None:
        """Drop any tensors whose names start so, which the model is known not to use."""
        self._unread = {name: read for name, read in self._unread.items() if not name.startswith(prefixes)}

    def check_all_taken(self) -> None:
        """Raise for an unused tensor, since it means that the model has a part that we would not compute."""
        if unexpected := sorted(name for name in self._unread if not _UNUSED_OK.search(name)):
            raise ConfigError(f"{self._name} has tensors that its config does not call for, such as {unexpected[0]}.")

    def _pop(self, name: str) -> Tensor:
        if name not in self._unread:
            raise ConfigError(f"{self._name} lacks the tensor {name}, which its config calls for.")
        return self._unread.pop(name)()

    def _check_dtype(self, tensor: Tensor, name: str) -> None:
        _check_floating_point(tensor, name, self._name)

    def _check_shape(self, tensor: Tensor, name: str, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise ConfigError(f"{self._name} has {name} as {tuple(tensor.shape)}, and its config calls for {shape}.")


def read_tensors(folder: Path, name: str, files: Sequence[str]) -> dict[str, Callable[[], Tensor]]:
    """Map each tensor's name to a function that reads it, from the first of `files` that exists whole or sharded."""
    try:
        return {key: read for file in shards(folder, files) for key, read in _open(file).items()}
    except (OSError, SafetensorError, ValueError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        raise ConfigError(f"{name} has no whole weights: fetch or save it again. ({first_line(error)})") from error


def check_unquantized(folder: Path, name: str) -> None:
    """Raise if the checkpoint has integer weights. Call this when its config declares no quantization.

    transformers would silently cast such integers to floats and use them without their scales.
    """
    try:
        tensors = read_tensors(folder, name, weight_names(folder))
    except ConfigError:  # transformers reads older formats than we do, and reports a damaged file itself.
        return
    for key, read in tensors.items():
        if key.endswith(("weight", "_proj")):  # Other tensors, such as masks and position ids, may be integers.
            _check_floating_point(read(), key, name)


def _check_floating_point(tensor: Tensor, key: str, name: str) -> None:
    if not tensor.is_floating_point():
        raise ConfigError(
            f"{name} has {key} as {str(tensor.dtype).removeprefix('torch.')}, and no quantization_config to say how "
            "to read it: restore that in config.json, or use the unquantized checkpoint."
        )


def strip_language_model_prefix(name: str) -> str:
    """Strip the prefix that vision-language checkpoints put on text weights, in any of their layouts."""
    return re.sub(r"model\.(language|text)_model\.", "model.", name.removeprefix("language_model."))


def _open(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".safetensors":
        shard = safe_open(file, framework="pt")
        return {name: partial(shard.get_tensor, name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)  # `weights_only` runs no pickled code.
    return {name: tensor.detach for name, tensor in tensors.items()}
