"""A causal language model of transformers, cut in two where the engine picks the rows that need logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from scaffolding.workers.engine.models.config import ModelConfig, Unsupported
from scaffolding.workers.engine.models.hf.attention import PACKED, Packed, handled_by, implement


class BackboneAndHead:
    """Takes the model over: from here on, its own `forward` is only the head."""

    def __init__(self, model: Any, config: ModelConfig, dtype: torch.dtype, example: Tensor) -> None:
        self._model, self._config, self._dtype = model, config, dtype
        trunk, self._output_type = _trunk(model, example)
        self._trunk = trunk.forward
        self._rows: list[Any] = []  # the trunk's answer, while the head runs
        trunk.forward = lambda *_, _rows=self._rows, **__: _rows.pop()  # no cycle, so memory is freed at once
        implement(model, PACKED)

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Callable[[int, Tensor], Tensor]) -> Tensor:
        handler = Packed(self._config.head_dim, self._dtype, positions, attend)
        with handled_by(handler):
            output = self._trunk(input_ids=tokens.long()[None], position_ids=positions.long()[None], use_cache=False)
        if handler.calls != self._config.num_layers:
            raise Unsupported("the layers that it runs depend on its input")
        hidden: Tensor = output[0][0]
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        self._rows[:] = [self._output_type(last_hidden_state=hidden[None])]
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits.contiguous()


def _trunk(model: Any, example: Tensor) -> tuple[Any, Any]:
    """The inner model that the outer one calls, which is not always its `base_model`, and the type that it returns."""
    returns: list[tuple[nn.Module, type]] = []
    inner = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each is not model]
    hooks = [each.register_forward_hook(lambda module, _, out: returns.append((module, type(out)))) for each in inner]
    model(input_ids=example, use_cache=False)
    for hook in hooks:
        hook.remove()
    if not returns:
        raise Unsupported("its head cannot be run apart from its layers")
    return returns[-1]
