"""Reads a checkpoint's safetensors, and makes sure that every tensor in it is accounted for."""

import json
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from scaffolding.errors import ConfigError


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> torch.Tensor:
        """The tensor, on the model's device and in its dtype."""


class CheckpointWeights:
    def __init__(self, folder: Path, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self._name, self._device, self._dtype = name, device, dtype
        index = folder / "model.safetensors.index.json"
        self._unread: dict[str, Any] = {}  # tensor name to its open file
        try:
            sharded = index.exists() and not (folder / "model.safetensors").exists()
            files = set(json.loads(index.read_bytes())["weight_map"].values()) if sharded else {"model.safetensors"}
            for file in sorted(files):
                shard = safe_open(folder / file, framework="pt")
                self._unread |= dict.fromkeys(shard.keys(), shard)
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise ConfigError(f"{name} has no whole safetensors weights: fetch or save it again. ({error})") from error

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._unread:
            raise ConfigError(f"{self._name} lacks the tensor {name}, which its config calls for.")
        tensor: torch.Tensor = self._unread.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"{self._name} has {name} as {tuple(tensor.shape)}, and its config calls for {shape}.")
        return tensor.to(self._device, self._dtype)

    def check_all_taken(self) -> None:
        """A tensor that we did not use belongs to something that we would not compute."""
        if left := sorted(name for name in self._unread if not name.endswith("rotary_emb.inv_freq")):
            raise ConfigError(f"{self._name} has tensors that its config does not call for, such as {left[0]}.")
