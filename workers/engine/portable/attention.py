"""Shared-prefix attention by batched matrix products.

A span that several sequences share is gathered once and multiplied by all their queries. Each sequence's own tokens are
one more span, and its partial results are merged by their log-sum-exp.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from scaffolding.workers.engine.architecture import Architecture
from scaffolding.workers.engine.cache import SCRATCH_SLOT
from scaffolding.workers.engine.choice import Upload
from scaffolding.workers.engine.step import Shared, Step


@dataclass(frozen=True)
class _Stack:
    """S spans of like size, padded to R sequences and L tokens, as S x KV matrix products."""

    queries: Tensor  # [S KV R G] into the queries as [B H, D]
    targets: Tensor  # the same, except that padding points one past the end
    keys: Tensor  # [S KV L] into a layer's keys or values as [slots KV, D]
    mask: Tensor  # [S KV, 1, L]: 0, or minus infinity on padding


class Attention:
    """Planned once for a step, and applied in every layer."""

    def __init__(self, step: Step, shape: Architecture, table: Tensor, upload: Upload) -> None:
        self._shape = shape
        self._size = size = len(step.batch.sequences)
        starts, stops = step.batch.own_start.tolist(), (step.positions[:size] + 1).tolist()
        alike: defaultdict[tuple[int, int], list[Shared]] = defaultdict(list)
        for span in [*step.batch.shared, *(Shared(index, 1, starts[index], stops[index]) for index in range(size))]:
            # Within a factor of two, so that padding at most doubles the work. Short spans are cheap either way.
            alike[span.size.bit_length(), max(span.stop - span.start, 32).bit_length()].append(span)
        self._stacks = [self._stack(spans, step, table, upload) for spans in alike.values()]
        self._targets = torch.cat([stack.targets for stack in self._stacks]) if size else None

        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []  # queries, slots, and a mask unless it is causal
        for first, length in step.chunks:
            start = int(step.positions[first])
            visible = (
                torch.ones(length, start + length, dtype=torch.bool, device=table.device).tril_(start)
                if start
                else None
            )
            self._chunks.append((slice(first, first + length), table[int(step.rows[first]), : start + length], visible))

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """[T, H, D] against one layer's cache, [slots, KV, D]."""
        outputs = [self._decode(q[: self._size], keys, values)] if self._size else []
        for queries, slots, visible in self._chunks:
            qs, ks, vs = (x.transpose(0, 1)[None] for x in (q[queries], keys[slots], values[slots]))
            out = F.scaled_dot_product_attention(qs, ks, vs, visible, is_causal=visible is None, enable_gqa=True)
            outputs.append(out[0].transpose(0, 1))
        return torch.cat(outputs)

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        size = self._shape.head_dim
        flat: Tensor = q.reshape(-1, size).float() * size**-0.5
        keys, values = keys.view(-1, size), values.view(-1, size)
        partials, sums = [], []
        for stack in self._stacks:
            products = len(stack.mask)
            k = keys.index_select(0, stack.keys).view(products, -1, size).float()
            v = values.index_select(0, stack.keys).view(products, -1, size).float()
            scores = torch.baddbmm(stack.mask, flat.index_select(0, stack.queries).view(products, -1, size), k.mT)
            weights = scores.softmax(-1)
            partials.append(torch.bmm(weights, v).view(-1, size))
            sums.append((scores.amax(-1) - weights.amax(-1).log()).view(-1))  # log-sum-exp, without a second exp

        targets, logs = self._targets, torch.cat(sums)
        assert targets is not None
        top = logs.new_full((len(flat) + 1,), -torch.inf).scatter_reduce_(0, targets, logs, "amax")
        shares = (logs - top[targets]).exp_()
        total = torch.zeros_like(top).index_add_(0, targets, shares)
        out = flat.new_zeros(len(top), size).index_add_(0, targets, torch.cat(partials) * shares[:, None])
        return (out[:-1] / total[:-1, None]).view(q.shape).to(q.dtype)

    def _stack(self, spans: list[Shared], step: Step, table: Tensor, upload: Upload) -> _Stack:
        heads, kv_heads = self._shape.heads, self._shape.kv_heads
        first, size, start, stop = np.array(spans).T[:, :, None]  # each [S, 1]
        member = np.arange(size.max())
        head = np.arange(heads).reshape(kv_heads, 1, -1)
        queries = (first + np.minimum(member, size - 1))[:, None, :, None] * heads + head  # [S, KV, R, G]
        targets = np.where((member < size)[:, None, :, None], queries, self._size * heads)

        position = start + np.arange((stop - start).max())
        padding = upload(position >= stop)  # [S, L]
        slots = table[upload(step.rows[first]), upload(np.minimum(position, stop - 1))].masked_fill_(
            padding, SCRATCH_SLOT
        )
        keys = slots[:, None].long() * kv_heads + torch.arange(kv_heads, device=table.device)[:, None]
        mask = torch.where(padding, -torch.inf, 0.0).repeat_interleave(kv_heads, 0)[:, None]
        return _Stack(upload(queries.reshape(-1)), upload(targets.reshape(-1)), keys.view(-1), mask)
