"""Switches of a model of transformers, as the engine needs them."""

from typing import Any

from transformers import PreTrainedModel


def for_inference(model: Any) -> Any:
    """A config saved in training may ask for more outputs than the logits."""
    for config in (module.config for module in model.modules() if isinstance(module, PreTrainedModel)):
        config.return_dict = True
        for name in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if getattr(config, name, False):
                setattr(config, name, False)
    if model._can_set_experts_implementation():
        model.set_experts_implementation("grouped_mm")  # which neither copies their weights nor loops over them
    return model.eval().requires_grad_(False)


def skip_checks(model: Any) -> None:
    """Two checks read the device at every step, which would rule out CUDA graphs."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):  # constant within the surveyed context
            module.rope_type = "default"
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *_: None
