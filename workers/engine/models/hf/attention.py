"""Takes a model's attention calls from transformers, and hands them to whoever runs the model in this thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

# Names of attention implementations.
EAGER = "eager"  # the model's own
PACKED = "scaffolding"  # it has no mask function, so transformers builds no mask
RECORDED = "scaffolding_recorded"  # the handler is also asked for masks

# Some families do not pass keyword arguments down to their attention, so the handler cannot travel as one.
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


def implement(model: nn.Module, name: str) -> None:
    """Some layers hold a copy of the config, which transformers' own setter does not reach."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


class Packed:
    """The handler for one step, whose T tokens are one row. A layer of the cache is a call, in the order made."""

    def __init__(
        self, size: int, dtype: torch.dtype, positions: Tensor, attend: Callable[[int, Tensor], Tensor]
    ) -> None:
        self.calls = 0
        self._size, self._dtype = size, dtype  # of a head in the cache
        self._attend = attend
        self._first = (positions == 0).view(-1, 1, 1, 1)

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """From [1, heads, T, size] each, to [1, T, H, the value's size]."""
        parts = [each[0].transpose(0, 1) for each in (query, key, value)]
        values = parts[2][:, :, None]  # [T, KV, 1, size]
        tokens, kv_heads, _one, size = values.shape
        # Zeros add nothing to a query's product with a key, and the value's are cut off again.
        padded = [
            F.pad(each, (0, self._size - each.shape[2])) if each.shape[2] < self._size else each for each in parts
        ]
        output = self._attend(self.calls, torch.cat(padded, 1).to(self._dtype).view(tokens, -1))
        self.calls += 1
        # A token at position 0 sees only itself, so its value is its output. Padding is at position 0 too, and so
        # stays finite, which a router needs. This also copies the output out of the runner's buffer.
        output = torch.where(self._first, values, output.view(tokens, kv_heads, -1, self._size)[..., :size])
        return output.contiguous().view(1, tokens, -1, size)
