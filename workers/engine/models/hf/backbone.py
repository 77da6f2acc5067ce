"""Splits a transformers causal LM into its backbone and its LM head, so that only decoding rows get logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from scaffolding.workers.engine.models.config import ModelConfig, Unsupported
from scaffolding.workers.engine.models.hf.attention import (
    PACKED,
    PackedAttention,
    handled_by,
    set_attention_implementation,
)


class BackboneAndHead:
    """Patches the model, whose own `forward` afterwards runs only the head, with any scaling that the family adds."""

    def __init__(self, model: Any, config: ModelConfig, dtype: torch.dtype, example: Tensor) -> None:
        self._model, self._config, self._dtype = model, config, dtype
        backbone, self._output_type = _find_backbone(model, example)
        self._backbone = backbone.forward
        self._rows: list[Any] = []  # the output that the patched backbone returns while the head runs
        # The lambda does not capture `self`. A reference cycle would delay freeing the weights.
        backbone.forward = lambda *_, _rows=self._rows, **__: _rows.pop()
        set_attention_implementation(model, PACKED)

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        handler = PackedAttention(self._config.head_dim, self._dtype, positions, attend)
        with handled_by(handler):
            output = self._backbone(input_ids=tokens.long()[None], position_ids=positions.long()[None], use_cache=False)
        if handler.calls != self._config.num_layers:
            raise Unsupported("the layers that it runs depend on its input")
        hidden: Tensor = output[0][0]
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        self._rows[:] = [self._output_type(last_hidden_state=hidden[None])]
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.contiguous()


def _find_backbone(model: Any, example: Tensor) -> tuple[Any, Any]:
    """The inner model that the outer one calls, which is not always its `base_model`, and the type of its output."""
    returns: list[tuple[nn.Module, type]] = []
    inner = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each is not model]
    hooks = [each.register_forward_hook(lambda module, _, out: returns.append((module, type(out)))) for each in inner]
    model(input_ids=example, use_cache=False)
    for hook in hooks:
        hook.remove()
    if not returns:
        raise Unsupported("its head cannot be run apart from its layers")
    return returns[-1]
