"""Shared-prefix attention with batched matmuls.

A span that several sequences share is gathered once, and multiplied by all of their queries. Each sequence's own tokens
form one more span. A query's partial results are then merged by their log-sum-exp, and a sink counts once, there.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from scaffolding.workers.engine.models.config import AttentionSpec, HeadShape
from scaffolding.workers.engine.runner.sampling_batch import Upload
from scaffolding.workers.engine.scheduler.batch import ForwardBatch, SharedSpan
from scaffolding.workers.engine.scheduler.radix_cache import SCRATCH_SLOT


@dataclass(frozen=True)
class _SpanStack:
    """S spans of similar size, padded to R sequences and L tokens, and computed as S x KV matmuls.

    G is the number of query heads for each KV head.
    """

    queries: Tensor  # [S KV R G] indices into the queries, which are viewed as [B H, D]
    targets: NDArray[np.int64]  # the same indices on the host, except that padding points one past the end
    slots: Tensor  # [S L]
    gathered: tuple[Tensor, Tensor]  # buffers [S L, KV, D] for the keys and values, which every layer reuses
    mask: Tensor  # [S, 1, 1, L]: 0, or minus infinity on padding


class PrefillAttention:
    """Causal attention for a step's prefill chunks, one chunk at a time."""

    def __init__(self, step: ForwardBatch, spec: AttentionSpec, table: Tensor) -> None:
        self._spec = spec
        # For each chunk: its queries, the slots that it attends to, and a mask unless a plain causal one will do.
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for first, length in step.chunks:
            stop = int(step.positions[first]) + length
            window = min(spec.window or stop, stop)
            slots = table[int(step.rows[first]), max(0, stop - length - window + 1) : stop]
            earlier, visible = len(slots) - length, None
            if earlier or window < length:
                visible = torch.ones(length, len(slots), dtype=torch.bool, device=table.device)
                visible.tril_(earlier).triu_(earlier - window + 1)
            self._chunks.append((slice(first, first + length), slots, visible))

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> list[Tensor]:
        """Takes the queries of the whole step, and returns each chunk's output."""
        outputs = []
        for queries, slots, visible in self._chunks:
            qs, ks, vs = (x.transpose(0, 1)[None] for x in (q[queries], keys[slots], values[slots]))
            if self._spec.softcap or sinks is not None:  # torch's SDPA has neither
                out = self._without_sdpa(qs, ks, vs, visible, sinks)
            else:
                out = F.scaled_dot_product_attention(
                    qs, ks, vs, visible, is_causal=visible is None, scale=self._spec.scale, enable_gqa=True
                )
            outputs.append(out.flatten(0, 1).transpose(0, 1))
        return outputs

    def _without_sdpa(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, sinks: Tensor | None) -> Tensor:
        """From queries [1, H, L, D] to outputs [KV, G, L, D]."""
        if visible is None:
            visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril_()
        grouped, mask = q[0].unflatten(0, (k.shape[1], -1)), torch.where(visible, 0.0, -torch.inf)
        attend = _best_attend(self._spec, q.device, q.dtype)
        out, log_sum = attend(grouped, k.transpose(0, 1), v.transpose(0, 1), mask, self._spec)
        if sinks is not None:
            out = out * _share_of_keys(log_sum, sinks.view(len(grouped), -1, 1))
        return out.to(q.dtype)


