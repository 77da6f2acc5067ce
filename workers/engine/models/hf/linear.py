"""Replaces a transformers model's linear modules with the engine's linear layers, which brings LoRA and its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from scaffolding.workers.engine.models.linear import Linear, LinearFactory


def _is_plain(module: nn.Module) -> bool:
    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


@contextmanager
def track_linear_calls(model: nn.Module, tokens: int, dtype: torch.dtype) -> Iterator[dict[str, bool]]:
    """Record, for each linear module that is called, whether it can be replaced: it always gets one row per token."""
    called: dict[str, bool] = {}

    def note(name: str, module: Any, arguments: tuple[Tensor, ...]) -> None:
        by_token = len(arguments) == 1 and arguments[0].shape[:-1].numel() == tokens
        routed = "experts" in name.split(".")  # a routed expert may get every token by chance
        called[name] = called.get(name, True) and by_token and not routed and module.weight.dtype == dtype

    plain = [(name, module) for name, module in model.named_modules() if _is_plain(module)]
    hooks = [module.register_forward_pre_hook(partial(note, name)) for name, module in plain]
    try:
        yield called
    finally:
        for hook in hooks:
            hook.remove()


class PatchedLinear:
    """Takes a linear module's weight, and replaces its `forward`."""

    def __init__(self, name: str, module: Any) -> None:
        weight, self._bias = module.weight.data, None if module.bias is None else module.bias.data
        self._parts = {name: weight.T if isinstance(module, Conv1D) else weight}
        self._product: Linear = partial(F.linear, weight=self._parts[name], bias=self._bias)
        module.forward = self
        # Model code may still read the weight's dtype and shape. If it uses the values, the NaN fails the check of the
        # logits.
        module.weight = nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)

    def bind(self, make_linear: LinearFactory) -> None:
        """Switch to the engine's layer.

        It then runs only inside a runner's step, since it may read that step's adapters.
        """
        name, weight = self._parts.popitem()
        self._product = make_linear({name: weight.contiguous()}, self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def patch_linears(model: Any, called: dict[str, bool]) -> list[PatchedLinear]:
    """Patch the modules that `track_linear_calls` approved, and the LM head."""
    head = model.get_output_embeddings()
    return [
        PatchedLinear(name, module)
        for name, module in model.named_modules()
        if called.get(name) or (module is head and _is_plain(module))
    ]
