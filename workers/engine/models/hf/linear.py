"""Puts the engine's matrix products in the place of a model's linear modules."""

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
def called_by_token(model: nn.Module, tokens: int, dtype: torch.dtype) -> Iterator[dict[str, bool]]:
    """For each linear module that is called meanwhile, whether it always gets one row for each token."""
    called: dict[str, bool] = {}

    def note(name: str, module: Any, arguments: tuple[Tensor, ...]) -> None:
        by_token = len(arguments) == 1 and arguments[0].shape[:-1].numel() == tokens
        routed = "experts" in name.split(".")  # an expert may happen to be chosen by every token
        called[name] = called.get(name, True) and by_token and not routed and module.weight.dtype == dtype

    plain = [(name, module) for name, module in model.named_modules() if _is_plain(module)]
    hooks = [module.register_forward_pre_hook(partial(note, name)) for name, module in plain]
    try:
        yield called
    finally:
        for hook in hooks:
            hook.remove()


class Projection:
    """Takes over a linear module's weight and its calls."""

    def __init__(self, name: str, module: Any) -> None:
        weight, self._bias = module.weight.data, None if module.bias is None else module.bias.data
        self._parts = {name: weight.T if isinstance(module, Conv1D) else weight}
        self._product: Linear = partial(F.linear, weight=self._parts[name], bias=self._bias)
        module.forward = self
        # Code may still read the weight's type and shape, and a check of the logits notices any use of its values.
        module.weight = nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)

    def hand_over(self, make_linear: LinearFactory) -> None:
        """From here on it can run only in a runner's step, since a product may read that step's adapters."""
        name, weight = self._parts.popitem()
        self._product = make_linear({name: weight.contiguous()}, self._bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


def take_over(model: Any, called: dict[str, bool]) -> list[Projection]:
    """The modules that are called by token, and the one that gives the logits."""
    head = model.get_output_embeddings()
    return [
        Projection(name, module)
        for name, module in model.named_modules()
        if called.get(name) or (module is head and _is_plain(module))
    ]