class ReferenceAttention:
    """Planned once for a step, and applied in every layer that has the same `AttentionSpec`."""

    def __init__(
        self,
        step: ForwardBatch,
        shape: HeadShape,
        spec: AttentionSpec,
        table: Tensor,
        dtype: torch.dtype,
        upload: Upload,
    ) -> None:
        self._shape, self._spec, self._dtype = shape, spec, dtype
        self._size = size = len(step.decode_batch.sequences)
        alike: defaultdict[tuple[int, int], list[SharedSpan]] = defaultdict(list)
        for span in step.spans(spec.window):
            # Spans are stacked with others within a factor of two in size, so padding at most doubles each dimension.
            # Spans of up to 32 tokens are cheap, and count as one size.
            alike[span.size.bit_length(), max(span.stop - span.start, 32).bit_length()].append(span)
        self._stacks = [self._stack(spans, step, table, upload) for spans in alike.values()]
        if size:
            self._parts = self._find_parts(upload)
        self._attend = _best_attend(spec, table.device, dtype)
        self._prefill = PrefillAttention(step, spec, table)

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        """Attend with the queries [T, H, D] to one layer's keys and values, each [slots, KV, D]."""
        decoded = [self._decode(q[: self._size], keys, values, sinks)] if self._size else []
        return torch.cat([*decoded, *self._prefill(q, keys, values, sinks)])

    def _decode(self, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        _, kv_heads, size = self._shape
        flat, partials, sums = q.reshape(-1, size), [], []
        for stack in self._stacks:
            spans, (k, v) = len(stack.mask), stack.gathered
            torch.index_select(keys, 0, stack.slots, out=k)
            torch.index_select(values, 0, stack.slots, out=v)
            k, v = (each.view(spans, -1, kv_heads, size).transpose(1, 2) for each in (k, v))
            queries = flat.index_select(0, stack.queries).view(spans, kv_heads, -1, size)
            partial, log_sum = self._attend(queries, k, v, stack.mask, self._spec)
            partials.append(partial.reshape(-1, size))
            sums.append(log_sum.reshape(-1))
        parts, absent = self._parts
        log_sums = torch.cat(sums).take(parts).add_(absent)  # [B H, P]
        shares = log_sums.softmax(1)
        if sinks is not None:
            shares *= _share_of_keys(log_sums.logsumexp(1), sinks.repeat(len(q)))
        outputs = torch.cat(partials).index_select(0, parts.view(-1)).view(len(flat), -1, size)
        return (outputs * shares[:, :, None]).sum(1).view(q.shape).to(q.dtype)

    def _find_parts(self, upload: Upload) -> tuple[Tensor, Tensor]:
        """For each query, the indices of its P partial results, and a bias of minus infinity on those that only pad."""
        targets, queries = (
            np.concatenate([stack.targets for stack in self._stacks]),
            self._size * self._shape.heads,
        )
        order = np.argsort(targets, kind="stable")
        counts = np.bincount(targets, minlength=queries)[:queries, None]
        part = np.arange(counts.max())
        parts = order[counts.cumsum(0) - counts + np.minimum(part, counts - 1)]
        return upload(parts), upload(np.where(part < counts, 0, -np.inf).astype(np.float32))

    def _stack(self, spans: list[SharedSpan], step: ForwardBatch, table: Tensor, upload: Upload) -> _SpanStack:
        heads, kv_heads, _ = self._shape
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
        k, v = torch.empty((2, slots.numel(), kv_heads, self._shape.size), dtype=self._dtype, device=table.device)
        mask = torch.where(padding, -torch.inf, 0.0)[:, None, None]
        return _SpanStack(upload(queries.reshape(-1)), targets.reshape(-1), slots.view(-1), (k, v), mask)


def _share_of_keys(log_sum: Tensor, sinks: Tensor) -> Tensor:
    """The part of a softmax that the sink leaves to the keys, given the log-sum-exp of their scores."""
    return (log_sum - sinks).sigmoid()[..., None]


def _best_attend(spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> Callable[..., tuple[Tensor, Tensor]]:
    return _attend_fused if device.type == "cpu" and not spec.softcap and _fused_works(dtype) else _attend


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """Returns attention's output and the log-sum-exp of its scores."""
    scores = (q.float() @ k.float().mT) * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    scores += mask
    return scores.softmax(-1) @ v.float(), scores.logsumexp(-1)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor]:
    """Like `_attend`, but in one call of the private operator behind `scaled_dot_product_attention` on a CPU."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    k, v = (each.expand(-1, q.shape[1], -1, -1) for each in (k, v))
    out, log_sum = attend(q, k, v, attn_mask=mask, scale=spec.scale)
    return out, log_sum


@cache
def _fused_works(dtype: torch.dtype) -> bool:
    x = torch.arange(128.0).sin().view(2, 1, 4, 16).to(dtype)
    mask = torch.tensor([0, 0, 0, -torch.inf]).expand(2, 1, 1, 4)
    try:
        pairs = zip(
            _attend_fused(x, x, x, mask, AttentionSpec(0.3)), _attend(x, x, x, mask, AttentionSpec(0.3)), strict=True
        )
        return all(torch.allclose(ours.float(), exact, atol=0.02) for ours, exact in pairs)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False
