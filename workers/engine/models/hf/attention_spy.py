"""`AttentionSpy`: records a model's attention calls, and raises `Unsupported` for any that the engine cannot match."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scaffolding.workers.engine.models.config import AttentionSpec, Unsupported
from scaffolding.workers.engine.models.hf.probe import attention

# Keyword arguments that do not affect the result: they are meant for other layers, or only choose a kernel.
_HARMLESS = frozenset({"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "deterministic"})
_REASONS = {
    "s_aux": "its attention has sinks",
    "position_bias": "its attention adds a bias to the scores",
    "alibi": "its attention adds a bias to the scores",
}


class AttentionCall(NamedTuple):
    spec: AttentionSpec
    query: Tensor  # [T, H, size]
    key: Tensor  # [T, KV, size]
    value: Tensor  # [T, KV, its own size]


class AttentionSpy:
    """The attention handler for a trial run over one whole sequence."""

    def __init__(self, context: int) -> None:
        self.calls: list[AttentionCall] = []
        self._context = context
        self._masks: list[tuple[Tensor, Callable[..., Tensor]]] = []
        self._windows: dict[Callable[..., Tensor], int | None] = {}

    def mask(self, *, mask_function: Callable[..., Tensor], q_length: int, kv_length: int, **_: Any) -> Tensor:
        """Return a placeholder by which `attend` recognises this mask.

        The mask is checked only when it is used, since some families request kinds of mask that none of their layers
        have.
        """
        self._masks.append((torch.zeros(1, 1, q_length, kv_length), mask_function))
        return self._masks[-1][0]

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        sliding_window: int | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> Tensor:
        for name, given in others.items():
            if name not in _HARMLESS and (isinstance(given, Tensor) or given):
                raise Unsupported(_REASONS.get(name, f"its attention takes {name}, which ours does not"))
        if query.dim() != 4 or len(query) != 1 or query.shape[2] != key.shape[2]:
            raise Unsupported("its attention has other keys than one for each token")
        if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise Unsupported("its attention is bidirectional")
        window = self._window(attention_mask)
        if window is None and sliding_window and 0 < sliding_window < self._context:
            raise Unsupported("its attention is given a window that its mask lacks")
        scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
        call = AttentionCall(
            AttentionSpec(scale, window, softcap or None), *(each[0].transpose(0, 1) for each in (query, key, value))
        )
        self.calls.append(call)
        places = torch.tensor(range(len(call.query)))
        return attention(call.query, call.key, call.value, call.spec, places[:, None] - places)[None].contiguous()

    def _window(self, mask: Tensor | None) -> int | None:
        """The sliding window that a placeholder from `mask` stands for, or None for full causal attention."""
        if mask is None:
            raise Unsupported("its attention has no causal mask")
        rule = next((rule for token, rule in self._masks if token is mask and not mask.any()), None)
        if rule is None:
            raise Unsupported("its attention makes a mask or a bias of its own")
        if rule not in self._windows:
            self._windows[rule] = _window_of(rule, self._context)
        return self._windows[rule]


def _window_of(rule: Callable[..., Tensor], context: int) -> int | None:
    """Find the window of a transformers mask function, which maps (batch, head, query, keys) to the visible keys."""
    keys, zero = torch.arange(context), torch.tensor(0)

    def seen(query: int) -> Tensor:
        return rule(zero, zero, torch.tensor(query), keys).expand(context)

    if seen(0)[1:].any():
        raise Unsupported("its attention is bidirectional")
    window = int(seen(context - 1).sum())
    for query in {0, 1, window - 1, min(window, context - 1), context // 2, context - 2, context - 1}:
        if not torch.equal(seen(query), (keys <= query) & (keys > query - window)):
            raise Unsupported("its attention is in chunks, or has some other mask than a sliding window")
    return window if window < context else None
