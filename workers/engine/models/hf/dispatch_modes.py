"""Torch dispatch modes that observe the operators of a forward pass. Each applies only to the thread that enters it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def _tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


@contextmanager
def find_host_syncs(device: torch.device) -> Iterator[set[str]]:
    """Collect the calls that a CUDA graph cannot capture, since they wait for the device or copy from the host."""
    found: set[str] = set()
    with _Reads(found), _Transfers(found, device):
        yield found


class _Reads(TorchFunctionMode):
    """Catches `tolist` and `numpy`. They are not operators, so a dispatch mode can miss them."""

    def __init__(self, found: set[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):
            self._found.add(func.__name__)
        return func(*args, **kwargs or {})


class _Transfers(TorchDispatchMode):
    """Catches operators that move data between host and device, or whose output depends on values."""

    def __init__(self, found: set[str], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._found, self._device = found, device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self._uses_host(func, args, result):
            self._found.add(str(func))
        return result

    def _uses_host(self, func: Any, args: Any, result: Any) -> bool:
        op = func.overloadpacket
        if any(each.device.type != self._device.type and each.dim() for each in _tensors(args, result)):
            return True
        if op in (aten._to_copy, aten.copy_):
            return len({each.device for each in _tensors(args, result)}) > 1
        if op is aten.lift_fresh:  # from `torch.tensor`, or from a list used as an index
            return bool(result.dim() or result.device.type != "cpu")
        if op in _INDEXING:  # a boolean mask becomes indices, and the host must read how many
            return any(each.dtype == torch.bool for each in _tensors(args[1]))
        # Except in bfloat16 on compute capability 9 or 10, torch loops over the groups on the host.
        if op is aten._grouped_mm and self._device.type == "cuda":
            return args[0].dtype != torch.bfloat16 or torch.cuda.get_device_capability(self._device)[0] not in (9, 10)
        return func.namespace != "aten" or not _SYNCING_TAGS.isdisjoint(func.tags)


class RowIndexTracker(TorchDispatchMode):
    """Detects a model that takes `arange` over a step's rows as positions. That is wrong for packed sequences.

    Comparing outputs is not enough, since some models apply a scale that only starts after thousands of rows.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.used = False
        self._rows = rows
        self._derived: dict[int, Tensor] = {}  # keyed by `id`; keeping the tensors alive keeps their ids distinct

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **kwargs or {}), func.overloadpacket
        sources = args[:1] if op in _INDEXING else args  # using the numbers as indices is fine, and MoE routers do
        if (op is aten.arange and len(result) == self._rows) or (
            self._derived and any(id(each) in self._derived for each in _tensors(sources))
        ):
            self._derived |= {id(each): each for each in _tensors(result)}
            self.used |= any(each.is_floating_point() for each in _tensors(result))
        return result
