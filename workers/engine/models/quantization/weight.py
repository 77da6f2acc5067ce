"""`QuantizedWeight`: the one form that every format is read into, before it is widened or packed for a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor

Kind: TypeAlias = Literal["fp8", "int4", "mxfp4", "nvfp4"]
MAX_GROUP = 128  # the scale of a larger group is repeated

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # FP4's magnitudes; its fourth bit is the sign
_BY_ROW = ("codes", "scales", "zeros", "row_scales")
_TENSORS = (*_BY_ROW, "order")
_Join: TypeAlias = Callable[[list[Tensor]], Tensor]


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix of N outputs by K inputs, or a stack of them. A weight is its code's value times its scales."""

    kind: Kind
    dtype: torch.dtype  # the model's, which the weights are widened to
    codes: Tensor  # [..., N, K] uint8, one code in each byte
    scales: Tensor  # [..., N, ceil(K / group)] float32
    group: int  # how many neighbouring codes share a scale
    zeros: Tensor | None = None  # int4's zero points, uint8 in the shape of `scales`
    row_scales: Tensor | None = None  # [..., N, 1] float32: NVFP4's scale for a tensor, which fused parts do not share
    order: Tensor | None = None  # [..., K] int32: with activation order, the input that each column multiplies
    fp8_activations: bool = False  # the checkpoint allows its inputs to be rounded to FP8

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def widen(self) -> Tensor:
        if self.codes.ndim > 2:  # one matrix at a time, since the temporaries are several times as large
            return torch.stack([self._expert(index).widen() for index in range(len(self))])

        def by_column(by_group: Tensor) -> Tensor:
            return by_group.repeat_interleave(self.group, 1)[:, : self.shape[1]]

        if self.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.zeros is not None:
            values = self.codes.float().sub_(by_column(self.zeros))
        else:
            values = self.scales.new_tensor([*_E2M1, *(-value for value in _E2M1)])[self.codes.int()]
        values *= by_column(self.scales if self.row_scales is None else self.scales * self.row_scales)
        return (values if self.order is None else values[:, self.order.argsort()]).to(self.dtype).contiguous()

    def _expert(self, index: int) -> "QuantizedWeight":
        return _joined([self], lambda each: each[0][index], _TENSORS)


Weight: TypeAlias = Tensor | QuantizedWeight


def widened(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.widen()


def can_concat(first: Weight, second: Weight) -> bool:
    """Whether one product can serve both, as rows of one matrix."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if first.order is None or second.order is None:
        return first.order is second.order and can_stack(first, second)
    return torch.equal(first.order, second.order) and can_stack(first, second)


def can_stack(first: Weight, second: Weight) -> bool:
    """Whether both can be experts of one block, where each may have its own activation order."""

    def format_of(weight: Weight) -> object:
        return None if isinstance(weight, Tensor) else (weight.kind, weight.group, weight.order is None)

    return format_of(first) == format_of(second)


def concat_weights(weights: Sequence[Weight]) -> Weight:
    """Concatenate weights along their outputs. A single one is not copied, since it may be tied to the embedding."""
    return _join(weights, torch.cat, _BY_ROW) if len(weights) > 1 else weights[0]


def stack_weights(weights: Sequence[Weight]) -> Weight:
    return _join(weights, torch.stack, _TENSORS)


def select_rows(weight: Weight, rows: Tensor) -> Weight:
    return _join([weight], lambda each: each[0].index_select(-2, rows), _BY_ROW)


def _join(weights: Sequence[Weight], join: _Join, fields: Sequence[str]) -> Weight:
    if isinstance(weights[0], Tensor):
        return join(cast(list[Tensor], weights))
    return _joined(cast(list[QuantizedWeight], weights), join, fields)


def _joined(weights: Sequence[QuantizedWeight], join: _Join, fields: Sequence[str]) -> QuantizedWeight:
    """The first weight, with each of `fields` that it has joined over all the weights."""
    present = [name for name in fields if getattr(weights[0], name) is not None]
    joined: dict[str, Any] = {name: join([getattr(each, name) for each in weights]) for name in present}
    return replace(weights[0], **joined)
