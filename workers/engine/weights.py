"""Reads a checkpoint's tensors, and makes sure that every one of them is accounted for."""

import json
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from scaffolding.errors import ConfigError
from scaffolding.workers.hub import first_line


class Weights:
    def __init__(self, folder: Path, name: str, device: torch.device, dtype: torch.dtype) -> None:
        self._name, self._device, self._dtype = name, device, dtype
        self._unread: dict[str, Callable[[], Tensor]] = {}
        try:
            for file in _files(folder):
                self._unread |= _open(file)
        except (OSError, SafetensorError, ValueError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
            raise ConfigError(f"{name} has no whole weights: fetch or save it again. ({first_line(error)})") from error

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor, on the model's device and in its dtype."""
        if name not in self._unread:
            raise ConfigError(f"{self._name} lacks the tensor {name}, which its config calls for.")
        tensor = self._unread.pop(name)()
        if tensor.shape != shape:
            raise ConfigError(f"{self._name} has {name} as {tuple(tensor.shape)}, and its config calls for {shape}.")
        return tensor.to(self._device, self._dtype)

    def check_all_taken(self) -> None:
        """A tensor that we did not use belongs to something that we would not compute, with two known exceptions."""
        if left := sorted(
            name for name in self._unread if not name.endswith(("rotary_emb.inv_freq", "lm_head.weight"))
        ):
            raise ConfigError(f"{self._name} has tensors that its config does not call for, such as {left[0]}.")


def _files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / file for file in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    raise FileNotFoundError("there is no model.safetensors")


def _open(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".safetensors":
        shard = safe_open(file, framework="pt")
        return {name: partial(shard.get_tensor, name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
    tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=True)  # tensors only: it runs no code
    return {name: tensor.detach for name, tensor in tensors.items()}
