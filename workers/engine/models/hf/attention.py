"""Registers the engine with transformers' `AttentionInterface`, and routes its calls to this thread's handler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

# Values for a config's `_attn_implementation`.
EAGER = "eager"  # the model's own attention
PACKED = "scaffolding"  # for real steps; no mask function is registered, so transformers builds no mask
RECORDED = "scaffolding_recorded"  # for inspection; the handler also receives the requests for masks

# The handler cannot be a keyword argument, since some families do not pass those down to their attention.
_handler: ContextVar[Any] = ContextVar("attention_handler")


def _attend(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return _handler.get().attend(*arguments, **options), None


AttentionInterface.register(PACKED, _attend)
AttentionInterface.register(RECORDED, _attend)
AttentionMaskInterface.register(RECORDED, lambda **request: _handler.get().mask(**request))


@contextmanager
def handled_by(handler: object) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def set_attention_implementation(model: nn.Module, name: str) -> None:
    """Set it on every config. Some layers hold their own copy, which transformers' setter does not reach."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


class PackedAttention:
    """The handler for one step, whose T tokens the model sees as a single sequence.

    The nth attention call of a forward pass uses layer n of the KV cache.
    """

    def __init__(
        self, size: int, dtype: torch.dtype, positions: Tensor, attend: Callable[[int, Tensor], Tensor]
    ) -> None:
        self.calls = 0
        self._size, self._dtype = size, dtype  # the head size and dtype of the KV cache
        self._attend = attend
        self._first = (positions == 0).view(-1, 1, 1, 1)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """Takes query, key and value as [1, heads, T, size], and returns [1, T, H, the value's size]."""
        parts = [each[0].transpose(0, 1) for each in (query, key, value)]
        values = parts[2][:, :, None]  # [T, KV, 1, size]
        tokens, kv_heads, _one, size = values.shape
        # Heads are zero-padded to the cache's size. That changes no score, and the output's padding is cut off below.
        padded = [
            F.pad(each, (0, self._size - each.shape[2])) if each.shape[2] < self._size else each for each in parts
        ]
        output = self._attend(self.calls, torch.cat(padded, 1).to(self._dtype).view(tokens, -1))
        self.calls += 1
        # A token at position 0 attends only to itself, so its output is its value. Padding tokens are at position 0
        # too, so this keeps them finite, which an MoE router needs. It also copies the output out of the runner's
        # buffer.
        output = torch.where(self._first, values, output.view(tokens, kv_heads, -1, self._size)[..., :size])
        return output.contiguous().view(1, tokens, -1, size)
