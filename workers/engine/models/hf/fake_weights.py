"""`FakeWeights`: runs a full-size model without allocating its weights. Each matrix acts as a random low-rank one.

The meta device is not enough for this. It computes only shapes, and fails at the first branch on a value.
"""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, PreTrainedModel

from scaffolding.workers.engine.models.hf.attention import EAGER
from scaffolding.workers.engine.models.hf.settings import for_inference

aten = torch.ops.aten
_RANK = 16


def meta_model(config: Any) -> Any:
    """Build the model on the meta device."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, attn_implementation=EAGER, trust_remote_code=False
        )
    return for_inference(model)


def _fill_buffers(module: nn.Module, owner: Any) -> None:
    """Compute real buffers, such as RoPE's frequencies, with the nearest enclosing model's `_init_weights`."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        _fill_buffers(child, owner)
    if buffers := dict(module.named_buffers(recurse=False)):
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        owner._init_weights(module)


class FakeWeights(TorchDispatchMode):
    """Gives a meta model placeholder weights. The model then runs on the CPU while this dispatch mode is active."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.products: set[tuple[int, int]] = set()  # the output shape of each matmul, for sizing activations
        self._random = torch.Generator().manual_seed(0)
        self._factors: dict[int, Tensor] = {}
        self._element = torch.full((), 0.02)  # every matrix is an expanded view of this one number
        _fill_buffers(model, model)
        for module in model.modules():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, nn.Parameter(self._stand_in(name, weight.shape), requires_grad=False))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = func.overloadpacket
        if op in (aten.mm, aten.bmm, aten._grouped_mm) and self._is_fake(args[1]):
            return self._product(args[0], args[1])
        if op is aten.addmm and self._is_fake(args[2]):
            return args[0] + self._product(args[1], args[2])
        if op is aten.embedding and self._is_fake(args[0]):
            table, ids = args[:2]
            if ids.max() >= len(table):
                raise IndexError("an embedding has too few rows")
            return (ids[..., None] * torch.arange(1, _RANK + 1)).sin() @ self._factor(table.shape[1]).T / _RANK**0.5
        if op is aten.index and self._is_fake(args[0]) and len(args[1]) == 1:
            return self._element.expand(*args[1][0].shape, *args[0].shape[1:])
        return func(*args, **kwargs or {})

    def _stand_in(self, name: str, shape: torch.Size) -> Tensor:
        if len(shape) > 1:
            return self._element.expand(shape)
        return torch.randn(shape, generator=self._random) * 0.1 + ("bias" not in name)

    def _is_fake(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() == self._element.data_ptr()

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        inputs, outputs = weight.shape[-2:]
        self.products.add((x.shape[:-1].numel(), outputs))
        return x @ self._factor(inputs).flip(1) / math.sqrt(inputs * _RANK) @ self._factor(outputs).T

    def _factor(self, size: int) -> Tensor:
        if size not in self._factors:
            self._factors[size] = torch.randn(size, _RANK, generator=self._random)
        return self._factors[size]
